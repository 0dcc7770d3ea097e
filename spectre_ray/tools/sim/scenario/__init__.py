"""`spectre simulate`: a scenario's keys, its pair and its fleet."""

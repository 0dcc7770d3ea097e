"""`spectre study`: compares settings of one fleet over seeds, simulated or live."""

"""The direct path between a target and its drafters."""

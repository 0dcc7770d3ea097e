"""`spectre soak`: load and faults for a small fleet, and a check of what is left of it."""

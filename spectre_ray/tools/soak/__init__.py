"""`spectre soak`: a bad day for a small fleet, and a check of what is left of it."""

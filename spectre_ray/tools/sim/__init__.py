"""Runs the real policies on simulated time, over a model of what passes cost. No Ray, no torch."""

"""The emulated device: a pass takes the time that a cost model gives it, and follows a script."""

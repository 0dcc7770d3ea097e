"""The wire formats. Each turns its body into jobs, and an answer's deltas into its own events."""

"""Says from a server's logs whether a drafter would pay, without the target's weights."""

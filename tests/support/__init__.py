"""What the tests share: tiny checkpoints, engines wired together in memory, and real fleets."""

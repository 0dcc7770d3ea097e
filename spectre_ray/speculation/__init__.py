"""A target's round and a drafter's sessions: the two ends of speculation."""

"""The loop around the engine, in its own process: a target's rounds and a drafter's steps."""

"""A target's decisions about speculation. Numbers in, decision out: no clock, no socket."""

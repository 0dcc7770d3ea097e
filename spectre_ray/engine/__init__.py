"""Continuous batching over paged KV. Passive: `speculation` owns the loop around it."""

"""Experiments behind docs/performance.md. Each drives a running fleet; none is public API."""

"""A load generator that measures what speculation gains on any OpenAI-compatible server."""

"""The fleet file: its schema, reading it, and sizing its models for a machine."""

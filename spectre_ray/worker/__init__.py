"""The engine's process: its loop, its commands and its status."""

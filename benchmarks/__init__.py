"""The experiments behind the manual's figures. None is public API."""

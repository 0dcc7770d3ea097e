"""The failure that ends a benchmark."""


class BenchError(Exception):
    """Something the user can act on, shown as one line and never as a traceback."""

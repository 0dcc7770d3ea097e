"""The failure that ends a run of advice."""


class AdviceError(Exception):
    """Something the user can act on, shown as one line and never as a traceback."""

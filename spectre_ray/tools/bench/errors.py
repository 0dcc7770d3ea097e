"""The failures of a benchmark."""


class BenchError(Exception):
    """Something the user can act on, shown as one line and never as a traceback."""


class StatusError(BenchError):
    """The server answered with a status that is no success."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class TooSlowError(BenchError):
    """A request ran past its timeout."""

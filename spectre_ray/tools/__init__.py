"""The commands that measure, predict and test a fleet. The product never imports them."""


class ToolError(Exception):
    """Something that the user can act on, shown as plain lines and never as a traceback."""

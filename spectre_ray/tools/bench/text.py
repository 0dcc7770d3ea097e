"""Makes a name that a user or a server chose safe to show."""


def printable(text: str) -> str:
    """Spell control characters and broken Unicode as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)

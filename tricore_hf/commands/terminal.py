"""Keeps text that came from elsewhere from driving the terminal."""


def printable(text: str, kept: str = "") -> str:
    """The text with control and formatting characters, other than those in `kept`, spelled out as escapes."""
    return "".join(x if x.isprintable() or x in kept else ascii(x)[1:-1] for x in text)

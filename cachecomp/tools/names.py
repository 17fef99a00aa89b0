"""Users' names, made safe to show on one line."""


def printable(name: object) -> str:
    """Replace line breaks and other control characters by escapes."""
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in str(name))

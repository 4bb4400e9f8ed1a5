"""Text from pods, hardware or files, made safe to show."""

_LONGEST_QUOTE = 80


def printable(text: str) -> str:
    """The text with whatever a terminal would act on spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def quoted(text: str) -> str:
    """For a message, which may go into an NRT or an event, and so must stay short."""
    return repr(text[:_LONGEST_QUOTE]) + ("..." if len(text) > _LONGEST_QUOTE else "")

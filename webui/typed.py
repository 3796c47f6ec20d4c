"""Reads what was typed into a field, without the spaces around it that nobody can see."""

# Text that is copied from a page or a document brings the zero-width ones along.
_INVISIBLE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u2060\ufeff"


def trimmed(text: str) -> str:
    return text.strip(_INVISIBLE)


def trimmed_end(text: str) -> str:
    return text.rstrip(_INVISIBLE)


def lines_in(text: str) -> list[str]:
    """Return the lines that are not blank, each without the spaces at its end."""
    return [trimmed_end(line) for line in text.split("\n") if trimmed(line)]


def regex_in(text: str) -> str:
    """Return a regex on one line. A space at its end stays only if it is escaped."""
    regex = trimmed(text)
    backslashes = len(regex) - len(regex.rstrip("\\"))
    if backslashes % 2 and text.lstrip(_INVISIBLE).startswith(" ", len(regex)):
        regex += " "
    return regex.replace("\n", "\\n")

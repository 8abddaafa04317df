"""Users' names within a line of text."""


def printable(text: str) -> str:
    """With line ends and terminal control codes spelt out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)

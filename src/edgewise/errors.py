"""The one error that edgewise raises for bad input."""


class EdgewiseError(ValueError):
    """Input that cannot give a right answer. The message names the cause and, where there is one, the mend."""

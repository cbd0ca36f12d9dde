"""`python -m gradcomp`. The library imports nothing from here."""


class CommandError(Exception):
    """A failure that the user can act on. It is printed without a traceback."""

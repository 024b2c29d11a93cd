"""The exception that a command prints as a message, without a traceback."""


class InputError(ValueError):
    """An argument or input file is invalid. The message names the cause and the fix."""

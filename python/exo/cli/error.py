"""The one error that the `exo` command reports."""


class CliError(Exception):
    """A failure that is reported as one line, with exit status 1."""

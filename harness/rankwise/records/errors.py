"""The one error that means "the call, the case file or the environment is wrong" (exit status 2)."""


class UsageError(Exception):
    """rankwise was asked for something it cannot do. The message is one line that names the cause."""

"""The errors that mean that no verdict could be reached (exit status 2)."""


class UsageError(Exception):
    """rankwise was asked for something it cannot do. The message is one line that names the cause."""


class MadeUpValue(UsageError):
    """Code has read a value that a simulation does not have."""


class InternalError(Exception):
    """rankwise itself failed, which says nothing about the model. The message holds the traceback."""

    @classmethod
    def of(cls, summary: str, detail: str) -> "InternalError":
        return cls(f"internal error in rankwise, not a fault of the model: {summary}\n{detail}".strip())

"""The errors that a user can cause."""


class MemplanError(Exception):
    """The base of every error that a user can cause.

    `place` says where, as `file:line:column` or as much of that as is known.
    """

    def __init__(self, message: str, place: str | None = None) -> None:
        super().__init__(message, place)
        self.message = message
        self.place = place

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message

    def format_diagnostic(self) -> str:
        """Returns the `location: error: message` line that the command-line tools print."""
        return f"{self.place}: error: {self.message}" if self.place else f"error: {self.message}"


class DoesNotFitError(MemplanError):
    """A memory space is too small for its buffers.

    `needed` is the smallest size in bytes that was found, or None if a size is unbounded.
    """

    def __init__(self, message: str, place: str | None = None, needed: int | None = None) -> None:
        super().__init__(message, place)
        self.needed = needed

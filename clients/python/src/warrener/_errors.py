"""What can go wrong with a call."""


class Error(Exception):
    """The base of Warrener's errors. None of them holds a password."""


class Unreachable(Error):
    """The broker cannot be reached. A call that was sent earlier may still take effect."""


class NoCoordinator(Error):
    """The broker is up, but no coordinator answered. The call may take effect once one runs."""


class Refused(Error):
    """The call was refused, and changed nothing. Only the `code` "full" is worth a retry."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

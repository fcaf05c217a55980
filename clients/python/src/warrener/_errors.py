"""What can go wrong with a call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._answers import Answer


class Error(Exception):
    """The base of Warrener's errors. None of them holds a password."""


class Unreachable(Error):
    """The broker cannot be reached. A call that was sent earlier may still take effect."""


class NoCoordinator(Error):
    """The broker is up, but no coordinator answered. The call may take effect once one runs."""


class Denied(Error):
    """The login or a certificate was refused, or the user lacks a permission."""


class Closed(Error):
    """The client was closed. A call that was sent earlier may still take effect."""


class Busy(Error):
    """The job was not accepted: a rival's `request` outlasted the wait. Submit it again."""

    answers: "Sequence[Answer | Busy | Refused]" = ()
    """From `submit_all`, what became of each job, in order. Otherwise empty."""


class Refused(Error):
    """The call was refused, and changed nothing. Only the `code` "full" is worth a retry."""

    answers: "Sequence[Answer | Busy | Refused]" = ()
    """From `submit_all`, what became of each job, in order. Empty if nothing was sent."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

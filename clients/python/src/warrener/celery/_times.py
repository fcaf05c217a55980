"""Celery's ways to write a time."""

from datetime import UTC, datetime


def seconds_until(when: float | str | datetime | None) -> float | None:
    """Reads a time as Celery's `expires` and `eta` may be written."""
    if isinstance(when, str):
        when = datetime.fromisoformat(when)
    if isinstance(when, datetime):
        return (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return when

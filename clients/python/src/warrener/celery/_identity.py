"""Which calls of a task are the same work."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kombu.utils.json import JSONEncoder

from .._job import Job

# The text travels in a header, and all of a message's headers must fit one frame.
_LONGEST_URL = 1_000


class _Encoder(JSONEncoder):
    def default(self, o: Any) -> Any:
        # For a task with `pydantic=True`.
        if hasattr(o, "model_dump"):
            return o.model_dump(mode="json")
        return super().default(o)  # type: ignore[no-untyped-call]


def kind(name: str) -> str:
    """The name as a kind of worker. Where it has to be changed, a digest keeps it apart."""
    plain = _plain(name)
    return name if plain == name else f"{plain[:80]}.{_digest(name)[:16]}"


def job(task_name: str, url: str) -> Job:
    """The task's name is the kind. Where it has to be changed, the `processor` keeps it apart."""
    worker = _plain(task_name)
    processor = "" if worker == task_name else _digest(task_name)
    return Job(url, worker=worker, processor=processor, exact=True)


def arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Each argument by its name, however it was passed, and with the defaults."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            # A keyword can have the name of `*args`, or of a positional-only parameter.
            named |= {f"**{key}" if key in named else key: it for key, it in value.items()}
        else:
            named[name] = value
    return named


def check_unique_on(function: Callable[..., Any], unique_on: Sequence[str]) -> None:
    if isinstance(unique_on, str):
        raise TypeError(f"`unique_on` is a list of names; write [{unique_on!r}]")
    parameters = inspect.signature(function).parameters
    if any(it.kind is inspect.Parameter.VAR_KEYWORD for it in parameters.values()):
        return
    for name in unique_on:
        if name not in parameters:
            raise ValueError(
                f"`unique_on` names `{name}`, but {function.__name__} takes {list(parameters)}"
            )


def url(named: Mapping[str, Any], unique_on: Sequence[str] | None) -> str:
    """The arguments that count, as JSON with sorted keys. If that is long, its digest."""
    for name in unique_on or ():
        if name not in named:
            raise TypeError(
                f"`unique_on` names `{name}`, but this call has only {list(named)}; correct the "
                "name, give that argument a default, or have the task's decorators use "
                "functools.wraps"
            )
    chosen = named if unique_on is None else {name: named[name] for name in unique_on}
    try:
        # Read back first, so that keys of any type are strings by the time they are sorted.
        plain = json.loads(json.dumps(chosen, cls=_Encoder))
    except TypeError as error:
        raise TypeError(f"{error}; pass JSON, or leave that argument out of `unique_on`") from None
    text = json.dumps(plain, sort_keys=True, separators=(",", ":"))
    return text if len(text) <= _LONGEST_URL else f"sha256:{_digest(text)}"


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:100]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()

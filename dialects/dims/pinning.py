"""What happens when code needs the number that an open length stands for."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from dotfuse.dialects.errors import UnsupportedError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

IS_STRICT = ContextVar("is_strict", default=False)
"""Whether `==` needs the number too. It does in a user's code, which was written for integers."""


class NeedsNumberError(UnsupportedError):
    """These dimensions cannot stay open. `culprit` says what needs their sizes."""

    def __init__(self, dims: Iterable[str], culprit: str = "") -> None:
        self.dims, self.culprit = tuple(dims), culprit
        flags = " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in self.dims)
        super().__init__(
            f"{culprit or 'it'} needs the size of {', '.join(self.dims)}, which is open. "
            f"Pin it with {flags} (in Python, dims={{...}})"
        )


@contextmanager
def blaming(culprit: str, *, is_users: bool = False) -> Iterator[None]:
    """Names the culprit of a NeedsNumberError that has none yet."""
    token = IS_STRICT.set(is_users)
    try:
        yield
    except NeedsNumberError as error:
        if error.culprit:
            raise
        raise NeedsNumberError(error.dims, culprit).with_traceback(error.__traceback__) from None
    finally:
        IS_STRICT.reset(token)


def lenient(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Marks a function of ours that a user's code may call, in which `==` is only a choice."""

    @wraps(function)
    def wrapped(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        token = IS_STRICT.set(False)
        try:
            return function(*arguments, **keywords)
        finally:
            IS_STRICT.reset(token)

    return wrapped


def is_users(thing: object) -> bool:
    """Whether an operator or a pass was defined outside dotfuse."""
    return not type(thing).__module__.startswith("dotfuse.")

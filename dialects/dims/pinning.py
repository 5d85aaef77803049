"""What happens when code needs the number that an open length stands for."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from dotfuse.dialects.errors import UnsupportedError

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


def is_users(thing: object) -> bool:
    """Whether an operator or a pass was defined outside dotfuse."""
    return not type(thing).__module__.startswith("dotfuse.")

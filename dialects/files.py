"""Writing a file so that a reader, a kill or a full disk never meets half of it."""

from __future__ import annotations

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from dotfuse.dialects.errors import CompilerError, InputError

PathLike: TypeAlias = str | os.PathLike[str]


def write_atomically(path: PathLike, data: bytes | memoryview | str) -> None:
    """Replaces the file with this content, or leaves it as it was. Text is written as UTF-8."""
    with open_atomically(path) as file:
        file.write(data.encode() if isinstance(data, str) else data)


@contextmanager
def open_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the path's place when the block ends without an exception.

    A symbolic link keeps pointing where it did, and a device or a pipe is written directly.
    """
    try:
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as stream:
                yield stream
            return
        final = Path(os.path.realpath(path))
        draft = final.with_name(f".dotfuse-{secrets.token_hex(8)}.tmp")
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Unlike a TemporaryDirectory, it is not removed by a forked child that exits meanwhile."""
    try:
        folder = tempfile.mkdtemp(prefix="dotfuse-")
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise CompilerError(
            f"cannot work in {tempfile.gettempdir()}: {error}; free some space, or set TMPDIR"
        ) from error


def make_directory(path: PathLike) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {os.fspath(path)}: {error.strerror}") from error
    return Path(path)

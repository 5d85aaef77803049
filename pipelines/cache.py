"""Compiled files, kept by a hash of all that went into them.

An entry is a folder that appears by one rename, so compiles may share the cache with no lock.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import platformdirs

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import scratch_folder
from dotfuse.dialects.ir.builtins import Literal
from dotfuse.dialects.ir.structure import operator_key
from dotfuse.dialects.program import Program
from dotfuse.runtime.records import to_json

_Opened = TypeVar("_Opened")
_MODEL = "model.vmfb"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.draft\w+)?")
_ABANDONED_AFTER = 24 * 3600
_DEFAULT_MEGABYTES = 10_000


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int = _DEFAULT_MEGABYTES * 10**6
    """The most bytes to keep. Beyond that, the entries that were used longest ago are removed."""

    @staticmethod
    def default() -> Cache:
        """As the variables DOTFUSE_CACHE_DIR and DOTFUSE_CACHE_MB say. A size of 0 is no cache."""
        folder = os.environ.get("DOTFUSE_CACHE_DIR") or platformdirs.user_cache_dir("dotfuse")
        size = os.environ.get("DOTFUSE_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
        if not size.isdecimal():
            raise InputError(f"DOTFUSE_CACHE_MB is {size!r}; give a whole number of megabytes")
        return Cache(Path(folder).expanduser() / "builds", int(size) * 10**6)

    def find(self, key: str, open_file: Callable[[Path], _Opened]) -> _Opened | None:
        """Opens an entry. If `open_file` finds it damaged, it is removed."""
        entry = self.folder / key
        if not os.path.isdir(entry):  # noqa: PTH112 (Path's raises if the cache is unreadable)
            return None
        with suppress(OSError):
            os.utime(entry)
        with suppress(InputError):
            return open_file(entry / _MODEL)
        shutil.rmtree(entry, ignore_errors=True)
        return None

    def add(
        self, key: str, write: Callable[[Path], None], open_file: Callable[[Path], _Opened]
    ) -> _Opened:
        """Has a file written, and opens it. If the cache cannot take it, that is only a warning."""
        with scratch_folder() as built:
            write(built / _MODEL)
            try:
                if _size(built) <= self.limit:
                    self._store(key, built)
            except OSError as error:
                warnings.warn(
                    f"cannot write the cache in {self.folder}: {error.strerror}; the model will be "
                    "compiled again next time, unless DOTFUSE_CACHE_DIR names a better folder",
                    stacklevel=2,
                )
            return self.find(key, open_file) or open_file(built / _MODEL)

    def size(self) -> int:
        """Bytes in use."""
        return sum(map(_size, self._entries()))

    def clear(self) -> None:
        for entry in self._entries():
            if not _is_being_written(entry):
                shutil.rmtree(entry, ignore_errors=True)

    def _store(self, key: str, built: Path) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f"{key}.draft", dir=self.folder))
        try:
            for file in built.iterdir():
                shutil.copyfile(file, draft / file.name)
            with suppress(OSError):  # Another compile may have made the same entry meanwhile.
                draft.rename(self.folder / key)
                self._evict()
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _entries(self) -> list[Path]:
        return [entry for entry in self.folder.glob("*") if _ENTRY_NAME.fullmatch(entry.name)]

    def _evict(self) -> None:
        finished = [entry for entry in self._entries() if not _is_being_written(entry)]
        kept = 0
        for entry in sorted(finished, key=lambda entry: -entry.stat().st_mtime_ns):
            kept += _size(entry)
            if kept > self.limit or entry.suffix:
                shutil.rmtree(entry, ignore_errors=True)


def cache_key(
    programs: Sequence[Program], devices: Sequence[Device], options: object
) -> str | None:
    """The key of a compile. None if it has a user's operator, whose code may change unseen."""
    digest = hashlib.sha256(_toolchain())
    digest.update(json.dumps([list(map(to_json, devices)), options], sort_keys=True).encode())
    for module in (module for program in programs for module in program.modules):
        if any(not type(found.op).__module__.startswith("dotfuse.") for found in module):
            return None
    for program in programs:
        for line in _lines(program):
            digest.update(repr(line).encode())
    return digest.hexdigest()


def _lines(program: Program) -> Iterator[object]:
    modules = {id(module): position for position, module in enumerate(program.modules)}
    for module in program.modules:
        yield module.name, module.bypass, [(str(x), y) for x, y in module.requirements.items()]
        positions = {found: position for position, found in enumerate(module)}
        for found in positions:
            op = found.op
            yield (
                (op.shape, op.digest) if isinstance(op, Literal) else operator_key(op),
                [positions[value] for value in found.inputs],
                [modules[id(submodule)] for submodule in found.modules],
                found.origin,
            )


@cache
def _toolchain() -> bytes:
    """A hash of dotfuse's own source, and of the versions that a build depends on."""
    packages = ("iree-base-compiler", "iree-base-runtime", "numpy", "ml_dtypes")
    digest = hashlib.sha256(" ".join(map(version, packages)).encode())
    package = Path(__file__).parent.parent
    for folder in ("dialects", "lowering", "pipelines", "runtime"):
        for source in sorted((package / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()


def _size(entry: Path) -> int:
    with suppress(OSError):
        return sum(path.stat().st_size for path in entry.iterdir())
    return 0


def _is_being_written(entry: Path) -> bool:
    with suppress(OSError):
        return bool(entry.suffix) and time.time() - entry.stat().st_mtime < _ABANDONED_AFTER
    return False

"""A `.vmfb` and its weights as stored: mapped, checked and saved, with no device."""

from __future__ import annotations

import os
import struct
import zipfile
from pathlib import Path
from typing import Any

import iree.runtime as ireert

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike, open_atomically
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.mapping import MappedFile, crc32
from dotfuse.runtime.failures import FAILURES, summary
from dotfuse.runtime.hal.queue import vm_instance
from dotfuse.runtime.plan import REPLAY_SUFFIX, Constant, Plan, function_on
from dotfuse.runtime.plan_format import read_plan
from dotfuse.runtime.signature import IREE_RELEASE, Signature
from dotfuse.runtime.weights import Weights

WEIGHTS_SUFFIX = ".irpa"
_PROGRAM = "module.fb"
"""The member that IREE reads in place, even as it unloads a module."""


class Archive:
    """The files are mapped, so they may be deleted or replaced while this is in use."""

    def __init__(self, path: PathLike) -> None:
        self._open(os.fspath(path), _map(Path(path)))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.name, *self._files

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._open(*state)

    def _open(self, name: str, code: MappedFile, weights: MappedFile | None = None) -> None:
        self.name, self._code = name, code
        try:
            self._members = _list_members(self._code)
            self.module, self.signature = _read(self._code)
        except InputError as error:
            raise InputError(f"cannot load {self.name}: {error}") from error
        self._code.keep_start(sum(self._locate(_PROGRAM)))
        self.weights: Weights | None = None
        self._files = [self._code]
        if self.signature.external_weights:
            beside = Path(name).with_suffix(WEIGHTS_SUFFIX)
            self.weights = Weights(beside, weights or _map(beside), name)
            self._files.append(self.weights.mapping)

    def check(self) -> None:
        """Raises if a file was written over, and its content could not be kept."""
        for file in self._files:
            file.check()

    def name_on(self, function: str, architecture: int) -> str:
        """What a function is called on one of the signature's devices."""
        own = function_on(function, architecture)
        return own if self.module.lookup_function(own) else function

    def plan(self, function: str, architecture: int = 0) -> Plan | None:
        name = self.name_on(function, architecture)
        replay = self.module.lookup_function(name + REPLAY_SUFFIX)
        try:
            dims = self.signature.specialization(function).all_dims
            position = architecture if name == function else 0
            return read_plan(replay.reflection, position, dims) if replay else None
        except (ValueError, TypeError, IndexError) as error:
            raise self._damaged(str(error)) from error

    @property
    def members(self) -> list[str]:
        return list(self._members)

    def read_member(self, name: str) -> bytes:
        start, size = self._locate(name)
        return self._code[start : start + size]

    def read_constant(self, constant: Constant) -> Array:
        """A view of the mapped file."""
        if constant.external and self.weights:
            mapping, start = self.weights.mapping, self.weights.offset_of(constant.name)
        else:
            mapping, start = self._code, self._locate(constant.name)[0]
        return mapping.array()[start + constant.offset :][: constant.size]

    def release_pages(self) -> None:
        """Lets the host forget what a GPU now holds. Pages come back from the file if needed."""
        for file in self._files:
            file.release_pages()

    def save(self, path: PathLike) -> None:
        """Both files are written in full before either takes its place."""
        weights_path = Path(path).with_suffix(WEIGHTS_SUFFIX) if self.weights else None
        if weights_path == Path(path):
            raise InputError(f"{os.fspath(path)} is where the weights go; end the name in .vmfb")
        self.check()
        with open_atomically(path) as code:
            code.writelines(self._code.pieces())
            code.flush()
            self.check()
            if weights_path and self.weights:
                with open_atomically(weights_path) as weights:
                    weights.writelines(self.weights.mapping.pieces())
                    self.check()

    def _locate(self, name: str) -> tuple[int, int]:
        if name not in self._members:
            raise self._damaged(f"it lacks {name}")
        return self._members[name]

    def _damaged(self, how: str) -> InputError:
        return InputError(f"{self.name} is damaged ({how}); compile the model again")


def _map(path: Path) -> MappedFile:
    try:
        return MappedFile(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except EOFError as error:
        raise InputError(f"cannot load {path}: it is empty; compile the model again") from error


def _list_members(code: MappedFile) -> dict[str, tuple[int, int]]:
    """A `.vmfb` is also a ZIP archive, with no compression. Gives each member's start and size.

    Checksums are verified, since damaged code or weights would crash or give wrong results.
    """
    if code[:4] != b"PK\x03\x04":
        raise InputError("it is not a .vmfb; make one with `dotfuse compile`")
    members = {}
    try:
        for entry in zipfile.ZipFile(code).infolist():  # type: ignore[call-overload]
            name_and_extra = struct.unpack_from("<HH", code, entry.header_offset + 26)
            start = entry.header_offset + 30 + sum(name_and_extra)
            members[entry.filename] = start, entry.file_size
            if crc32(code.pieces(start, entry.file_size)) != entry.CRC:
                raise zipfile.BadZipFile(entry.filename)
    except (zipfile.BadZipFile, struct.error, ValueError, OverflowError, RuntimeError) as error:
        raise InputError("it is cut short or damaged; copy it again, or compile again") from error
    return members


def _read(code: MappedFile) -> tuple[Any, Signature]:
    try:
        module = ireert.VmModule.wrap_buffer(vm_instance(), code)
        main = module.lookup_function("main")
        reflection = main.reflection if main else {}
    except FAILURES as error:
        raise InputError(
            f"it is damaged, or for another IREE than {IREE_RELEASE} ({summary(error)}); "
            "compile the model again"
        ) from error
    signature = Signature.from_reflection(reflection)
    if signature.iree_release != IREE_RELEASE:
        raise InputError(
            f"it was compiled with IREE {signature.iree_release}, and the runtime here is "
            f"{IREE_RELEASE}; compile the model again, or install that iree-base-runtime"
        )
    for specialization in signature.specializations:
        if specialization.function not in module.function_names:
            raise InputError(f"it lacks the function {specialization.function!r}; compile it again")
    return module, signature

"""A `.vmfb` and its weights as stored: mapped, checked and saved, with no device."""

from __future__ import annotations

import mmap
import os
import zipfile
from pathlib import Path
from typing import Any

import iree.runtime as ireert

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike, open_atomically
from dotfuse.runtime.drivers import vm_instance
from dotfuse.runtime.failures import IREE_ERRORS, summary
from dotfuse.runtime.plan import REPLAY_SUFFIX, Plan
from dotfuse.runtime.signature import IREE_RELEASE, Signature

WEIGHTS_SCOPE = "weights"
WEIGHTS_SUFFIX = ".irpa"


class Archive:
    """The files are mapped, so they may be deleted or replaced while this is in use."""

    def __init__(self, path: PathLike) -> None:
        self.name = os.fspath(path)
        self._code = _map(Path(path))
        try:
            self.module, self.signature = _read(self._code)
        except InputError as error:
            raise InputError(f"cannot load {self.name}: {error}") from error
        self._weights_path = Path(path).with_suffix(WEIGHTS_SUFFIX)
        self._weights = _map(self._weights_path) if self.signature.external_weights else None

    def plan(self, function: str) -> Plan | None:
        replay = self.module.lookup_function(function + REPLAY_SUFFIX)
        try:
            return Plan.from_reflection(replay.reflection) if replay else None
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.name} is damaged ({error}); compile it again") from error

    def member(self, name: str) -> bytes:
        """One file of the ZIP archive that a `.vmfb` also is."""
        with zipfile.ZipFile(_Seekable(self._code)) as archive:
            return archive.read(name)

    def instantiate(self, hal_device: Any) -> Any:
        """A VM context, with the kernels and the weights on the device."""
        instance = vm_instance()
        modules = [ireert.create_hal_module(instance, hal_device), self.module]
        if self._weights is None:
            return ireert.VmContext(instance, modules)
        mismatch = f"{self._weights_path} is not the weights of {self.name}; compile it again"
        index = ireert.ParameterIndex()
        try:
            index.load_from_file_handle(ireert.FileHandle.wrap_memory(self._weights), "irpa")
        except IREE_ERRORS as error:
            raise InputError(mismatch) from error
        provider = index.create_provider(scope=WEIGHTS_SCOPE)
        try:
            weights = ireert.create_io_parameters_module(instance, provider)
            return ireert.VmContext(instance, [weights, *modules])
        except IREE_ERRORS as error:
            if "NOT_FOUND" in str(error) and "parameter" in str(error):
                raise InputError(mismatch) from error
            raise

    def release_pages(self) -> None:
        """Lets the host forget what a GPU now holds. Pages come back from the file if needed."""
        for mapping in (self._code, self._weights):
            if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
                mapping.madvise(mmap.MADV_DONTNEED)

    def save(self, path: PathLike) -> None:
        """Both files are written in full before either takes its place."""
        weights_path = Path(path).with_suffix(WEIGHTS_SUFFIX) if self._weights else None
        if weights_path == Path(path):
            raise InputError(f"{os.fspath(path)} is where the weights go; end the name in .vmfb")
        with open_atomically(path) as code:
            code.write(self._code)
            code.flush()
            if weights_path and self._weights:
                with open_atomically(weights_path) as weights:
                    weights.write(self._weights)


class _Seekable:
    """An mmap as zipfile wants it: before Python 3.13 it lacks `seekable`."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self.read, self.seek, self.tell = mapping.read, mapping.seek, mapping.tell

    def seekable(self) -> bool:
        return True


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"cannot load {path}: it is empty; compile the model again") from error


def _read(code: mmap.mmap) -> tuple[Any, Signature]:
    if code[:4] != b"PK\x03\x04":
        raise InputError("it is not a .vmfb; make one with `dotfuse compile`")
    if not zipfile.is_zipfile(_Seekable(code)):
        raise InputError("it is cut short; copy it again, or compile the model again")
    try:
        module = ireert.VmModule.wrap_buffer(vm_instance(), code)
        main = module.lookup_function("main")
        reflection = main.reflection if main else {}
    except IREE_ERRORS as error:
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

"""Weights that are kept in an `.irpa` beside the `.vmfb`."""

from __future__ import annotations

import mmap
from pathlib import Path

import iree.runtime as ireert

from dotfuse.dialects.errors import InputError
from dotfuse.runtime.failures import FAILURES

SCOPE = "weights"


class Weights:
    """Each is named by a digest of its content, so those of another model are not found."""

    def __init__(self, path: Path, mapping: mmap.mmap, model: str) -> None:
        self.mapping, self._path, self._model = mapping, path, model
        index = ireert.ParameterIndex()
        try:
            index.load_from_file_handle(ireert.FileHandle.wrap_memory(mapping), "irpa")
        except FAILURES as error:
            raise self.mismatch() from error
        self.provider = index.create_provider(scope=SCOPE)
        stored = {key: entry for key, entry in index.items() if entry.is_file}
        self._offsets = {key: entry.file_storage[1] for key, entry in stored.items()}
        if any(self._offsets[key] + entry.length > len(mapping) for key, entry in stored.items()):
            raise self.mismatch()

    def offset_of(self, key: str) -> int:
        if key not in self._offsets:
            raise self.mismatch()
        return int(self._offsets[key])

    def mismatch(self) -> InputError:
        return InputError(
            f"{self._path} does not hold the weights of {self._model}; copy the two files "
            "together, or compile the model again"
        )

"""Weights that are kept in an `.irpa` beside the `.vmfb`.

Each entry is named by a digest of its type and content, so those of another model are not found.
Since version 2 its metadata holds a CRC-32, which is several times quicker to check.
"""

from __future__ import annotations

import hashlib
from functools import partial
from pathlib import Path

import iree.runtime as ireert

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.mapping import MappedFile, crc32
from dotfuse.runtime.failures import FAILURES
from dotfuse.runtime.parallel import run_all

SCOPE = "weights"
_TAG = b"dotfuse 2 crc32="
METADATA_BYTES = len(_TAG) + 8

_DIGESTED_TYPES = (b"f32", b"f16", b"i8", b"i16", b"i32", b"i64", b"f64")
"""A weight's name is a digest of one of these and its bytes. The file does not say which one."""


def metadata_for(checksum: int) -> bytes:
    return b"%s%08x" % (_TAG, checksum)


class Weights:
    """Opening the file checks every weight."""

    def __init__(self, path: Path, mapping: MappedFile, model: str) -> None:
        self.mapping, self._path, self._model = mapping, path, model
        index = ireert.ParameterIndex()
        try:
            index.load_from_file_handle(ireert.FileHandle.wrap_memory(mapping), "irpa")
            entries = dict(index.items())
            self._offsets = {key: entry.file_storage[1] for key, entry in entries.items()}
        except FAILURES as error:
            raise self.mismatch() from error
        if any(self._offsets[key] + entry.length > len(mapping) for key, entry in entries.items()):
            raise self.mismatch()
        self.provider = index.create_provider(scope=SCOPE)
        self._latest_type = _DIGESTED_TYPES[0]
        run_all(partial(self._check, key, x.length, x.metadata) for key, x in entries.items())

    def offset_of(self, key: str) -> int:
        if key not in self._offsets:
            raise self.mismatch()
        return int(self._offsets[key])

    def mismatch(self) -> InputError:
        return InputError(
            f"{self._path} does not hold the weights of {self._model}; copy the two files "
            "together, or compile the model again"
        )

    def _check(self, key: str, size: int, metadata: bytes) -> None:
        if metadata.startswith(_TAG):
            intact = metadata == metadata_for(crc32(self.mapping.pieces(self._offsets[key], size)))
        else:
            intact = self._is_named_for_content(key, size)
        if not intact:
            raise InputError(
                f"{self._path} is damaged: a weight fails its checksum; copy it again, or compile "
                "the model again"
            )

    def _is_named_for_content(self, key: str, size: int) -> bool:
        for dtype in dict.fromkeys((self._latest_type, *_DIGESTED_TYPES)):
            digest = hashlib.sha256(dtype)
            for piece in self.mapping.pieces(self._offsets[key], size):
                digest.update(piece)
            if digest.hexdigest()[:32] == key:
                self._latest_type = dtype
                return True
        return False

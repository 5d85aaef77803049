"""Constants, kept apart from the MLIR so that no weight is ever printed or parsed."""

from __future__ import annotations

import hashlib
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from dotfuse.dialects.errors import CompilerError
from dotfuse.dialects.ir.copying import contiguous
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.types import storage_dtype, tensor_type

_KEPT_IN_MEMORY = _CHUNK = 1 << 20


@dataclass(frozen=True)
class Weight:
    key: str
    """A digest of its type and bytes, so that no other model's weights can pass for it."""
    shape: Shape


class Weights:
    """The constants of one file. Equal ones are kept once.

    Their bytes wait in a temporary file, so that the repacked ones are never all in memory.
    """

    def __init__(self) -> None:
        self.size = 0
        """Bytes in all."""
        self.sizes: dict[str, int] = {}
        """Bytes, by key."""
        self._offsets: dict[str, int] = {}
        self._spool = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    def add(self, array: Array) -> Weight:
        shape, data = Shape.of(array), contiguous(array).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(storage_dtype(shape.dtype).value.encode())
        digest.update(data)
        key = digest.hexdigest()[:32]
        if key not in self.sizes:
            self._store(key, data)
        return Weight(key, shape)

    def chunks(self, key: str) -> Iterator[bytes]:
        for start in range(0, self.sizes[key], _CHUNK):
            self._spool.seek(self._offsets[key] + start)
            yield self._spool.read(min(_CHUNK, self.sizes[key] - start))

    def _store(self, key: str, data: memoryview) -> None:
        try:
            self._spool.seek(self.size)
            self._spool.write(data)
        except OSError as error:
            raise CompilerError(
                f"cannot write the weights in {tempfile.gettempdir()}: {error.strerror}; "
                "free some space, or set TMPDIR"
            ) from error
        self._offsets[key], self.sizes[key] = self.size, len(data)
        self.size += len(data)


def dense(array: Array) -> ir.Attribute:
    """A copy of the array. A resource attribute would share it, and mishandles some types."""
    shape = Shape.of(array)
    flat = np.ascontiguousarray(array).reshape(-1).view(storage_dtype(shape.dtype).numpy)
    return ir.DenseElementsAttr.get(flat, type=tensor_type(shape))

"""Constants. A module names them as parameters, so that no weight is ever printed or parsed."""

from __future__ import annotations

import hashlib
import re
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import util

from dotfuse.dialects.errors import CompilerError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.tensors import nested_ops, reshape
from dotfuse.lowering.types import storage_dtype, tensor_of, tensor_type

_SCOPE = "weights"
_KEY = re.compile(f'"{_SCOPE}"::"([0-9a-f]+)"')
_PART = re.compile(r"dense_resource<w([0-9a-f]{32})|dense<0> : vector<(\d+)xi8>")
_KEPT_IN_MEMORY = _CHUNK = 1 << 25


@dataclass(frozen=True)
class _Weight:
    symbol: str
    shape: Shape
    offset: int


class Weights:
    """The constants of one module. Equal ones share a global, across its functions too.

    Each one's key is a digest, so no other model's archive fits the module. Their bytes wait in a
    temporary file, so that a model's repacked weights are never all in memory.
    """

    def __init__(self, module: ir.Module) -> None:
        self.size = 0
        """Bytes in all."""
        self._module = module
        self._weights: dict[str, _Weight] = {}
        self._spool = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        # Not at exit, where a forked child would flush into the file that its parent is writing.
        weakref.finalize(self, self._spool.close).atexit = False

    @property
    def sizes(self) -> dict[str, int]:
        """Bytes, by key."""
        return {key: weight.shape.bytes for key, weight in self._weights.items()}

    def load(self, array: Array) -> ir.Value:
        """The array as a tensor, at the insertion point."""
        shape, data = Shape.of(array), np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256(storage_dtype(shape.dtype).value.encode())
        digest.update(data)
        key = digest.hexdigest()[:32]
        weight = self._weights.get(key) or self._add(key, shape, data)
        loaded = util.global_load(tensor_type(weight.shape), weight.symbol, is_immutable=True)
        return reshape(loaded, shape.lens)

    def chunks(self, key: str) -> Iterator[bytes]:
        weight = self._weights[key]
        for start in range(0, weight.shape.bytes, _CHUNK):
            self._spool.seek(weight.offset + start)
            yield self._spool.read(min(_CHUNK, weight.shape.bytes - start))

    def reserve(self, module: ir.Module) -> None:
        """Turns the module's parameters into constants that have no data yet."""
        for op in module.body.operations:
            if op.operation.name == "util.global" and (key := _KEY.search(str(op.initial_value))):
                reserved = f"dense_resource<w{key[1]}> : {op.type_.value}"
                op.attributes["initial_value"] = ir.Attribute.parse(reserved)

    def fill(self, module: ir.Module) -> None:
        """Gives data to the buffers in which IREE has since laid out those constants."""
        for op in nested_ops(module):
            if op.name == "util.buffer.constant":
                parts = _PART.findall(str(op.attributes["value"]))
                if any(key for key, _ in parts):
                    op.attributes["value"] = self._packed(parts)

    def _packed(self, parts: list[tuple[str, str]]) -> ir.Attribute:
        data = bytearray()
        for key, padding in parts:
            for chunk in self.chunks(key) if key else [bytes(int(padding))]:
                data += chunk
        kind = tensor_of([len(data)], ir.IntegerType.get_signless(8))
        return ir.DenseResourceElementsAttr.get_from_buffer(data, "weights", kind, alignment=8)

    def _add(self, key: str, shape: Shape, data: memoryview) -> _Weight:
        try:
            self._spool.seek(self.size)
            self._spool.write(data)
        except OSError as error:
            raise CompilerError(
                f"cannot write the weights in {tempfile.gettempdir()}: {error.strerror}; "
                "free some space, or set TMPDIR"
            ) from error
        weight = self._weights[key] = _Weight(f"weight_{len(self._weights)}", shape, self.size)
        self.size += shape.bytes
        kind = tensor_type(shape)
        util.global_(
            weight.symbol,
            kind,
            sym_visibility="private",
            initial_value=ir.Attribute.parse(
                f'#flow.parameter.named<"{_SCOPE}"::"{key}"> : {kind}'
            ),
            ip=ir.InsertionPoint.at_block_begin(self._module.body),
        )
        return weight


def dense(array: Array) -> ir.Attribute:
    """A copy of the array. A resource attribute would share it, and mishandles some types."""
    shape = Shape.of(array)
    flat = np.ascontiguousarray(array).reshape(-1).view(storage_dtype(shape.dtype).numpy)
    return ir.DenseElementsAttr.get(flat, type=tensor_type(shape))

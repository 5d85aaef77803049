"""Element types, and the values of tensors wherever they are stored."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.mapping import MappedFile


class UnknownValueError(UnsupportedError):
    """An element type or an attribute's value is not supported, whatever the node's inputs are."""


def element_type(code: int) -> DType:
    """The type that a `TensorProto.DataType` number stands for."""
    try:
        return DType.of(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, UnsupportedError):
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise UnknownValueError(f"the element type {name} is not supported") from None


def type_code(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy))


def _unpacked(packed: Array, bits: int) -> Array:
    """A byte for each field of a stream of bytes, the lowest bits first."""
    group = math.lcm(bits, 8) // 8
    columns = np.pad(packed, (0, -packed.size % group)).reshape(-1, group).T
    fields = np.empty((columns.shape[1], 8 * group // bits), np.uint8)
    for number, field in enumerate(fields.T):
        byte, shift = divmod(number * bits, 8)
        spilled = columns[byte + 1] << 8 - shift if shift + bits > 8 else 0
        field[:] = (columns[byte] >> shift | spilled) & (1 << bits) - 1
    return fields.reshape(-1)


def external_locations(message: Message) -> set[str]:
    """The files that the tensors anywhere in a model, or in a part of one, keep their data in."""
    if isinstance(message, onnx.TensorProto):
        return {entry.value for entry in message.external_data if entry.key == "location"}
    fields = (value for field, value in message.ListFields() if field.message_type)
    parts = (
        part for value in fields for part in ([value] if isinstance(value, Message) else value)
    )
    return set().union(*map(external_locations, parts))


class StorageError(InputError):
    """A tensor's values cannot be read: a fault of the files, and of no node."""


class Tensors:
    """Reads the tensors of one file. Their external data may lie only in its folder."""

    def __init__(self, file: Path | None, folder: Path | None = None) -> None:
        self.folder = folder or (file and file.absolute().parent)
        homes = (self.folder, file and file.resolve().parent)
        self._homes = [home.resolve() for home in homes if home]
        self._mapped: dict[str, MappedFile] = {}

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        """A tensor's values. External data is mapped, not read."""
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._dense(tensor)
        dtype = element_type(tensor.data_type)
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            return numpy_helper.to_array(tensor)
        except StorageError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            raise StorageError(f"tensor '{tensor.name}' is damaged: {error}") from error

    def open_files(self, model: onnx.ModelProto) -> None:
        """Maps all external data now, after which its files may be deleted or replaced."""
        for location in external_locations(model):
            with suppress(StorageError):  # It is raised again if an import needs the file.
                self._map(location)

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else (*indices.T,)] = (
            values
        )
        return dense

    def _external(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, lens = entries.get("location", ""), tuple(tensor.dims)
        size = -(-math.prod(lens) * dtype.bits // 8)
        if not size:
            return np.empty(lens, dtype.numpy)
        start = int(entries.get("offset") or 0)
        content = self._map(location)[start : start + size]
        if start < 0 or content.size < size or int(entries.get("length") or size) < size:
            raise StorageError(
                f"the external data file '{location}' is too short for tensor '{tensor.name}'; "
                "download or export it again"
            )
        if dtype.bits < 8:
            content = _unpacked(content, dtype.bits)[: math.prod(lens)]
        return content.view(dtype.numpy).reshape(lens)

    def _map(self, location: str) -> Array:
        if location in self._mapped:
            self._mapped[location].check()
            return self._mapped[location].array()
        if self.folder is None:
            raise StorageError(
                f"the weights are in the external file '{location}'; "
                "give the model as a path, or name their folder with data_folder"
            )
        path = self.folder / location
        if not self._belongs_to_model(location, path.resolve()):
            raise StorageError(
                f"the external data path '{location}' leaves the model's folder; "
                "keep the data beside the model"
            )
        try:
            self._mapped[location] = MappedFile(path)
        except EOFError:
            return np.empty(0, np.uint8)
        except OSError as error:
            raise StorageError(
                f"cannot read the external data file {path}: {error.strerror}; "
                "keep it beside the model"
            ) from error
        return self._mapped[location].array()

    def _belongs_to_model(self, location: str, target: Path) -> bool:
        """Whether the file lies with the model, or is linked from there into a model hub's store.

        A hub's cache keeps contents in folders named `blobs`, at several levels above the model.
        """
        if any(target.is_relative_to(home) for home in self._homes):
            return True
        named = Path(location)
        stores = (above / "blobs" for home in self._homes for above in home.parents)
        climbs = named.anchor or ".." in named.parts
        return not climbs and any(target.is_relative_to(store) for store in stores)


def read_tensor_file(path: Path) -> tuple[str, Array]:
    """The name, which may be empty, and the values of a tensor that is alone in a `.pb` file."""
    try:
        tensor = onnx.load_tensor_from_string(path.read_bytes())
        return tensor.name, Tensors(path).array(tensor)
    except UnsupportedError:
        raise
    except (DecodeError, InputError) as error:
        raise InputError(f"{path} does not hold an ONNX tensor: {error}") from error

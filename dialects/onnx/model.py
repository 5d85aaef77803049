"""Reading a model and its tensors, from a file or from memory."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from dotfuse.dialects.dtypes import Array, DType
from dotfuse.dialects.errors import InputError, UnsupportedError

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | Model"


def element_type(code: int) -> DType:
    """The type that a `TensorProto.DataType` number stands for."""
    try:
        return DType.of(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, UnsupportedError):
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else code
        raise UnsupportedError(f"the element type {name} is not supported") from None


def type_code(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy))


class Model:
    """A ModelProto, the name that messages give it, and the folder of its external data."""

    def __init__(self, proto: onnx.ModelProto, label: str, folder: Path | None) -> None:
        if not proto.graph.output:
            raise InputError(
                f"{label} is not a whole ONNX model: it has no outputs; export it again"
            )
        self.proto, self.label, self.folder = proto, label, folder
        self._mapped: dict[str, Array] = {}

    @staticmethod
    def open(source: ModelSource, data_folder: str | os.PathLike[str] | None = None) -> Model:
        folder = None if data_folder is None else Path(data_folder).absolute()
        if isinstance(source, Model):
            return source
        if isinstance(source, onnx.ModelProto):
            return Model(source, "the model", folder)
        if isinstance(source, bytes | bytearray | memoryview):
            return Model(_decode(bytes(source), "the model"), "the model", folder)
        path = Path(source)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
        return Model(_decode(content, str(path)), str(path), folder or path.absolute().parent)

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        """A tensor's values. External data is mapped, not read."""
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._dense(tensor)
        dtype = element_type(tensor.data_type)
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            return numpy_helper.to_array(tensor)
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"tensor '{tensor.name}' is damaged: {error}") from error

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
        packed = dtype in (DType.I4, DType.U4)
        size = (math.prod(lens) + 1) // 2 if packed else math.prod(lens) * dtype.size
        if not size:
            return np.empty(lens, dtype.numpy)
        start = int(entries.get("offset") or 0)
        content = self._map(location)[start : start + size]
        if start < 0 or content.size < size or int(entries.get("length") or size) < size:
            raise InputError(
                f"the external data file '{location}' is too short for tensor '{tensor.name}'; "
                "download or export it again"
            )
        if packed:
            content = np.stack([content & 15, content >> 4], -1).reshape(-1)[: math.prod(lens)]
        return content.view(dtype.numpy).reshape(lens)

    def _map(self, location: str) -> Array:
        if location in self._mapped:
            return self._mapped[location]
        if self.folder is None:
            raise InputError(
                f"the weights are in the external file '{location}'; "
                "give the model as a path, or name their folder with data_folder"
            )
        path = self.folder / location
        # A model hub's cache links both the model and its data into one folder of blobs.
        homes = (self.folder.resolve(), (self.folder / Path(self.label).name).resolve().parent)
        if not any(path.resolve().is_relative_to(home) for home in homes):
            raise InputError(
                f"the external data path '{location}' leaves the model's folder; "
                "keep the data beside the model"
            )
        try:
            mapped = np.memmap(path, np.uint8, "r") if path.stat().st_size else b""
        except OSError as error:
            raise InputError(
                f"cannot read the external data file {path}: {error.strerror}; "
                "keep it beside the model"
            ) from error
        self._mapped[location] = np.frombuffer(mapped, np.uint8)
        return self._mapped[location]


def _decode(content: bytes, label: str) -> onnx.ModelProto:
    start = content[:256].lstrip(b"\xef\xbb\xbf \t\r\n")
    if not content:
        raise InputError(f"{label} is empty; download or export it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{label} is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.startswith(b"<"):
        raise InputError(f"{label} is a web page, not a model; download the raw file instead")
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise InputError(
            f"{label} is not an ONNX model, or is truncated or nested too deeply; "
            "download or export it again"
        ) from error

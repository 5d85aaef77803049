"""Reading a model, from a file or from memory."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.onnx.tensors import Tensors

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto | Model"


@dataclass(frozen=True)
class Model:
    """A ModelProto, the name that messages give it, and the reader of its tensors."""

    proto: onnx.ModelProto
    label: str
    tensors: Tensors
    file: Path | None = None

    def __post_init__(self) -> None:
        if not self.proto.graph.output or not self.proto.opset_import:
            raise InputError(
                f"{self.label} is not a whole ONNX model: it lacks outputs or an opset; "
                "download or export it again"
            )

    @staticmethod
    def open(source: ModelSource, data_folder: str | os.PathLike[str] | None = None) -> Model:
        folder = None if data_folder is None else Path(data_folder).absolute()
        if isinstance(source, Model):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            source = _decode(bytes(source), "the model")
        if isinstance(source, onnx.ModelProto):
            return Model(source, "the model", Tensors(None, folder))
        path = Path(source)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
        return Model(_decode(content, str(path)), str(path), Tensors(path, folder), path.absolute())


def _decode(content: bytes, label: str) -> onnx.ModelProto:
    start = content[:256].lstrip(b"\xef\xbb\xbf \t\r\n")
    if not content:
        raise InputError(f"{label} is empty; download or export it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{label} is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.startswith(b"<"):
        raise InputError(f"{label} is a web page, not a model; download the raw file instead")
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise InputError(
            f"{label} is not an ONNX model, or is truncated or nested too deeply; "
            "download or export it again"
        ) from error

"""Tensors in the files that people have: .npy, .npz, ONNX .pb and .safetensors."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.files import PathLike, open_atomically
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.numerics import for_arithmetic

_SAFETENSORS_TYPES = {dtype.name.replace("F8", "F8_"): dtype for dtype in DType} | {
    "F8_E4M3": DType.F8E4M3FN
}


def read_arrays(path: PathLike) -> dict[str, Array]:
    """The file's tensors by name. One that has no name is under the empty one."""
    file = Path(path)
    reader = _READERS.get(file.suffix.lower())
    if reader is None:
        raise InputError(f"{file} is not a tensor file; give one of {', '.join(_READERS)}")
    try:
        file.open("rb").close()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    try:
        return reader(file)
    except UnsupportedError as error:
        raise UnsupportedError(f"{file}: {error}; convert the tensor to another type") from error
    except Exception as error:  # Each library has its own errors for a damaged file.
        cause = "it is damaged, or holds Python objects" if "pickle" in str(error) else error
        raise InputError(f"{file} is not a valid {file.suffix} file of tensors: {cause}") from error


def read_inputs(specifications: Sequence[str], flag: str = "--input") -> dict[str, Array]:
    """Reads each `NAME=FILE`, and each `FILE` whose tensors are named as the inputs are."""
    inputs: dict[str, Array] = {}
    for specification in specifications:
        name, path = _split(specification)
        arrays = read_arrays(path)
        if name is not None:
            arrays = {name: _choose(arrays, name, path)}
        if twice := sorted(arrays.keys() & inputs.keys()):
            raise InputError(f"{flag} gives {twice[0] or 'a tensor with no name'} twice")
        inputs |= arrays
    return inputs


def input_files(specifications: Sequence[str]) -> list[Path]:
    return [Path(_split(specification)[1]) for specification in specifications]


def fit_inputs(inputs: Mapping[str, Array], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Gives what a file could not hold: the name of the only input, and types that .npy lacks."""
    fitted = dict(inputs)
    if "" in fitted and "" not in shapes:
        if len(shapes.keys() - {KEY}) != 1:
            raise InputError(
                f"a tensor has no name; write --input NAME=FILE, with one of: {', '.join(shapes)}"
            )
        fitted[next(iter(shapes))] = fitted.pop("")
    for name, array in fitted.items():
        wanted = shapes[name].dtype.numpy if name in shapes else array.dtype
        if array.dtype == np.dtype((np.void, wanted.itemsize)) and wanted.kind == "V":
            fitted[name] = array.view(wanted)
    return fitted


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Writes a .npz, or a .npy of one tensor. Types that numpy lacks are widened exactly."""
    plain = {
        name: array if DType.of(array.dtype) is DType.F16 else for_arithmetic(array)
        for name, array in arrays.items()
    }
    check_output_path(path, len(plain))
    with open_atomically(path) as file:
        if Path(path).suffix.lower() == ".npy":
            np.save(file, next(iter(plain.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez keeps some names for itself.
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def check_output_path(path: PathLike, count: int) -> None:
    suffix = Path(path).suffix.lower()
    if suffix != ".npz" and (suffix, count) != (".npy", 1):
        raise InputError(f"cannot write {count} output(s) to {os.fspath(path)}; name a .npz file")


def _split(specification: str) -> tuple[str | None, str]:
    """Both a name and a path may hold `=`: the longest ending that is a file is the path."""
    if "=" not in specification or os.path.isfile(specification):  # noqa: PTH113
        return None, specification
    cuts = [i for i, character in enumerate(specification) if character == "="]
    paths = {cut: os.path.expanduser(specification[cut + 1 :]) for cut in cuts}  # noqa: PTH111
    cut = next((cut for cut in cuts if os.path.isfile(paths[cut])), cuts[0])  # noqa: PTH113
    return specification[:cut], paths[cut]


def _choose(arrays: Mapping[str, Array], name: str, path: str) -> Array:
    if name in arrays:
        return arrays[name]
    if len(arrays) != 1:
        raise InputError(f"{path} has no tensor {name}; it has: {', '.join(arrays) or 'none'}")
    return next(iter(arrays.values()))


def _read_numpy(path: Path) -> dict[str, Array]:
    loaded = np.load(path)
    if isinstance(loaded, np.ndarray):
        return {"": loaded}
    with loaded:
        return {name: np.asarray(array) for name, array in loaded.items()}


def _read_protobuf(path: Path) -> dict[str, Array]:
    from dotfuse.dialects.onnx.tensors import read_tensor_file

    return dict([read_tensor_file(path)])


def _read_safetensors(path: Path) -> dict[str, Array]:
    from safetensors import deserialize  # Its loader for numpy knows no fp8.

    arrays = {}
    for name, tensor in deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
        if (dtype := _SAFETENSORS_TYPES.get(tensor["dtype"])) is None:
            raise UnsupportedError(f"the element type {tensor['dtype']} of {name} is not supported")
        arrays[name] = np.frombuffer(tensor["data"], dtype.numpy).reshape(tensor["shape"])
    return dict(sorted(arrays.items()))


_READERS: dict[str, Callable[[Path], dict[str, Array]]] = {
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".pb": _read_protobuf,
    ".safetensors": _read_safetensors,
}
TENSOR_SUFFIXES = tuple(_READERS)

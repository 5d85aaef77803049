"""Opening whatever a command takes as MODEL: ONNX, a text program or a saved one."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dotfuse.dialects import storage
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.program import Program, parse_text

Kind = Literal["onnx", "saved", "text", "vmfb"]

MAX_SPECIALIZATIONS = 64
_SUFFIXES: dict[str, Kind] = {".onnx": "onnx", ".dfp": "saved", ".dfir": "text", ".vmfb": "vmfb"}


def kind_of(path: Path, *, by_suffix: bool = True) -> Kind:
    """By the suffix, in either case, or else by the first bytes."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device; save the model as a file")
        with path.open("rb") as file:
            start = file.read(len(storage.MAGIC))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    if by_suffix and path.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[path.suffix.lower()]
    if start == storage.MAGIC:
        return "saved"
    return "vmfb" if start.startswith(b"PK") else "onnx" if start.startswith(b"\x08") else "text"


def companions_of(path: Path) -> list[Path]:
    """The other files that a model keeps its weights in."""
    kind = kind_of(path)
    if kind == "vmfb":
        from dotfuse.runtime.archive import WEIGHTS_SUFFIX

        return [path.with_suffix(WEIGHTS_SUFFIX)]
    if kind == "onnx":
        from dotfuse.dialects.onnx.model import Model
        from dotfuse.dialects.onnx.tensors import external_locations

        return [path.parent / name for name in external_locations(Model.open(path).proto)]
    return []


@dataclass
class Sizes:
    """What pins the symbolic dimensions of an ONNX model."""

    dims: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Several sizes for one dimension give a program for each."""
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    batch: int | None = None
    """The size of each input's first dimension, if that is symbolic and not otherwise pinned."""


def open_model(path: Path, sizes: Sizes, inputs: dict[str, Array]) -> list[Program]:
    """A program for each combination of sizes.

    The shapes of `inputs` pin dimensions too. An input that decides a shape becomes a constant,
    and is taken out of `inputs`.
    """
    kind = kind_of(path)
    if kind == "onnx":
        return _import(path, sizes, inputs)
    if kind == "vmfb":
        raise InputError(
            f"{path} is compiled already; this command needs the model that it is from"
        )
    if sizes.dims or sizes.input_shapes or sizes.batch:
        raise InputError(f"the shapes in {path} are fixed; --dim and its kin are for ONNX models")
    program = Program.load(path) if kind == "saved" else _parse(path)
    if not program.get_output_shapes():
        raise InputError(f"{path} has no results; end its first module with @return(VALUE)")
    return [program]


def _parse(path: Path) -> Program:
    try:
        return parse_text(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not an ONNX model, a saved program or a text program in UTF-8"
        ) from error


def _import(path: Path, sizes: Sizes, inputs: dict[str, Array]) -> list[Program]:
    from dotfuse.dialects.onnx import parse_onnx
    from dotfuse.dialects.onnx.constants import NeedsValuesError
    from dotfuse.dialects.onnx.interface import Declared, required_inputs
    from dotfuse.dialects.onnx.model import Model

    model = Model.open(path)
    declared = [Declared.of(info) for info in required_inputs(model.proto.graph)]
    if "" in inputs and len(declared) == 1:
        inputs[declared[0].name] = inputs.pop("")
    if "" in inputs:
        names = ", ".join(found.name for found in declared)
        raise InputError(f"a tensor has no name; write --input NAME=FILE, with one of: {names}")
    choices = {name: list(dict.fromkeys(lens)) for name, lens in sizes.dims.items()}
    shapes = dict(sizes.input_shapes)
    if all(len(lens) == 1 for lens in choices.values()):
        shapes |= {name: array.shape for name, array in inputs.items()}
    if sizes.batch is not None:
        firsts = (found.dims[0] for found in declared if found.dims)
        symbolic = {dim: [sizes.batch] for dim in firsts if isinstance(dim, str)}
        if not symbolic:
            raise InputError(f"{path} has no symbolic batch dimension; leave out --batch")
        choices = symbolic | choices
    combinations = list(
        itertools.islice(itertools.product(*choices.values()), MAX_SPECIALIZATIONS + 1)
    )
    if len(combinations) > MAX_SPECIALIZATIONS:
        raise InputError(f"--dim gives more than {MAX_SPECIALIZATIONS} combinations of sizes")

    values: dict[str, Array] = {}
    while True:
        try:
            pinned = (dict(zip(choices, lens, strict=True)) for lens in combinations)
            return [parse_onnx(model, dims, shapes, input_values=values) for dims in pinned]
        except NeedsValuesError as error:
            if missing := [name for name in error.inputs if name not in inputs]:
                flags = " ".join(f"--input {name}=FILE" for name in missing)
                raise InputError(f"{error}\nGive the values with {flags}") from error
            values |= {name: inputs.pop(name) for name in error.inputs}

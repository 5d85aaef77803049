"""Opening whatever a command takes as MODEL: ONNX, a text program or a saved one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from dotfuse.dialects import storage
from dotfuse.dialects.dims import Dim, is_open
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.interface import binder_of
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program, parse_text
from dotfuse.tools.checkpoints import START_BYTES, refuse_checkpoint, refuse_model_folder
from dotfuse.tools.ranges import Range

if TYPE_CHECKING:
    from dotfuse.runtime.signature import Specialization

Kind = Literal["onnx", "saved", "text", "vmfb"]

MAX_SPECIALIZATIONS = 64
_SUFFIXES: dict[str, Kind] = {".onnx": "onnx", ".dfp": "saved", ".dfir": "text", ".vmfb": "vmfb"}


def kind_of(path: Path, *, by_suffix: bool = True) -> Kind:
    """By the suffix, in either case, or else by the first bytes."""
    try:
        if path.is_dir():
            refuse_model_folder(path)
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device; save the model as a file")
        with path.open("rb") as file:
            start = file.read(START_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    refuse_checkpoint(path, start)
    if by_suffix and path.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[path.suffix.lower()]
    if start.startswith(storage.MAGIC):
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
class Choices:
    """What the flags say of a model's dimensions. The others stay open."""

    dims: Mapping[str, Sequence[int] | Range] = field(default_factory=dict)
    """Several sizes for one dimension give a program for each."""
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    batch: int | None = None
    """The size of each input's first dimension, if that is symbolic and not otherwise chosen."""
    are_inputs_examples: bool = False
    """Whether other calls may have other shapes than the given inputs, which then pin nothing."""

    def combinations(
        self, path: Path, own: Mapping[str, Dim], firsts: Sequence[str]
    ) -> list[dict[str, int | Dim]]:
        """The `dims` of each program. `firsts` are the dimensions that lead an input's shape."""
        if self.batch is not None and not firsts:
            raise InputError(f"{path} has no symbolic batch dimension; leave out --batch")
        choices: dict[str, Sequence[int | Dim]] = {
            name: [self.batch] for name in firsts if self.batch is not None
        }
        for name, given in self.dims.items():
            if isinstance(given, Range):
                choices[name] = [given.narrow(own.get(name, Dim(name=name)))]
            else:
                choices[name] = list(dict.fromkeys(given))
        if math.prod(map(len, choices.values())) > MAX_SPECIALIZATIONS:
            raise InputError(f"--dim gives more than {MAX_SPECIALIZATIONS} combinations of sizes")
        return [dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values())]


def first_dims(shapes: Mapping[str, Shape]) -> list[str]:
    firsts = (shape.lens[0] for shape in shapes.values() if shape.rank)
    return [length.name for length in firsts if isinstance(length, Dim)]


def open_model(
    path: Path, choices: Choices, inputs: dict[str, Array], like: Specialization | None = None
) -> list[Program]:
    """A program for each combination of sizes.

    The shapes of `inputs` pin an ONNX model too, unless there is a list of sizes or a range. An
    input that decides a shape becomes a constant, and is taken out of `inputs`. Where nothing
    else is said of its dimensions, an ONNX model gets the lengths of the function `like`.
    """
    kind = kind_of(path)
    if kind == "onnx":
        return _import(path, choices, inputs, like)
    if kind == "vmfb":
        raise InputError(
            f"{path} is compiled already; this command needs the model that it is from"
        )
    program = Program.load(path) if kind == "saved" else _parse(path)
    if not program.get_output_shapes():
        raise InputError(f"{path} has no results; end its first module with @return(VALUE)")
    if not program.dims:
        if choices.dims or choices.input_shapes or choices.batch:
            raise InputError(f"the shapes in {path} are fixed; --dim and its kin are for open ones")
        return [program]
    firsts = first_dims(program.get_parameter_shapes())
    programs = map(program.with_dims, choices.combinations(path, program.dims, firsts))
    return [_with_input_shapes(found, choices.input_shapes) for found in programs]


def _with_input_shapes(program: Program, given: Mapping[str, Sequence[int]]) -> Program:
    if not given:
        return program
    shapes = program.get_parameter_shapes()
    if unknown := [name for name in given if name not in shapes]:
        raise InputError(f"there is no input '{unknown[0]}'; the inputs are {', '.join(shapes)}")
    sizes = binder_of(program.get_main_module()).complete(given)
    return program.with_dims({dim.name: sizes[dim] for name in given for dim in shapes[name].dims})


def _parse(path: Path) -> Program:
    try:
        return parse_text(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not an ONNX model, a saved program or a text program in UTF-8"
        ) from error


def _import(
    path: Path, choices: Choices, inputs: dict[str, Array], like: Specialization | None
) -> list[Program]:
    from dotfuse.dialects.onnx.constants import NeedsValuesError
    from dotfuse.dialects.onnx.importer import check_inputs, translate
    from dotfuse.dialects.onnx.interface import Declared, required_inputs, shapes_of_inputs
    from dotfuse.dialects.onnx.model import Model

    model = Model.open(path)
    check_inputs(model)
    declared = [Declared.of(info) for info in required_inputs(model.proto.graph)]
    if "" in inputs and len(declared) == 1:
        inputs[declared[0].name] = inputs.pop("")
    if "" in inputs:
        names = ", ".join(found.name for found in declared)
        raise InputError(f"a tensor has no name; write --input NAME=FILE, with one of: {names}")
    shaped = {found.name: found.dims for found in declared if found.dims is not None}
    has_range = any(isinstance(given, Range) for given in choices.dims.values())
    whole = {name: array.shape for name, array in inputs.items()}
    inherited: dict[str, int | Dim] = {}
    if like is not None:
        whole = {x.name: x.shape.lens for x in like.inputs if not x.shape.is_open} | whole
        inherited = _dims_of(like, shaped) if like.dims else {}
    is_open_ended = has_range or inherited or choices.are_inputs_examples
    if is_open_ended or any(len(set(sizes)) > 1 for sizes in choices.dims.values()):
        whole = {name: lens for name, lens in whole.items() if name not in shaped}
    shapes = {**choices.input_shapes, **whole}
    own = {dim.name: dim for dim in like.dims} if like else {}
    if has_range:
        defaults = shapes_of_inputs(model.proto.graph, {}, shapes).values()
        own = {dim.name: dim for shape in defaults for dim in shape.dims} | own
    firsts = [dims[0] for dims in shaped.values() if dims and isinstance(dims[0], str)]
    combinations = [inherited | dims for dims in choices.combinations(path, own, firsts)]

    values: dict[str, Array] = {}
    while True:
        try:
            return [translate(model, dims, shapes, values, inputs.keys()) for dims in combinations]
        except NeedsValuesError as error:
            if missing := [name for name in error.inputs if name not in inputs]:
                flags = " ".join(f"--input {name}=FILE" for name in missing)
                raise InputError(f"{error}\nGive the values with {flags}") from error
            values |= {name: inputs.pop(name) for name in error.inputs}


def _dims_of(
    function: Specialization, declared: Mapping[str, Sequence[int | str]]
) -> dict[str, int | Dim]:
    """The size or the range that a compiled function has for each symbolic dimension."""
    return {
        name: length
        for tensor in function.inputs
        for name, length in zip(declared.get(tensor.name, ()), tensor.shape.lens, strict=False)
        if isinstance(name, str) and (isinstance(length, Dim) or not is_open(length))
    }

"""What a `.vmfb` says of itself: its functions' inputs and outputs, and the device it needs.

It is stored as JSON, in the reflection attribute `dotfuse` of the function `main`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from iree.runtime.version import VERSION

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import Dim, minimum
from dotfuse.dialects.dims.binding import Binder
from dotfuse.dialects.dims.requirements import Requirement
from dotfuse.dialects.domains import positive_parameters, safe_index_limits
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.indices import IndexRanges, index_ranges, open_index_limits
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.ties import Carried
from dotfuse.runtime.records import from_json, to_json

FORMAT_VERSION = 2
"""Version 1 is the same with no open dimension."""
REFLECTION_KEY = "dotfuse"
IREE_RELEASE = ".".join(VERSION.split(".")[:2])


@dataclass(frozen=True)
class Input:
    name: str
    shape: Shape
    index_limit: int | None = None
    """It feeds an index, and a value outside [-limit, limit) is an error. It may be open."""
    safe_limit: int | None = None
    """Every value in [0, limit) is valid. Like `positive`, this is for generating inputs."""
    positive: bool = False
    index_ranges: IndexRanges | None = None
    """The valid values of an index that one `index_limit` cannot describe."""


@dataclass(frozen=True)
class Output:
    name: str
    shape: Shape


@dataclass(frozen=True)
class MlirOpRecord:
    """Which nodes of the model an `mlir_op` computes, and which dispatches it became."""

    name: str
    root: str
    origin: tuple[str, ...]
    dispatches: tuple[str, ...]
    operations: int = 0
    bytes: int = 0
    fallback: str = ""
    """Why it takes a slower route than the one that was asked for, if it does."""
    multiplies: DType | None = None
    """The type of the first operand, if its root sums products."""


@dataclass(frozen=True)
class Specialization:
    """One exported function: the model at one set of input shapes, which may be open."""

    function: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    mlir_ops: tuple[MlirOpRecord, ...] = ()
    dims: tuple[Dim, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    """What the sizes of those dimensions must meet, besides their ranges."""
    state: tuple[Carried, ...] = ()
    """The function takes these after its inputs, and gives them after its outputs."""
    inner_dims: tuple[Dim, ...] = ()
    """The dimensions whose sizes depend on the data, so that the plan sets them."""

    def __post_init__(self) -> None:
        if len(self.input_shapes) != len(self.inputs):
            raise InputError(f"two inputs of {self.function} have one name")

    @staticmethod
    def of(main: Module, function: str = "main", state: Sequence[Carried] = ()) -> Specialization:
        """Describes a module. Do so before fusion, which hides the inputs that feed an index."""
        ranges, safe = index_ranges(main), safe_index_limits(main)
        positive, lengths = positive_parameters(main), open_index_limits(main)

        def described(name: str, shape: Shape) -> Input:
            valid = ranges.get(name)
            limit = valid.limit if valid and shape.dtype.is_integer else None
            rest = None if limit else valid
            if name in lengths:
                limit = lengths[name] if limit is None else minimum(limit, lengths[name])
            return Input(name, shape.standard(), limit, safe.get(name), name in positive, rest)

        inputs = tuple(described(*item) for item in main.get_parameter_shapes().items())
        named = zip(main.result_names, main.get_output_shapes(), strict=True)
        outputs = tuple(Output(name, shape.standard()) for name, shape in named)
        inputs, outputs = inputs[: len(inputs) - len(state)], outputs[: len(outputs) - len(state)]
        return Specialization(
            function,
            inputs,
            outputs,
            dims=main.dims,
            state=tuple(state),
            inner_dims=main.measured_dims,
        )

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return {tensor.name: tensor.shape for tensor in self.inputs}

    @property
    def arguments(self) -> dict[str, Shape]:
        """All that the function takes: the inputs, and then the state as it is stored."""
        return self.input_shapes | {x.name: x.stored(x.before) for x in self.state}

    @property
    def results(self) -> list[Output]:
        return [*self.outputs, *(Output(x.output, x.stored(x.after)) for x in self.state)]

    @property
    def is_for_empty_state(self) -> bool:
        return any(tensor.before.elements == 0 for tensor in self.state)

    @property
    def all_dims(self) -> tuple[Dim, ...]:
        return *self.dims, *self.inner_dims

    def binder(self) -> Binder:
        lens = {name: shape.lens for name, shape in self.arguments.items()}
        return Binder(lens, self.dims, self.requirements)


@dataclass(frozen=True)
class Signature:
    specializations: tuple[Specialization, ...]
    devices: tuple[Device, ...]
    """What the code assumes, once for each architecture in the file. One of them must be met."""
    external_weights: bool = False
    """Whether weights are in an `.irpa` beside the file, in the scope `weights`."""
    iree_release: str = field(default_factory=lambda: IREE_RELEASE)

    def __post_init__(self) -> None:
        if not self.specializations or len({device.api for device in self.devices}) != 1:
            raise InputError("a signature needs a function, and devices of one target")

    @property
    def target(self) -> str:
        return self.devices[0].api

    def specialization(self, function: str) -> Specialization:
        return next(entry for entry in self.specializations if entry.function == function)

    @property
    def fallbacks(self) -> list[MlirOpRecord]:
        """The `mlir_op`s that take a slower route than was asked for, each name once."""
        ops = (op for entry in self.specializations for op in entry.mlir_ops if op.fallback)
        return list({op.name: op for op in ops}.values())

    def reflection(self) -> dict[str, str]:
        """The entries of `iree.reflection` on `main`. The text is ASCII."""
        record = {"version": FORMAT_VERSION, **to_json(self)}
        return {REFLECTION_KEY: json.dumps(record, separators=(",", ":"))}

    @staticmethod
    def from_reflection(reflection: Mapping[str, str]) -> Signature:
        if REFLECTION_KEY not in reflection:
            raise InputError("it was not compiled by dotfuse; run it with iree-run-module")
        try:
            record: Any = json.loads(reflection[REFLECTION_KEY])
            version = record["version"]
            if version in (1, FORMAT_VERSION):
                return from_json(Signature, record)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError(f"its metadata is damaged ({error}); compile it again") from error
        raise InputError(
            f"it has format version {version!r}, and this dotfuse reads up to {FORMAT_VERSION}; "
            "upgrade dotfuse or compile it again"
        )


def describe_fallbacks(ops: Sequence[MlirOpRecord]) -> str:
    """A line for each reason, which names the first `mlir_op` that it applies to."""
    lines = []
    for reason in dict.fromkeys(op.fallback for op in ops):
        first, *others = (op for op in ops if op.fallback == reason)
        source = f" from {first.origin[0]}" if first.origin else ""
        more = f", like {len(others)} more," if others else ""
        lines.append(f"the {first.root}{source} ({first.name}){more} may be slow: {reason}")
    return "\n".join(lines)


def describe_copied(state: Sequence[Carried]) -> str:
    """Empty unless some tensor that grows is written whole by each call."""
    names = list(dict.fromkeys(x.name for x in state if x.is_copied))
    others = f", like {len(names) - 1} more," if names[1:] else ""
    return "".join(
        f"the state {name}{others} is written whole by each call, which gets slower as it grows. "
        "Only a Concat of it and its new rows is done in place, and not by the portable route"
        for name in names[:1]
    )


def needs_of(device: Device, types: set[DType]) -> Device:
    """The part of a device that a program of these element types can depend on."""
    if any(dtype.is_fp8 for dtype in types):
        types = types | {DType.F16}  # fp8 is multiplied as f16.
    optional = {DType.F64, DType.F16, DType.BF16} - types
    shapes = tuple(shape for shape in device.matrix_shapes if shape.operand in types)
    return replace(
        device, types=device.types - optional, matrix_shapes=shapes, abilities=frozenset()
    )

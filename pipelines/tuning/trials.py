"""One trial: several tilings of an `mlir_op`, compiled into one file, checked and timed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.builtins import Literal
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator, make_op
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.nested import MlirOp
from dotfuse.dialects.program import Program
from dotfuse.dialects.seeded import generate_argument
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.pipelines.iree.executables import build_executable
from dotfuse.pipelines.lowered import Lowered
from dotfuse.pipelines.settings import Settings
from dotfuse.pipelines.tuning.problems import at_typical_sizes
from dotfuse.runtime.signature import Specialization
from dotfuse.runtime.timing import kernel_times

_SECONDS_PER_TILING = 0.015
_PERIOD = 65521


@dataclass(frozen=True)
class Subject:
    """An `mlir_op` without its program or its weights, small enough to send to a worker."""

    op: Operator
    module: Module
    constant: tuple[bool, ...]

    @staticmethod
    def of(mlir_op: Instruction) -> Subject:
        constant = tuple(value.literal is not None for value in mlir_op.inputs)
        return Subject(mlir_op.op, at_typical_sizes(mlir_op.modules[0]), constant)


def run_trial(
    subject: Subject,
    device: Device,
    tilings: Sequence[Tiling],
    turn: AbstractContextManager[object],
) -> list[float | None]:
    """Each tiling's time in seconds, or None if its result differs from the first one's.

    The device is used only while `turn` is held.
    """
    main = Module("main")
    build, inputs = Builder(main), {}
    operands: list[Instruction] = []
    for parameter, constant in zip(subject.module.bound_parameters, subject.constant, strict=True):
        name, data = f"x{len(operands)}", _exact_data(parameter.shape, seed=len(operands))
        operands.append(
            build(Literal(data)) if constant else main.add_parameter(name, parameter.shape)
        )
        if not constant:
            inputs[name] = data
    tuning = {f"trial{number}": asdict(tiling) for number, tiling in enumerate(tilings)}
    copies = [build(subject.op, *operands, modules=[subject.module.copy(name)]) for name in tuning]
    results = [build.unpack(copy) or [copy] for copy in copies]
    main.add_return(
        [_differs(build, *pair) for x in results for pair in zip(x, results[0], strict=True)]
    )

    lowered = Lowered(
        [Program(main)], [Specialization.of(main)], Settings((device,), tuning=tuning)
    )
    executable = build_executable(lowered)
    executable.wait()  # Loads the kernels, which takes the driver long and the device no time.
    on_device = {name: executable.to_device(data) for name, data in inputs.items()}
    names = {op.name: op.dispatches for op in executable.signature.specializations[0].mlir_ops}
    kernels = [names[name][-1] for name in tuning]
    with turn:
        wrong = np.reshape([flags.any() for flags in executable.run(on_device)], (len(tilings), -1))
        timed = kernel_times(
            executable, on_device, _SECONDS_PER_TILING * len(tilings), kernels.__contains__
        )
    seconds = {found.name: found.seconds for found in timed}
    return [
        None if flags.any() else seconds[name] for name, flags in zip(kernels, wrong, strict=True)
    ]


def _exact_data(shape: Shape, seed: int) -> Array:
    """Floats are eighths, so that sums are exact in any order and tilings agree to the bit."""
    values = generate_argument(Shape(shape.dtype, [_PERIOD]), seed)
    if shape.dtype.is_float:
        values = (np.rint(values.astype(np.float32) * 8) / 8).astype(values.dtype)
    return np.resize(values, shape.lens)


def _differs(build: Builder, got: Instruction, want: Instruction) -> Instruction:
    """For each row, whether two values differ in it. Comparing there saves copying them back."""
    module = Module("differs", bypass=True)
    inner = Builder(module)
    a, b = (module.add_parameter(name, got.shape) for name in ("x0", "x1"))
    numbers = inner("logical_or", inner("equal", a, a), inner("equal", b, b))
    unequal = inner("logical_and", numbers, inner("not", inner("equal", a, b)))
    rows = inner.reshape(unequal, [np.gcd(got.shape.elements, 256), -1])
    any_in_row = make_op("reduce_any", axes=[1])
    module.add_return([inner(any_in_row, rows)])
    return build(MlirOp(any_in_row), got, want, modules=[module])

"""`dotfuse run`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.ties import carried_by
from dotfuse.dialects.ops.numerics import for_arithmetic
from dotfuse.dialects.program import Program
from dotfuse.tools.arrays import check_output_path, write_arrays
from dotfuse.tools.cli.console import Console
from dotfuse.tools.cli.request import Request

if TYPE_CHECKING:
    from dotfuse.runtime.executable import Executable
    from dotfuse.runtime.signature import Specialization


def run(options: Namespace, console: Console) -> None:
    request = Request(options, console)
    model = request.load() if request.is_compiled else request.program
    carried = (
        carried_by(model.get_main_module())
        if isinstance(model, Program)
        else model.signature.specializations[0].state
    )
    names = [x for x in model.get_output_names() if x not in {tensor.output for tensor in carried}]
    if options.output:
        request.check_output(options.output)
        check_output_path(options.output, len(names))
    call: Callable[[Mapping[str, Any]], list[Array]]
    if carried:
        inputs, call = _first_call(request, model)
    elif isinstance(model, Program):
        inputs = generate_inputs(model, request.given_for(model), options.seed)
        inputs = bind_arguments(model.get_parameter_shapes(), inputs)
        if request.target.name == "ref" and not request.threads:
            call = request.quantized(model).eval
        else:
            call = request.compile_to_run([model]).run
    else:
        entry = request.entry_of(model)
        inputs, call = request.inputs_for(entry, _setting(request, entry)), model.run
    if generated := request.not_given(inputs):
        console.warn(f"no --input for {', '.join(generated)}, so generated values were used")
    outputs = dict(zip(names, call(inputs), strict=True))
    if options.output:
        write_arrays(options.output, outputs)
    lines = [f"{name} {Shape.of(array)} = {_glimpse(array)}" for name, array in outputs.items()]
    records = {
        name: {"type": str(DType.of(array.dtype)), "shape": array.shape}
        | ({"values": _values(array)} if options.json and not options.output else {})
        for name, array in outputs.items()
    }
    console.result("\n".join(lines), {"outputs": records})


def _first_call(
    request: Request, model: Program | Executable
) -> tuple[dict[str, Array], Callable[[Mapping[str, Any]], list[Array]]]:
    """The inputs of a stateful model's first call, and a function that makes it on a new state."""
    if isinstance(model, Program):
        steps, model = request.steps_for(model), request.compile_to_run([model])
    else:
        steps = request.steps_for(model, _setting(request, model.signature.specializations[0]))
    return steps.first().inputs, partial(model.run, state=model.new_state(steps.capacity))


def _setting(request: Request, entry: Specialization) -> dict[str, int]:
    setting, *others = request.settings_of(entry)
    if others:
        raise InputError("run takes one size for each --dim")
    return setting


def _glimpse(array: Array) -> str:
    flat = for_arithmetic(array).ravel()
    return np.array2string(flat, 1000, 6, separator=", ", threshold=16, edgeitems=4)


def _values(array: Array) -> Any:
    """JSON has no number for NaN or infinity, so those are strings."""
    plain = for_arithmetic(array)
    values, special = plain.astype(object), ~np.isfinite(plain)
    values[special] = [str(number) for number in plain[special]]
    return values.tolist()

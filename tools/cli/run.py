"""`dotfuse run`."""

from argparse import Namespace
from typing import Any

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.numerics import for_arithmetic
from dotfuse.dialects.program import Program
from dotfuse.tools.arrays import check_output_path, write_arrays
from dotfuse.tools.cli.console import Console
from dotfuse.tools.cli.request import Request


def run(options: Namespace, console: Console) -> None:
    request = Request(options, console)
    model = request.load() if request.is_compiled else request.program
    names = model.get_output_names()
    if options.output:
        request.check_output(options.output)
        check_output_path(options.output, len(names))
    if isinstance(model, Program):
        inputs = generate_inputs(model, request.given_for(model), options.seed)
        inputs = bind_arguments(model.get_parameter_shapes(), inputs)
        program = request.quantized(model)
        call = program.eval if request.target.name == "ref" else request.compile([program]).run
    else:
        entry = request.entry_of(model)
        setting, *others = request.settings_of(entry)
        if others:
            raise InputError("run takes one size for each --dim")
        inputs, call = request.inputs_for(entry, setting), model.run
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


def _glimpse(array: Array) -> str:
    flat = for_arithmetic(array).ravel()
    return np.array2string(flat, 1000, 6, separator=", ", threshold=16, edgeitems=4)


def _values(array: Array) -> Any:
    """JSON has no number for NaN or infinity, so those are strings."""
    plain = for_arithmetic(array)
    values, special = plain.astype(object), ~np.isfinite(plain)
    values[special] = [str(number) for number in plain[special]]
    return values.tolist()

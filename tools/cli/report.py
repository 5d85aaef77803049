"""`dotfuse report`."""

from argparse import Namespace

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import write_atomically
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.ties import carried_by
from dotfuse.tools.cli.console import Console
from dotfuse.tools.cli.request import Request
from dotfuse.tools.report.measure import measure


def run(options: Namespace, console: Console) -> None:
    request = Request(options, console)
    request.check_output(options.output)
    program = request.program
    if carried_by(program.get_main_module()):
        raise InputError("a report is of one call with no state; leave out --state, or use perf")
    shapes = program.get_parameter_shapes()
    inputs = generate_inputs(program, request.given_for(program), options.seed)
    report = measure(
        options.model.name,
        program,
        request.quantized(program),
        request.target,
        bind_arguments(shapes, inputs),
        build=lambda chosen: request.compile([chosen]),
        precision=request.precision(program),
        seconds=options.seconds,
        progress=console.phase,
    )
    write_atomically(options.output, report.html())
    console.result(f"wrote {options.output}", {"file": str(options.output), **report.summary})

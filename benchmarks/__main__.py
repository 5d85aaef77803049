import signal

import typer

from benchmarks.amd import amd
from benchmarks.calls import calls
from benchmarks.cpu import cpu
from benchmarks.decode import decode
from benchmarks.dots import dots
from benchmarks.measured import measured
from benchmarks.models import models
from benchmarks.scale import scale
from benchmarks.shapes import shapes
from benchmarks.sorts import sorts
from benchmarks.tokens import tokens

app = typer.Typer(
    help="dotfuse beside its peers, in one run, with every output checked.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (models, decode, dots, sorts, calls, cpu, tokens, shapes, measured, scale, amd):
    app.command()(command)

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended.
    app(prog_name="python -m benchmarks")

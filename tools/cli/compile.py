"""`dotfuse compile`."""

from argparse import Namespace
from pathlib import Path

from dotfuse.runtime.archive import WEIGHTS_SUFFIX
from dotfuse.tools.cli.console import Console
from dotfuse.tools.cli.request import Request


def run(options: Namespace, console: Console) -> None:
    request = Request(options, console)
    output = options.output or Path(f"{options.model.stem}.vmfb")
    programs = request.programs
    request.check_output(output)
    request.keep_inputs([output.with_suffix(WEIGHTS_SUFFIX)])
    if options.dump:
        from dotfuse.pipelines.iree.dumps import earlier_dump  # It loads MLIR.

        request.keep_inputs(earlier_dump(options.dump))
    target = request.target
    executable = request.compile([request.quantized(p) for p in programs], options.dump)
    executable.save(output)
    signature = executable.signature
    files = [output, *([output.with_suffix(WEIGHTS_SUFFIX)] if signature.external_weights else [])]
    sizes = {str(file): file.stat().st_size for file in files}
    written = " and ".join(f"{name} ({size / 1e6:.3g} MB)" for name, size in sizes.items())
    shapes = [
        {
            "inputs": {x.name: str(x.shape) for x in entry.inputs},
            "outputs": {x.name: str(x.shape) for x in entry.outputs},
        }
        for entry in signature.specializations
    ]
    record = {
        "files": sizes,
        "target": signature.target,
        "specializations": shapes,
        "fallbacks": {op.name: op.fallback for op in signature.fallbacks},
    }
    console.result(f"wrote {written} for {target}", record)

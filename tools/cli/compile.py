"""`dotfuse compile`."""

from argparse import Namespace
from pathlib import Path

from dotfuse.runtime.archive import WEIGHTS_SUFFIX
from dotfuse.runtime.signature import Specialization
from dotfuse.tools.cli.console import Console
from dotfuse.tools.cli.describing import conditions_of, record_of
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
    record = {
        "files": sizes,
        "target": signature.target,
        "specializations": list(map(record_of, signature.specializations)),
        "fallbacks": {op.name: op.fallback for op in signature.fallbacks},
    }
    first = signature.specializations[0]
    shown = [first] if first.state else signature.specializations
    lines = [line for entry in shown if entry.dims for line in _open(entry)]
    if first.state:
        names = f"{first.state[0].name} and {len(first.state) - 1} more"
        lines.append(f"it keeps a state: {names if first.state[1:] else first.state[0].name}")
    console.result("\n".join([f"wrote {written} for {target}", *lines]), record)


def _open(entry: Specialization) -> list[str]:
    inputs = ", ".join(f"{x.name} {x.shape}" for x in entry.inputs)
    return [f"it takes {inputs}", *conditions_of(entry)]

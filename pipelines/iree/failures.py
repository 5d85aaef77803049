"""Turning a failure of IREE into the user's node, and a folder that reproduces it."""

from __future__ import annotations

import tempfile
from pathlib import Path

from dotfuse.dialects.dims import NeedsNumberError
from dotfuse.dialects.errors import CompilerError
from dotfuse.dialects.files import scratch_folder, write_atomically
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.structure import structure_key
from dotfuse.dialects.program import format_program
from dotfuse.lowering.assembly import Portable, Scheduled, symbol_for
from dotfuse.pipelines.iree.build import Build, flags_for
from dotfuse.pipelines.iree.process import IreeError, command_line
from dotfuse.pipelines.lowered import Lowered, mlir_ops


def explain(lowered: Lowered, error: IreeError) -> CompilerError | NeedsNumberError:
    """Finds an `mlir_op` that fails alone. After a time-out that would take too long.

    IREE compiles more with fixed lengths than without, so an open portable one is to be pinned.
    """
    code = lowered.assembly.code
    ops = [op for program in lowered.programs for op in mlir_ops(program)]
    suspects = list({structure_key(op.modules[0]): op for op in reversed(ops)}.values())
    suspects.sort(key=lambda op: not _is_mentioned(lowered, op, error.log))
    culprit = suspects[0] if len(suspects) == 1 else None
    for op in suspects if len(suspects) > 1 and not error.timed_out else ():
        alone = lowered.alone(op)
        try:
            with scratch_folder() as folder:
                Build(alone, folder).generate_code()
        except IreeError as own:
            culprit, lowered, error = op, alone, own
            break
    found = None if culprit is None or error.timed_out else code.get(culprit)
    if culprit is not None and isinstance(found, Portable) and found.function.dims:
        names = (dim.name for dim in found.function.dims)
        return NeedsNumberError(names, f"{error}. For {culprit.describe()}, it")
    where = ""
    if culprit is not None:
        source = f", from {', '.join(culprit.origin)}" if culprit.origin else ""
        where = f" In {culprit.modules[0].name}{source}."
    other_route = "another target" if lowered.settings.portable else "--portable or another target"
    advice = "a higher --time-limit" if error.timed_out else other_route
    return CompilerError(
        f"{error}.{where} Try {advice}; {_write_reproducer(lowered, error)} holds a reproducer"
    )


def _is_mentioned(lowered: Lowered, op: Instruction, log: str) -> bool:
    code = lowered.assembly.code.get(op)
    names = [
        *op.origin,
        f"{symbol_for(op.modules[0].name)}_",
        *(code.kernels if isinstance(code, Scheduled) else ()),
    ]
    return any(name in log for name in names)


def _write_reproducer(lowered: Lowered, error: IreeError) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="dotfuse-failure-"))
    command = command_line("module.mlir", flags_for(lowered.settings), "module.vmfb")
    files = {
        "program.dfir": format_program(lowered.program, origins=True),
        "module.mlir": lowered.mlir,
        "reproduce.sh": f'cd "$(dirname "$0")"\n{command}\n',
        "iree.log": error.log,
    }
    for name, text in files.items():
        write_atomically(folder / name, text)
    return folder

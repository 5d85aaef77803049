"""The compiler's public calls: `compile`, `lower` and `read_stage`.

What needs MLIR is imported where it is used: loading that takes longer than a hit in the cache.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.printer import format_module
from dotfuse.dialects.ir.protocols import Target
from dotfuse.dialects.ir.ties import carried_by
from dotfuse.dialects.program import Program, format_program
from dotfuse.pipelines.cache import Cache
from dotfuse.pipelines.evaluated import NO_FILE, Evaluated
from dotfuse.pipelines.settings import Progress, silently
from dotfuse.pipelines.state import functions_of
from dotfuse.pipelines.targets import DeviceTarget, ReferenceTarget, get_target
from dotfuse.runtime.executable import Executable

if TYPE_CHECKING:
    from dotfuse.pipelines.lowered import Lowered


@overload
def compile(
    program: Program, target: Literal["ref"] | ReferenceTarget, **options: Any
) -> Evaluated: ...
@overload
def compile(
    program: Program | Sequence[Program], target: str | Target | None = None, **options: Any
) -> Executable: ...
def compile(
    program: Program | Sequence[Program],
    target: str | Target | None = None,
    *,
    dump: PathLike | None = None,
    cache: bool | Cache = True,
    progress: Progress = silently,
    **options: Any,
) -> Executable | Evaluated:
    """Compiles a program, and returns an `Executable`. The program itself is not changed.

    - `program` may also be a list of programs that differ only in their shapes. They share one
      file, and each call takes the one that fits its inputs.
    - `target` is the name of a target, or a result of `get_target`. By default it is the best
      device in this machine. For `ref`, the result has `run` and `new_state`, but cannot be saved.
    - `dump` is a folder in which to keep every stage of the compile.
    - `cache` may be False, so that the cache of compiled files is neither read nor written.
    - `progress` is a function that is called with a line of text as each phase begins.
    - `options` are passed to `get_target`, as in `compile(program, arch="sm_90")`.
    """
    programs, chosen = _programs(program), _target(target, options)
    if not isinstance(chosen, DeviceTarget) and len(programs) == 1 and dump is None:
        (copied := programs[0].copy()).compile(chosen)
        return Evaluated(copied)
    return _device_target(chosen, {}).compile(programs, dump=dump, cache=cache, progress=progress)


def lower(
    program: Program | Sequence[Program], target: str | Target | None = None, **options: Any
) -> Lowered:
    """Optimizes and fuses a copy of a program and builds its MLIR, but generates no code.

    In the result, `program` is the fused program and `mlir` is the text of its MLIR. `modules` maps
    the name of each `mlir_op` to the MLIR of that one alone. `target` and `options` are as for
    `compile`.
    """
    return _device_target(target, options).lower(_programs(program))


def read_stage(
    program: Program,
    stage: str,
    target: str | Target | None = None,
    *,
    op: str | None = None,
    **options: Any,
) -> str:
    """Returns a program as text at one stage of compiling, as `dotfuse read` prints it.

    `stage` is `imported`, `optimized`, `fused`, `mlir`, `flow`, `stream`, `plan`, `hal` or `asm`.
    From `fused` on, `op` narrows the text to the `mlir_op` that has this name, or that holds the
    ONNX node with this name. `target` and `options` are as for `compile`.
    """
    from dotfuse.pipelines.iree.dumps import IREE_STAGES, iree_stage
    from dotfuse.pipelines.iree.failures import explain
    from dotfuse.pipelines.iree.process import IreeError

    stages = ("imported", "optimized", "fused", "mlir", *IREE_STAGES)
    if stage not in stages:
        raise InputError(f"unknown stage {stage!r}; use one of {', '.join(stages)}")
    if stage in ("imported", "optimized"):
        if op is not None:
            raise InputError(f"the stage {stage!r} has no mlir_op yet; read 'fused' or a later one")
        if stage == "imported":
            return format_program(program)
        return format_program(graph_for(program, _device_target(target, options), fused=False))
    lowered = lower(program, target, **options)
    found = None if op is None else lowered.find(op)
    if stage == "fused":
        return format_module(found.modules[0]) if found else format_program(lowered.program)
    if stage == "mlir":
        return lowered.standalone(found) if found else lowered.mlir
    lowered = lowered.alone(found) if found else lowered
    try:
        return iree_stage(lowered, stage)
    except IreeError as error:
        raise explain(lowered, error) from error


def graph_for(program: Program, target: DeviceTarget, *, fused: bool) -> Program:
    """The first function of the file that a compile would write, after the passes."""
    first, *_ = functions_of(program.get_main_module(), appends=not target.settings.portable)
    graph = Program(first.main)
    graph.apply(target.graph_passes if fused else target.optimizations)
    return graph


def _programs(given: Program | Sequence[Program]) -> list[Program]:
    programs = list(given) if isinstance(given, Sequence) else [given]
    if not programs or not all(isinstance(program, Program) for program in programs):
        raise InputError("give a Program, or a list of them; parse_onnx reads one from a file")
    for program in programs:
        if program.is_compiled():
            raise InputError("the program is already compiled; compile a copy made before that")
        program.check_valid()
    if programs[1:] and any(carried_by(program.get_main_module()) for program in programs):
        raise InputError("a program that keeps a state cannot share a file; give one size or range")
    names = {(*p.get_parameter_shapes(), None, *p.get_output_names()) for p in programs}
    if len(names) > 1:
        raise InputError("programs that share a file must name their inputs and outputs alike")
    lens = {tuple(shape.lens for shape in p.get_parameter_shapes().values()) for p in programs}
    if len(lens) < len(programs):
        raise InputError(
            "two of the programs take inputs of the same lengths; give each shape once"
        )
    return programs


def _target(target: str | Target | None, options: Mapping[str, Any]) -> Target:
    if target is None or isinstance(target, str):
        return get_target(target, **options)
    if options:
        raise InputError(f"give {', '.join(options)} to get_target when you make the target")
    return target


def _device_target(target: str | Target | None, options: Mapping[str, Any]) -> DeviceTarget:
    chosen = _target(target, options)
    if not isinstance(chosen, DeviceTarget):
        raise InputError(f"the target {chosen.name!r} {NO_FILE}")
    return chosen

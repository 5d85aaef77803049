"""`dotfuse read`."""

from argparse import Namespace
from dataclasses import asdict
from typing import Any

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import write_atomically
from dotfuse.dialects.program import Program, format_program
from dotfuse.pipelines.compiler import graph_for, lower, read_stage
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from dotfuse.pipelines.targets import DeviceTarget
from dotfuse.tools.cli.console import Console, highlighted
from dotfuse.tools.cli.request import Request
from dotfuse.tools.cuts import Cut
from dotfuse.tools.graph import to_dot
from dotfuse.tools.sizes import narrowed

_GRAPH_STAGES = ("imported", "optimized", "fused")


def run(options: Namespace, console: Console) -> None:
    request = Request(options, console)
    stage = options.stage or ("fused" if options.explain or options.op else "imported")
    suffix = options.output.suffix.lower() if options.output else ""
    if options.output:
        request.check_output(options.output)
    program = request.quantized(request.program)
    record: dict[str, Any] = {"stage": stage}
    if stage in _GRAPH_STAGES:
        program = _graph(request, program, stage)
        if suffix == ".dfp":
            program.save(options.output)
            return
        if options.explain:
            text, record["remarks"] = _explain(program)
        elif options.graphviz:
            text = to_dot(program.get_main_module())
        else:
            text = format_program(program, full=options.full or suffix == ".dfir", origins=True)
    else:
        if options.explain or options.graphviz or options.full or suffix in (".dfp", ".dfir"):
            raise InputError(f"that form is for a graph: --stage {', '.join(_GRAPH_STAGES)}")
        target = request.target
        console.phase(f"compiling up to {stage}")
        text = read_stage(program, stage, target, op=options.op)
    if options.output:
        write_atomically(options.output, text + "\n")
    else:
        console.result(text if options.explain else highlighted(text), record | {"text": text})


def _graph(request: Request, program: Program, stage: str) -> Program:
    name = request.options.op
    if name is not None and stage != "fused":
        raise InputError(f"the stage {stage!r} has no mlir_op yet; read 'fused' or a later one")
    if stage == "imported":
        return program
    if name is not None:
        op = lower(program, request.target).find(name)
        return Cut([op], [op]).program
    if isinstance(request.target, DeviceTarget):
        return graph_for(program, request.target, fused=stage == "fused")
    program = narrowed(program)
    program.apply(optimization_passes() + (fusion_passes() if stage == "fused" else []))
    return program


def _explain(program: Program) -> tuple[str, list[dict[str, Any]]]:
    remarks = [remark for module in program.modules for remark in module.remarks]
    lines = []
    for remark in remarks:
        lines.append(
            f"{'made   ' if remark.applied else 'refused'} {remark.pass_name}: {remark.message}"
        )
        lines += [f"        from {', '.join(remark.origin)}"] if remark.origin else []
    made = sum(remark.applied for remark in remarks)
    lines.append(f"{made} made, {len(remarks) - made} refused")
    return "\n".join(lines), [asdict(remark) for remark in remarks]

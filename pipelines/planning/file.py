"""All that a file says of itself: its signature, and the plans of its functions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from dotfuse.dialects.costs import byte_count, multiplied_type, operation_count
from dotfuse.dialects.device import Device
from dotfuse.dialects.dims.requirements import strongest
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.interface import checks_of
from dotfuse.dialects.program import Program
from dotfuse.lowering.assembly import Assembly, Portable, Scheduled, index_limits
from dotfuse.pipelines.lowered import Lowered, mlir_ops
from dotfuse.pipelines.planning.blocks import assign_blocks, most_live
from dotfuse.pipelines.planning.draft import Draft
from dotfuse.pipelines.planning.graph import Translation, draft_of
from dotfuse.pipelines.planning.placing import WeightLayout, placed
from dotfuse.pipelines.planning.sharing import share_buffers
from dotfuse.pipelines.planning.stages import in_stages, one_at_a_time
from dotfuse.runtime.plan import Launch, Plan, function_on
from dotfuse.runtime.signature import MlirOpRecord, Signature, Specialization

EMBEDDED_WEIGHTS_LIMIT = 400 * 2**20
"""More bytes of weights go beside the file. `embedding.py` needs this to be under 2 GiB."""
_GROWTH, _SLACK = 1.2, 1 << 20
"""Running tasks together may take that much more memory: a factor, and then bytes."""
_IRREGULAR = (
    "its lowering is no fixed list of dispatches, so IREE's runtime calls it, and on a GPU its "
    "data crosses the host"
)


@dataclass(frozen=True)
class FilePlan:
    signature: Signature
    plans: dict[str, list[Plan]]
    """By the function's name, its plan for each architecture."""
    weights: WeightLayout
    drafts: dict[str, list[Draft]]
    """What each of the plans was written from, with its buffers shared."""


def plan_file(
    lowered: Lowered, translations: Sequence[Translation], needs: Sequence[Device]
) -> FilePlan:
    """`translations` and `needs` have one for each architecture."""
    assembly, largest = lowered.assembly, lowered.settings.backend.largest_block
    drafts = {
        name: [
            draft_of(function_on(name, position) if translations[1:] else name, main, *code)
            for position, code in enumerate(zip(lowered.assemblies, translations, strict=True))
        ]
        for name, main in lowered.mains.items()
    }
    # Drafting has read the literals that no kernel repacks, and added them to the weights.
    for program in lowered.programs:
        program.check_valid()  # Their file may have been written over meanwhile.
    is_external = assembly.weights.size > EMBEDDED_WEIGHTS_LIMIT
    weights = (WeightLayout.external if is_external else WeightLayout.embedded)(
        assembly.weights.sizes
    )
    plans = {name: [make_plan(x, weights, largest) for x in own] for name, own in drafts.items()}
    for own in plans.values():
        for plan, device in zip(own, lowered.settings.devices, strict=True):
            lowered.settings.backend.check(plan, device)
    signature = Signature(_specializations(lowered, translations), tuple(needs), is_external)
    return FilePlan(signature, plans, weights, drafts)


def make_plan(draft: Draft, weights: WeightLayout, largest_block: int) -> Plan:
    """Completes a draft, which it changes."""
    share_buffers(draft)
    apart, together = one_at_a_time(draft.steps), in_stages(draft.steps)
    is_modest = most_live(together) <= most_live(apart) * _GROWTH + _SLACK
    steps = together if is_modest else apart
    return placed(draft, steps, assign_blocks(steps, draft.results, largest_block), weights)


def _specializations(
    lowered: Lowered, translations: Sequence[Translation]
) -> tuple[Specialization, ...]:
    def completed(entry: Specialization, program: Program) -> Specialization:
        main = program.get_main_module()
        code = list(zip(lowered.assemblies, translations, strict=True))
        ops = tuple(_merged([_record(op, *own) for own in code]) for op in mlir_ops(program))
        limits = reduce(operator.or_, (index_limits(main, own) for own in lowered.assemblies))
        required = checks_of(main, limits)[None]
        return replace(entry, mlir_ops=ops, requirements=strongest(required))

    return tuple(map(completed, lowered.entries, lowered.programs))


def _merged(records: Sequence[MlirOpRecord]) -> MlirOpRecord:
    """Joins an `mlir_op`'s records for each architecture into one that names all dispatches."""
    first, *others = records
    more = {name: None for x in others for name in x.dispatches if name not in first.dispatches}
    fallback = next((x.fallback for x in records if x.fallback), "")
    return replace(first, dispatches=(*first.dispatches, *more), fallback=fallback)


def _record(op: Instruction, assembly: Assembly, translation: Translation) -> MlirOpRecord:
    kernels, fallback = [], ""
    match assembly.code.get(op):
        case Scheduled() as code:
            kernels = code.kernels
        case Portable(function) as portable if routine := translation.routines.get(function.name):
            commands = (command for stage in routine.stages for command in stage)
            kernels = [command.kernel for command in commands if isinstance(command, Launch)]
            fallback = portable.fallback
        case Portable():
            fallback = _IRREGULAR
    root, costs = op.op.attributes()["op"].name, (operation_count(op), byte_count(op))
    name, dispatches = op.modules[0].name, tuple(kernels)
    return MlirOpRecord(name, root, op.origin, dispatches, *costs, fallback, multiplied_type(op))

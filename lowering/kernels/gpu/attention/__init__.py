"""Attention on a GPU: a workgroup walks some keys for a block of rows.

The softmax is online: each row keeps its running maximum and sum, and rescales what it has when
the maximum rises, so the scores never reach device memory.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean

from dotfuse.dialects.device import Ability
from dotfuse.dialects.dims import dims_in, highest, indicator, is_open, preferring, surely, typical
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.lowering.kernels.classes import by_alignment, emit_classes
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Unschedulable
from dotfuse.lowering.kernels.gpu.attention import few_rows
from dotfuse.lowering.kernels.gpu.attention.chains import Chain, WarpgroupChain
from dotfuse.lowering.kernels.gpu.attention.choices import cost, plans
from dotfuse.lowering.kernels.gpu.attention.costs import RATES
from dotfuse.lowering.kernels.gpu.attention.in_registers import InRegisters
from dotfuse.lowering.kernels.gpu.attention.in_teams import InTeams
from dotfuse.lowering.kernels.gpu.attention.in_warpgroups import InWarpgroups
from dotfuse.lowering.kernels.gpu.attention.plans import Plan
from dotfuse.lowering.kernels.gpu.attention.team_chains import TeamChain
from dotfuse.lowering.kernels.gpu.attention.thin import Thin, ThinAttention
from dotfuse.lowering.kernels.gpu.attention.through_memory import ThroughMemory
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.partials import Partials

_BATCH_FACTORS = 1, 4, 16


def schedule_attention(job: Job, root: Instruction) -> None:
    heads = Heads(root)
    if "subgroup_shuffle" not in job.device.features:
        raise Unschedulable("the device has no shuffles")
    if split := few_rows.split_for(job.device, heads):
        is_split = indicator(heads.rows <= split.most_rows) * indicator(heads.keys > split.above)
        partials = Partials(heads, split.count, split.most_rows)
        partials.schedule(job, is_split, lambda x: _emit(x, heads, split.plan, partials))
        if surely(is_split > 0):
            return
        job = replace(job, only_if=[*job.only_if, is_split < 1])
    if thin := few_rows.whole_for(job.device, heads):
        emit_classes(job, 0, thin, dict, lambda x, plan: _emit(x, heads, plan))
        return
    # A mask's rows are read in vectors of four where their length allows. With spans they are
    # seldom read, and in a decoder's steps the choice would change at every token.
    is_read = not heads.op.spans and (is_open(heads.queries) or heads.queries > 1)
    masked = [heads.keys] if root.inputs[3:] and is_read else []
    for part, twin in by_alignment(job, root, masked, unit=4):
        _schedule_classes(part, Heads(twin))


def _schedule_classes(job: Job, heads: Heads) -> None:
    """Adds size classes by the number of queries. Keys that vary apart from them count as many."""
    keys_follow = set(dims_in([heads.keys])) <= set(dims_in([heads.queries]))
    keys = heads.keys if keys_follow else highest(heads.keys)

    def fitting(size_of: Callable[[int], int]) -> list[Plan]:
        return list(plans(job.device, heads, size_of(heads.rows), size_of(keys)))

    if not (preferred := fitting(typical)):
        raise Unschedulable("the heads are too wide")
    batches = _batches(heads)

    def time(plan: Plan) -> float:
        times = []
        for batch in batches:
            with preferring(batch):
                times.append(cost(plan, job.device, heads, typical(heads.rows), typical(keys)))
        return geometric_mean(times)

    favourite = preferred[0]
    if favourite.unit in RATES:
        favourite = min(preferred, key=time)
    variants = [plan for plan in fitting(highest) if plan.is_like(favourite)]
    if keys_follow and job.device.can(Ability.SPIRV):
        variants += [replace(plan, is_short=True) for plan in variants]

    def costs() -> dict[Plan, float]:
        return {plan: time(plan) for plan in variants}

    emit_classes(job, heads.queries, favourite, costs, lambda x, plan: _emit(x, heads, plan))


def _batches(heads: Heads) -> list[dict[str, int]]:
    """Sizes of an open batch. Classes do not divide it, so each plan must suit all of these."""
    dims = set(dims_in([heads.batch])) - set(dims_in([heads.queries, heads.keys]))
    factors = _BATCH_FACTORS if dims else (1,)
    return [{x.name: min(max(typical(x), 1) * n, x.max) for x in dims} for n in factors]


def _emit(
    elements: Elements, heads: Heads, plan: Plan | Thin, partials: Partials | None = None
) -> None:
    if isinstance(plan, Thin):
        ThinAttention(elements, heads, plan, partials).emit()
    elif issubclass(plan.unit, TeamChain):
        InTeams(elements, heads, plan, partials).emit()
    elif plan.unit is WarpgroupChain:
        InWarpgroups(elements, heads, plan, partials).emit()
    elif plan.in_registers:
        InRegisters[Chain](elements, heads, plan, partials).emit()
    else:
        ThroughMemory(elements, heads, plan, partials).emit()

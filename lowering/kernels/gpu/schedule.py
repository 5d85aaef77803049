"""Choosing the kernels for a dot or a convolution on a GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import highest, is_open, possibly, typical
from dotfuse.lowering.kernels.classes import emit_classes
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.gpu import thin
from dotfuse.lowering.kernels.gpu.costs import Timing, best_plan, timing_of
from dotfuse.lowering.kernels.gpu.plans import Plan, Problem, candidate_plans, plan_with
from dotfuse.lowering.kernels.gpu.products import emit_product
from dotfuse.lowering.kernels.gpu.tiling import Tiling, Tuning
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.problem import Product

_MEASURED = 0.85
"""The time of a tuned tiling, over that of the cost model's choice."""


def schedule_product(job: Job, product: Product, tuning: Tuning) -> bool:
    """Adds a launch for each size class. It adds none, and says so, if no tiling suits."""
    device, rows = job.device, product.a.rows
    problem = Problem.of(product, job.constants)
    favourite: Tiling | thin.Thin
    if thin.is_thin(product):
        favourite = thin.Thin(max(typical(rows), 1))
    elif plan := choose_plan(problem, device, tuning, job.module.name):
        favourite = plan.tiling
    else:
        return False

    @cache
    def timings() -> list[Timing]:
        return list(map(timing_of, candidate_plans(problem.sized(product, highest), device)))

    def costs() -> Mapping[Tiling | thin.Thin, float]:
        if thin.is_thin(product):
            return {**thin.costs(max(typical(rows), 1))}
        sample = problem.sized(product, typical)
        times = {timing.tiling: timing.cycles(sample) for timing in timings()}
        if tuned := _tuned_plan(sample, device, tuning.get(sample.key)):
            times[tuned.tiling] = _MEASURED * min(times.values(), default=1)
        return {**times} or {favourite: 1}

    def emit(elements: Elements, variant: Tiling | thin.Thin) -> None:
        if isinstance(variant, thin.Thin):
            thin.emit_thin(elements, product, variant.rows)
        else:
            chosen = plan_with(problem.sized(product, typical), device, variant)
            assert chosen is not None
            emit_product(elements, product, chosen)

    may_be_thin = is_open(rows) and thin.suits(product) and possibly(rows <= thin.MAX_ROWS)
    work = math.prod(filter(is_open, product.lengths))
    emit_classes(job, rows if may_be_thin else work, favourite, costs, emit)
    return True


def choose_plan(problem: Problem, device: Device, tuning: Tuning, name: str) -> Plan | None:
    plan = _tuned_plan(problem, device, tuning.get(name) or tuning.get(problem.key))
    return plan or best_plan(problem, device)


def _tuned_plan(problem: Problem, device: Device, entry: Mapping[str, Any] | None) -> Plan | None:
    return plan_with(problem, device, Tiling(**entry)) if entry else None

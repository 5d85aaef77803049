"""Choosing the kernels for a dot or a convolution on a GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import divides, highest, is_open, typical
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.classes import PRICE, by_alignment, emit_classes
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.gpu import thin
from dotfuse.lowering.kernels.gpu.aligning import aligned, make_copies
from dotfuse.lowering.kernels.gpu.costs import candidates_for, default_tiling
from dotfuse.lowering.kernels.gpu.plans import plan_with
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.products import emit_product
from dotfuse.lowering.kernels.gpu.thin.plans import reductions_before
from dotfuse.lowering.kernels.gpu.tiling import Tiling, Tuning
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.limits import THIN_ROWS
from dotfuse.lowering.kernels.problem import Product, matrix_operand
from dotfuse.lowering.kernels.rows import schedule_rows
from dotfuse.lowering.kernels.stages import part_of
from dotfuse.lowering.kernels.views import Chain

_MEASURED = 0.85
"""The time of a tuned tiling, over that of the cost model's choice."""
_WORST = 1.6
"""A tiling is not considered at a sample where it takes this many times as long as the best."""


def schedule_product(job: Job, product: Product, tuning: Tuning) -> bool:
    """Adds a launch for each size class. If no tiling suits, it adds none and gives False."""
    a, b = product.a, product.b
    unit = max(WORD // a.dtype.size, 4)
    is_turned = (
        Chain.ending_at(a.value) and divides(unit, a.depth) and not a.is_copyable(along_depth=True)
    )
    contiguous = a.rows if is_turned else a.depth, b.rows
    parts = by_alignment(job, product.root, contiguous, unit)
    return all(_schedule_classes(part, Product.of(root), tuning) for part, root in parts)


def _schedule_classes(job: Job, product: Product, tuning: Tuning) -> bool:
    device, rows = job.device, product.a.rows
    may_be_thin = thin.may_be_thin(product, job.constants)
    prologue, tiled = _apart_from_norm(job, product)
    tiled, copies = aligned(tiled, job.constants, device)
    problem = Problem.of(tiled, job.constants)

    def is_thin() -> bool:
        return may_be_thin and typical(rows) <= THIN_ROWS

    favourite: Tiling | thin.Thin
    if is_thin():
        favourite = thin.Thin(max(typical(rows), 1))
    elif tiling := _best_tiling(problem, device, tuning, job.module.name):
        favourite = tiling
    else:
        return False

    def costs() -> Mapping[Tiling | thin.Thin, float]:
        if is_thin():
            return dict(thin.costs(max(typical(rows), 1)).items())
        sample = problem.sized(tiled, typical)
        times = candidates_for(problem.sized(tiled, highest), device).ranked(sample, _WORST)
        if tuned := _tuned(sample, device, tuning.get(sample.key)):
            times[tuned] = _MEASURED
        return dict(times.items()) if times else {favourite: 1}

    def emit(elements: Elements, variant: Tiling | thin.Thin) -> None:
        if isinstance(variant, thin.Thin):
            thin.emit_thin(elements, product, variant.rows)
        else:
            chosen = plan_with(problem.sized(tiled, typical), device, variant)
            assert chosen is not None
            emit_product(elements, tiled, chosen)

    if prologue is not None:
        job = replace(job, sources={**job.sources, tiled.a.value: prologue.results[0]})
    job = make_copies(job, copies)
    work = math.prod(filter(is_open, product.lengths))
    first = len(job.launches)
    classes = emit_classes(
        job,
        rows if may_be_thin and is_open(rows) else work,
        favourite,
        costs,
        emit,
        _price(tiled, problem),
    )
    thin_classes = list(itertools.takewhile(lambda x: isinstance(x.variant, thin.Thin), classes))
    if prologue is not None and len(thin_classes) < len(classes):
        beyond = [rows > x.most for x in thin_classes[-1:] if x.most is not None]
        products = job.launches[first:]
        del job.launches[first:]
        schedule_rows(replace(prologue, only_if=[*job.only_if, *beyond]))
        job.launches.extend(products)
    return True


def _price(product: Product, problem: Problem) -> float:
    """Of one more size class.

    A network's time is in a few dots that its layers share, or else in many convolutions. Kernels
    in f32 take the longest to compile.
    """
    if problem.a is DType.F32:
        return 1.5
    return 0.4 if problem.is_copied and not isinstance(product.root.op, Convolution) else PRICE


def _apart_from_norm(job: Job, product: Product) -> tuple[Job | None, Product]:
    """Splits off any norm before a product, since a tiled kernel cannot compute one.

    It gives a job that stores the normalized A, if there is a norm, and the product that reads A.
    """
    if not reductions_before(product):
        return None, product
    a = product.a.value
    stored = Instruction(Parameter("normalized", a.shape.standard()))
    prologue = part_of(job, a, [Tensor(stored.shape)], f"{job.name}_norm")
    return prologue, replace(product, a=matrix_operand(stored, depth_is_last=True))


def _best_tiling(problem: Problem, device: Device, tuning: Tuning, name: str) -> Tiling | None:
    tuned = _tuned(problem, device, tuning.get(name) or tuning.get(problem.key))
    return tuned or default_tiling(problem, device)


def _tuned(problem: Problem, device: Device, entry: Mapping[str, Any] | None) -> Tiling | None:
    plan = plan_with(problem, device, Tiling(**entry)) if entry else None
    return plan.tiling if plan else None

"""Checks that a program is both right and really run by scheduled kernels."""

from dataclasses import asdict

from dotfuse.lowering.kernels.gpu.plans import plan_with
from dotfuse.pipelines.compiler import lower
from dotfuse.pipelines.tuning.problems import tunable_ops


def assert_scheduled(cases, target, **options):
    """Compares with the reference."""
    tolerance = options.pop("tolerance", None)
    assert lower(cases.program, target, **options).fallbacks == {}
    cases.check(target, tolerance=tolerance, **options)


def tuning_for(program, tiling, device):
    (problem,) = tunable_ops(program, device)
    assert plan_with(problem, device, tiling)
    return {problem.key: asdict(tiling)}

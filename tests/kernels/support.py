"""Checks that a program is both right and really run by scheduled kernels."""

from dotfuse.pipelines.compiler import lower


def assert_scheduled(cases, target, **options):
    """Compares with the reference. ROCm has no scheduled kernels, so there it does only that."""
    tolerance = options.pop("tolerance", None)
    if target != "rocm":
        assert lower(cases.program, target, **options).fallbacks == {}
    cases.check(target, tolerance=tolerance, **options)

"""Checks that a program is both right and really run by scheduled kernels."""

from dotfuse.pipelines.compiler import lower


def assert_scheduled(cases, target, **options):
    """Compares with the reference."""
    tolerance = options.pop("tolerance", None)
    assert lower(cases.program, target, **options).fallbacks == {}
    cases.check(target, tolerance=tolerance, **options)

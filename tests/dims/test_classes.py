"""Cutting an open length's range into size classes."""

import dotfuse as df
from dotfuse.dialects.dims import typical
from dotfuse.lowering.kernels.classes import size_classes


def cut(length, favourite, **times):
    """Each variant's time is a function of the length."""

    def costs():
        return {name: time(typical(length)) for name, time in times.items()}

    return [(each.variant, each.most) for each in size_classes(length, favourite, costs)]


def test_a_number_has_one_class():
    assert cut(7, "only") == [("only", None)]


def test_an_edge_lies_where_the_times_cross():
    rows = df.Dim(typical=1, name="batch") * df.Dim(name="tokens")
    found = cut(rows, "small", small=lambda n: n, large=lambda n: 1234.5)
    assert found == [("small", 1234), ("large", None)]


def test_a_small_gain_is_not_worth_a_kernel():
    found = cut(df.Dim(name="n"), "a", a=lambda n: 1.02 if n < 16 else 1, b=lambda n: 1)
    assert found == [("a", None)]


def test_the_favourite_serves_the_typical_size_whatever_it_costs():
    found = cut(df.Dim(name="n"), "tuned", tuned=lambda n: 2, other=lambda n: 1)
    assert found == [("other", 127), ("tuned", 128), ("other", None)]


def test_no_class_lies_outside_the_range():
    found = cut(df.Dim(20, 90, 40, name="n"), "a", a=lambda n: 1, b=lambda n: 2 - 1.9 * (n > 200))
    assert found == [("a", None)]


def test_dimensions_of_like_size_grow_together():
    m, n = df.Dim(name="m"), df.Dim(name="n")
    found = size_classes(
        m * n, "small", lambda: {"small": min(typical(m), typical(n)), "large": 999}
    )
    assert [(each.variant, each.most) for each in found] == [("small", 998 * 998), ("large", None)]

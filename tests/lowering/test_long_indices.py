"""Index spaces past 32 bits, of tensors that no buffer holds."""

import numpy as np
import pytest

import dotfuse as df
from tests.support import Cases

SIDE = 70_000
COUNT = SIDE * SIDE
ROW = np.arange(1, SIDE + 1, dtype=np.float32)


def square(cases):
    return cases.build.broadcast(cases.given(ROW), [SIDE, SIDE])


def from_the_end(cases, table, dtype=np.int64):
    return cases.build("gather", table, cases.given(np.array([-1, -3], dtype)))


def results(cases, target, **options):
    return [x.tolist() for x in df.compile(cases.program, target, **options).run(cases.inputs)]


def test_the_reference_gathers_from_a_broadcast_without_copying_it():
    cases = Cases()
    cases.add("rows", from_the_end(cases, square(cases)))
    np.testing.assert_array_equal(cases.program.eval(cases.inputs)[0], [ROW, ROW])


def test_views_and_gathers(target):
    cases = Cases()
    build = cases.build
    flat = [build.reshape(square(cases), [-1]) for _ in range(3)]
    cases.add("i32 indices", from_the_end(cases, flat[0], np.int32))
    cases.add("i64 indices", build("gather", flat[1], cases.given(np.int64([COUNT - 2, 2**32]))))
    cases.add("slice", build("slice", flat[2], axes=[0], starts=[COUNT - 2], ends=[COUNT]))
    cases.add("pad", from_the_end(cases, build("pad", cases.given(ROW[:4]), pads=[COUNT, 0])))
    pairs = from_the_end(cases, build.reshape(square(cases), [-1, 2]))
    cases.add("summed", build("reduce_sum", pairs, axes=[1]))
    assert results(cases, target) == [
        [SIDE, SIDE - 2],
        [SIDE - 1, 2**32 % SIDE + 1],
        [SIDE - 1, SIDE],
        [4, 2],
        [[2 * SIDE - 1], [2 * SIDE - 9]],
    ]


def test_a_portable_gather_along_a_long_axis():
    cases = Cases()
    padded = cases.build("pad", cases.given(ROW[:4]), pads=[COUNT, 0])
    cases.add("pad", from_the_end(cases, padded, np.int32))
    assert results(cases, "cpu", portable=True) == [[4, 2]]


@pytest.mark.parametrize("kind", ["dot", "portable reshape", "portable pad"])
def test_what_vulkan_cannot_index_is_refused(kind):
    cases = Cases()
    build = cases.build
    if kind == "dot":
        value = build("dot", square(cases), cases.random("f32", SIDE, 2))
    elif "reshape" in kind:
        value = from_the_end(cases, build.reshape(square(cases), [SIDE // 2, -1]))
    else:
        value = from_the_end(cases, build("pad", cases.given(ROW[:4]), pads=[COUNT, 0]))
    cases.add(kind, value)
    with pytest.raises(df.UnsupportedError, match=r"indexes 4,900,000,00. elements.*target cpu"):
        df.lower(cases.program, arch="ampere", portable="portable" in kind)

"""AMD's matrix units, on a card or on the emulator: `python -m tests.amd CHIP pytest FILE`."""

from random import Random

import pytest

import dotfuse as df
from tests.kernels.support import assert_scheduled
from tests.kernels.test_products import contraction, weights
from tests.support import Cases, require


def products(cases, dtype):
    """Operands that lie either way, with ragged edges."""
    build, dot = cases.build, contraction("dot", dtype)
    cases.add("weights", build(dot, cases.random(dtype, 70, 144), weights(cases, dtype, 144, 80)))
    a, b = cases.random(dtype, 2, 100, 48), cases.random(dtype, 2, 100, 80)
    cases.add("both turned", build(dot, build.transpose(a, [0, 2, 1]), b))
    image, filters = cases.random(dtype, 1, 9, 7, 32), weights(cases, dtype, 40, 3, 3, 32)
    window = {"padding": [1, 1], "channels_last": True}
    cases.add("windows", build(contraction("convolution", dtype), image, filters, **window))


def attention(cases, dtype):
    q, k, v = (cases.random(dtype, 2, n, width) for n, width in [(70, 48), (130, 48), (130, 40)])
    bias = cases.build.broadcast(cases.random(dtype, 70, 130), [2, 70, 130])
    cases.add("attention", cases.build("attention", q, k, v, bias, scale=0.5))


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i8", "f8e4m3fn", "f8e5m2fnuz"])
def test_each_type_on_rocm(dtype):
    require("rocm")
    products(cases := Cases(), dtype)
    if df.DType.of(dtype).size > 1:
        attention(cases, dtype)
    assert_scheduled(cases, "rocm")


def test_a_file_for_several_rocm_chips():
    present = require("rocm").arch
    products(cases := Cases(), "f16")
    assert_scheduled(cases, "rocm", arch=["gfx1030", present, "gfx908"])


def random_convolution(cases, random):
    spatial, group = random.choice([1, 2, 2, 2, 3]), random.choice([1, 1, 2, 4])
    channels, filters = (random.choice([3, 8, 16, 20, 32]) for _ in "cf")
    taps, stride, dilation, padding = (
        random.choices(choices, k=spatial) for choices in ([1, 2, 3], [1, 1, 2], [1, 1, 2], [0, 1])
    )
    sides = [
        (n - 1) * d + random.choice([1, 2, 9, 16]) for n, d in zip(taps, dilation, strict=True)
    ]
    image = cases.random("f16", random.choice([1, 3]), channels * group, *sides)
    weights = cases.random("f16", filters * group, channels, *taps)
    window = {"stride": stride, "dilation": dilation, "padding": padding, "group": group}
    return cases.build("convolution", image, weights, **window)


def random_dot(cases, random):
    """Each operand may be turned, cut from a larger tensor, or shared by the batch."""
    build, batch = cases.build, random.choice([1, 3])
    m, n, k = (random.choice([1, 5, 16, 33, 64, 130]) for _ in "mnk")

    def operand(*lens):
        order, start = random.choice([[0, 1, 2], [0, 2, 1], [1, 0, 2]]), random.choice([0, 0, 3])
        stored = [(random.choice([1, batch]), *lens)[axis] for axis in order]
        whole = cases.random("f16", *stored[:2], start + stored[2])
        part = build("slice", whole, axes=[2], starts=[start], ends=[start + stored[2]])
        return build.broadcast(build.transpose(part, order), [batch, *lens])

    return build("dot", operand(m, k), operand(k, n))


def random_attention(cases, random):
    """The mask and the factor that follows may each repeat along any axes."""
    build = cases.build
    rows, keys = (random.choice([1, 7, 16, 48, 50, 64, 130]) for _ in "mn")
    depth = random.choice([1, 16, 32, 40, 64, 64, 128])
    columns, batch = random.choice([depth, depth, depth, 32]), [random.choice([1, 2]), 3]

    def repeating(*lens):
        return build.broadcast(cases.random("f16", *(random.choice([1, n]) for n in lens)), lens)

    matrices = [(rows, depth), (keys, depth), (keys, columns)]
    operands = [cases.random("f16", *batch, *lens) for lens in matrices]
    mask = [repeating(*batch, rows, keys)] if random.random() < 0.7 else []
    mixed = build("attention", *operands, *mask, scale=0.1)
    return build("mul", mixed, repeating(*mixed.shape.lens))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("product", [random_convolution, random_dot, random_attention])
def test_random_shapes_on_rocm(product, seed):
    require("rocm")
    cases, random = Cases(), Random(seed)
    for _ in range(12):
        result = product(cases, random)
        name = f"{[x.shape.lens for x in result.inputs]} {result.op}"
        cases.add(name, cases.build("relu", result))
    assert_scheduled(cases, "rocm")

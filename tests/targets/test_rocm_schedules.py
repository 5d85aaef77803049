"""ROCm's MLIR, flags and tiles, through the same IREE pipelines, run on an NVIDIA card."""

from random import Random

import pytest

import dotfuse as df
from tests.fuzz.test_compiled import BATCH, assert_agree
from tests.lowering.test_iree_faults import faults
from tests.lowering.test_portable import FAMILIES
from tests.support import Cases, require
from tests.targets.amd import BuildForNvidia
from tests.targets.test_rocm import four_bit_dots, odd_heads, odd_sequences, one_query, products


@pytest.fixture
def stand_in(monkeypatch):
    """The target `gfx1100`, whose subgroups and matrix types are most like NVIDIA's."""
    require("cuda")
    monkeypatch.setattr("dotfuse.pipelines.iree.executables.Build", BuildForNvidia)
    monkeypatch.setenv("DOTFUSE_CACHE_MB", "0")
    return df.get_target(arch="gfx1100")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_primitive(family, stand_in):
    family(cases := Cases())
    cases.check(stand_in)


def test_known_faults(stand_in):
    faults().check(stand_in)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("family", [odd_sequences, odd_heads, one_query, four_bit_dots])
def test_attention_and_decoding(family, dtype, stand_in):
    family(cases := Cases(), dtype)
    cases.check(stand_in)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "i8", "f8e4m3fn"])
def test_products(dtype, stand_in):
    products(cases := Cases(), dtype)
    cases.check(stand_in)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 1500, BATCH))
def test_random_graphs(first, stand_in):
    assert_agree(range(first, first + BATCH), stand_in)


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
    # With a batch in place of the columns, IREE swaps the two sums that a lane holds in a row of
    # NVIDIA's instruction. In AMD's a lane holds one.
    batch = 1 if n == 1 else batch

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
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("product", [random_convolution, random_dot, random_attention])
def test_random_products_on_matrix_instructions(product, seed, stand_in):
    cases, random = Cases(), Random(seed)
    for _ in range(12):
        result = product(cases, random)
        name = f"{[x.shape.lens for x in result.inputs]} {result.op}"
        cases.add(name, cases.build("relu", result))
    cases.check(stand_in)

"""Dots and convolutions on awkward shapes, through every main loop that the device has."""

import os
import random
from dataclasses import asdict, replace

import pytest

from dotfuse import DType, Shape, get_target
from dotfuse.dialects.device import MatrixShape
from dotfuse.dialects.seeded import generate_argument
from dotfuse.lowering.kernels.gpu.costs import ranked_tilings
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.compiler import lower, read_stage
from dotfuse.pipelines.tuning.problems import tunable_ops
from tests.kernels.support import assert_scheduled
from tests.support import Cases, require, slow


def weights(cases, dtype, *lens):
    return cases.build.literal(generate_argument(Shape(dtype, lens), seed=sum(lens)))


def with_epilogue(cases, x, axis=-1):
    build = cases.build
    bias = weights(cases, x.shape.dtype, x.shape.lens[axis])
    return build(
        "relu", build("add", x, build.broadcast_at(bias, x.shape.axis(axis), x.shape.lens))
    )


def contraction(name, dtype):
    return f"quant_{name}" if DType.of(dtype).is_integer else name


def add_dots(cases, dtype):
    build, dot = cases.build, contraction("dot", dtype)
    for m, n, k in [(1, 40, 72), (64, 1, 1), (197, 50, 27), (33, 7, 200)]:
        product = build(dot, cases.random(dtype, m, k), weights(cases, dtype, k, n))
        cases.add(f"{m}x{n}x{k}", with_epilogue(cases, product))
    a, b = cases.random(dtype, 3, 48, 40), cases.random(dtype, 3, 24, 48)
    cases.add("both transposed", build(dot, *(build.transpose(x, [0, 2, 1]) for x in (a, b))))
    product = build(dot, cases.random(dtype, 2, 20, 32), cases.random(dtype, 2, 32, 64))
    heads = build.transpose(build.reshape(product, [2, 20, 4, 16]), [0, 2, 1, 3])
    cases.add("into heads", build("add", heads, cases.random(heads.shape.dtype, *heads.shape.lens)))
    cases.add("and raw", product)


def add_convolutions(cases, dtype):
    for name, image, filters, attributes in [
        ("3 channels", (1, 3, 19, 17), (16, 3, 7, 7), {"padding": [3, 3], "stride": [2, 2]}),
        ("dilated", (2, 16, 9, 11), (24, 16, 3, 3), {"padding": [2, 0, 1, 2], "dilation": [2, 1]}),
        ("grouped", (1, 32, 8, 8), (32, 16, 3, 1), {"group": 2, "stride": [1, 2]}),
        ("depthwise", (2, 12, 9, 9), (12, 1, 3, 3), {"group": 12, "padding": [1, 1]}),
        ("one axis", (1, 5, 30), (9, 5, 4), {"padding": [1]}),
    ]:
        operands = cases.random(dtype, *image), weights(cases, dtype, *filters)
        result = cases.build(contraction("convolution", dtype), *operands, **attributes)
        cases.add(name, with_epilogue(cases, result, axis=1))


@pytest.mark.parametrize(
    ("add", "dtype"),
    [
        *((add_dots, "f16"), slow(add_dots, "f32"), (add_dots, "i8"), slow(add_dots, "bf16")),
        *((add_convolutions, "f16"), (add_convolutions, "f32")),
        *(slow(add_convolutions, "i8"), slow(add_convolutions, "bf16")),
    ],
)
def test_awkward_shapes(target, dtype, add):
    cases = Cases()
    add(cases, dtype)
    assert_scheduled(cases, target)


def test_plain_integer_products_wrap(target):
    cases = Cases()
    for dtype in ("i8", "u16") if target == "cpu" else ("i8", "u16", "i4"):
        product = cases.build("dot", cases.random(dtype, 5, 20), cases.random(dtype, 20, 8))
        cases.add(dtype, cases.build("mul", product, cases.random(dtype, 5, 8)))
    assert_scheduled(cases, target)


def test_four_bit_weights_stay_packed(target):
    cases = Cases()
    build = cases.build
    for dtype, rows, blocks, columns in [
        ("u4", 1, 8, 256),
        ("i4", 3, 3, 44),
        ("u4", 20, 2, 48),
        ("i4", 4, 43, 64),
        ("i4", 33, 5, 128),
    ]:
        lens = [blocks, 32, columns]
        scale, zero = (
            build.broadcast(weights(cases, t, blocks, 1, columns), lens) for t in ("f16", dtype)
        )
        matrix = build("dequantizelinear", weights(cases, dtype, *lens), scale, zero)
        x = cases.random("f16", rows, blocks * 32)
        cases.add(
            f"{rows} rows",
            with_epilogue(cases, build("dot", x, build.reshape(matrix, [-1, columns]))),
        )
    assert_scheduled(cases, target)
    if target != "cpu":
        assert "tensor<8192xi32>" in lower(cases.program, target).mlir


@pytest.mark.parametrize(
    ("arch", "dtype", "instruction"),
    [
        ("sm_90", "f16", "wgmma.mma_async.sync.aligned.m64"),
        ("sm_90", "i8", "k32.s32.s8.s8"),
        ("sm_75", "f16", "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16"),
        ("sm_80", "bf16", "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16"),
        ("rdna3", "f16", "CooperativeMatrixMulAdd"),
        ("ampere", "i8", "ASigned|BSigned|CSigned|ResultSigned"),
        ("ampere", "bf16", "coopmatrix<16x16xbf16"),
    ],
)
def test_absent_devices_get_matrix_instructions(arch, dtype, instruction):
    cases, device = Cases(), ARCHITECTURES[arch]
    if dtype == "bf16":  # Newer Vulkan drivers add it.
        shape = MatrixShape(16, 16, 16, DType.BF16, DType.F32)
        device = replace(device, types=device.types | {DType.BF16}, matrix_shapes=(shape,))
    operands = cases.random(dtype, 2048, 256), weights(cases, dtype, 256, 1024)
    cases.add("product", cases.build(contraction("dot", dtype), *operands))
    assert instruction in read_stage(cases.program, "asm", device=device)


def test_vulkan_multiplies_f16_on_cooperative_matrices():
    if not require("vulkan").matrix_shapes and "vulkan" not in os.environ.get(
        "DOTFUSE_REQUIRE", ""
    ):
        pytest.skip("the Vulkan device has no cooperative matrices")
    cases = Cases()
    cases.add(
        "product", cases.build("dot", cases.random("f16", 32, 32), cases.random("f16", 32, 32))
    )
    assert "gpu.subgroup_mma_compute" in lower(cases.program, "vulkan").mlir


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_code_for_older_cards_runs_on_later_ones(arch):
    require("cuda")
    cases = Cases()
    add_dots(cases, "f16")
    add_dots(cases, "i8")
    add_convolutions(cases, "f16")
    assert_scheduled(cases, "cuda", arch=arch)


def check_tilings(target, dtype, count, seed):
    """Gives each of some problems another of its candidate tilings."""
    if target == "cpu":
        pytest.skip(f"{target} has no tilings to choose from")
    cases, rng = Cases(), random.Random(seed)
    for number in range(count):
        if number % 3 == 2:
            operands = (
                cases.random(dtype, 2, 64, 13, 9 + number),
                weights(cases, dtype, 200, 64, 3, 3),
            )
            result = cases.build(contraction("convolution", dtype), *operands, padding=[1, 1])
        else:
            a = cases.random(dtype, 260 + number, 592)
            b = cases.random(dtype, 592, 272) if number % 3 else weights(cases, dtype, 592, 268)
            result = cases.build(contraction("dot", dtype), a, b)
        cases.add(f"problem {number}", with_epilogue(cases, result, axis=1))
    device, tuning = get_target(target).device, {}
    for problem in tunable_ops(cases.program, device):
        tilings = ranked_tilings(problem, device)
        unit = rng.choice(sorted({tiling.unit for tiling in tilings}))
        tuning[problem.key] = asdict(rng.choice([t for t in tilings if t.unit == unit]))
    assert len(tuning) == count
    print(tuning)
    assert_scheduled(cases, target, tuning=tuning)


def test_some_tilings(target):
    check_tilings(target, "f16", count=3, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "i8"])
@pytest.mark.parametrize("seed", range(3))
def test_many_tilings(target, dtype, seed):
    check_tilings(target, dtype, count=9, seed=seed + 1)

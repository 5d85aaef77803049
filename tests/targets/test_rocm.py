"""ROCm with no card: what its assembly holds, and its MLIR run on another device."""

import itertools
import re

import numpy as np
import pytest

import dotfuse as df
from tests.kernels import masks
from tests.kernels.test_products import weights
from tests.lowering import test_portable
from tests.support import Cases, assert_close, slow
from tests.targets.amd import AMD, compile_as_for_rocm, inspect_assembly


def layers(dtype):
    """A padded convolution, a dot and attention, each with an epilogue."""
    cases = Cases()
    build, quantized = cases.build, df.DType.of(dtype).size == 1
    image, filters = cases.random(dtype, 1, 14, 14, 64), cases.random(dtype, 64, 3, 3, 64)
    name = "quant_convolution" if quantized else "convolution"
    features = build(name, image, filters, padding=[1, 1], channels_last=True)
    cases.add("convolution", build("relu", features))
    a, b = cases.random(dtype, 197, 128), cases.random(dtype, 128, 256)
    cases.add("dot", build("abs", build("quant_dot" if quantized else "dot", a, b)))
    if not quantized:
        packed = cases.random(dtype, 1, 128, 3, 2, 64)
        parts = (build("slice", packed, axes=[2], starts=[i], ends=[i + 1]) for i in range(3))
        heads = (build.transpose(build.reshape(x, [1, 128, 2, 64]), [0, 2, 1, 3]) for x in parts)
        mask = build.broadcast(cases.random(dtype, 128), [1, 2, 128, 128])
        mixed = build("attention", *heads, mask, scale=0.125)
        cases.add("attention", build.transpose(mixed, [0, 2, 1, 3]))
    return cases


def chips_and_types():
    quick = {("gfx942", "f16"), ("gfx1100", "i8"), ("gfx942", "f8e4m3fnuz")}
    for arch in AMD:
        for dtype in dict.fromkeys(
            x.operand for x in df.get_target(arch=arch).device.matrix_shapes
        ):
            marks = () if (arch, str(dtype)) in quick else pytest.mark.slow
            yield pytest.param(arch, str(dtype), marks=marks)


@pytest.mark.parametrize(("arch", "dtype"), list(chips_and_types()))
def test_each_layer_is_one_dispatch_on_matrix_instructions(arch, dtype, tmp_path):
    program = layers(dtype).program
    report = inspect_assembly(program, arch, tmp_path)
    assert (report.faults, report.dispatches) == ([], len(program.get_output_shapes()))


def check_on_cpu(cases, tolerance=None):
    program = cases.program
    results = compile_as_for_rocm(program, "gfx942", "cpu").run(cases.inputs)
    names, expected = program.get_output_names(), program.eval(cases.inputs)
    for name, got, want in zip(names, results, expected, strict=True):
        assert_close(got, want, tolerance, name)


@pytest.mark.parametrize("dtype", ["f16", slow("i8"), slow("bf16")])
def test_the_same_mlir_is_right_on_a_cpu(dtype):
    check_on_cpu(layers(dtype))


def attention(cases, dtype, rows, keys, depth, mask=None, sharing=1):
    """Heads cut from one tensor where they can be, and a transposing, scaling epilogue."""
    build, batch = cases.build, [2, 3, sharing]
    if rows == keys and sharing == 1:
        packed = cases.random(dtype, 2 * rows, 9 * depth)
        starts = range(0, 9 * depth, 3 * depth)
        parts = (build("slice", packed, axes=[1], starts=[i], ends=[i + 3 * depth]) for i in starts)
        split = (build.reshape(x, [2, rows, 3, 1, depth]) for x in parts)
        q, k, v = (build.transpose(x, [0, 2, 3, 1, 4]) for x in split)
    else:
        q = cases.random(dtype, *batch, rows, depth)
        shared = (cases.random(dtype, 2, 3, 1, keys, depth) for _ in "kv")
        k, v = (build.broadcast(x, [*batch, keys, depth]) for x in shared)
    causal = np.triu(np.full((rows, keys), -np.inf, np.float32), 3)
    causal[rows // 2] = -np.inf
    masks = {
        "keys": lambda: cases.random(dtype, 2, 1, 1, 1, keys),
        "causal": lambda: cases.given(causal),
    }
    bias = [build.broadcast(masks[mask](), [*batch, rows, keys])] if mask else []
    mixed = build("attention", q, k, v, *bias, scale=0.125, zero_masked_rows=mask == "causal")
    turned = build.transpose(mixed, [0, 3, 1, 2, 4])
    scaled = build.elementwise("mul", turned, cases.random(dtype, 3, 1, 1))
    cases.add(f"{rows}x{keys}x{depth}", scaled)


def odd_sequences(cases, dtype="f16"):
    attention(cases, dtype, 197, 197, 64)
    attention(cases, dtype, 77, 77, 32, "causal")
    attention(cases, dtype, 33, 100, 64, "keys", sharing=4)
    attention(cases, dtype, 2, 300, 64, "keys")


def odd_heads(cases, dtype="f16"):
    attention(cases, dtype, 77, 77, 80, "causal")
    attention(cases, dtype, 5, 5, 8)


def one_query(cases, dtype="f16"):
    attention(cases, dtype, 1, 300, 128, "keys", sharing=4)
    attention(cases, dtype, 1, 1, 64)


def attention_types(*quick):
    for arch, dtype in itertools.product(AMD, ("f16", "bf16", "f32")):
        yield (arch, dtype) if (arch, dtype) in quick else slow(arch, dtype)


@pytest.mark.parametrize(("arch", "dtype"), list(attention_types(("gfx1100", "bf16"))))
def test_attention_of_any_length_is_one_dispatch(arch, dtype, tmp_path):
    odd_sequences(cases := Cases(), dtype)
    report = inspect_assembly(cases.program, arch, tmp_path)
    assert (report.faults, report.dispatches) == ([], 4)


@pytest.mark.parametrize(("arch", "dtype"), list(attention_types(("gfx942", "f16"))))
def test_an_odd_head_size_takes_one_more(arch, dtype, tmp_path):
    odd_heads(cases := Cases(), dtype)
    report = inspect_assembly(cases.program, arch, tmp_path)
    assert (report.faults, report.dispatches) == ([], 4)


def added_masks(cases, dtype="f16"):
    for case in (masks.hidden_garbage, masks.shown_nan, masks.guarded, masks.floored):
        case(masks.Masked(cases, dtype, 77, 77, 64))


def other_masks(cases, dtype="f32"):
    for case in (masks.finite_fill, masks.huge_products):
        case(masks.Masked(cases, dtype, 32, 32))


@pytest.mark.parametrize(("arch", "dtype"), list(attention_types()))
def test_attention_with_a_mask_is_one_dispatch(arch, dtype, tmp_path):
    added_masks(cases := Cases(), dtype)
    report = inspect_assembly(cases.program, arch, tmp_path)
    assert (report.faults, report.split) == ([], [])


@pytest.mark.parametrize(
    "family", [odd_sequences, odd_heads, added_masks, slow(other_masks), slow(one_query)]
)
def test_padded_attention_is_right_on_a_cpu(family):
    family(cases := Cases())
    check_on_cpu(cases)


def products(cases, dtype="f32"):
    """An image's first convolution, and others and dots with many and with few results."""
    build, prefix = cases.build, "quant_" * (df.DType.of(dtype).size == 1)
    for side, channels, count, taps, stride in [(112, 8, 64, 7, 2), (14, 64, 96, 3, 1)]:
        image = cases.random(dtype, 1, side, side, channels)
        filters = cases.random(dtype, count, taps, taps, channels)
        window = {"padding": [taps // 2] * 2, "stride": [stride] * 2, "channels_last": True}
        features = build(f"{prefix}convolution", image, filters, **window)
        cases.add(f"{taps} taps", build("relu", features))
    image, filters = cases.random(dtype, 2, 14, 14, 64), cases.random(dtype, 64, 3, 3, 16)
    window = {"padding": [1, 1], "group": 4, "channels_last": True}
    cases.add("groups", build(f"{prefix}convolution", image, filters, **window))
    for m, n, k in [(197, 768, 64), (49, 130, 70)]:
        a, b = cases.random(dtype, m, k), cases.random(dtype, k, n)
        cases.add(f"{m} rows", build("abs", build(f"{prefix}dot", a, b)))


def test_products_with_no_matrix_instruction_spill_nothing(tmp_path):
    products(cases := Cases())
    report = inspect_assembly(cases.program, "gfx1100", tmp_path)
    assert (report.faults, report.dispatches) == ([], 5)


def test_an_fp8_that_the_chip_lacks_is_multiplied_as_bf16(tmp_path):
    products(cases := Cases(), "f8e4m3fn")
    assert not inspect_assembly(cases.program, "gfx942", tmp_path).faults
    assembly = "".join(path.read_text() for path in tmp_path.glob("asm/*.rocmasm"))
    assert set(re.findall(r"v_mfma_f32_\w+_(\w+)", assembly)) == {"bf16"}
    check_on_cpu(cases)


@pytest.mark.parametrize("arch", [name if name == "gfx950" else slow(name) for name in AMD])
def test_a_few_rows_compile(arch, tmp_path):
    cases = Cases()
    build = cases.build
    for dtype, *lens, n in [("f16", 8, 768, 1000), ("bf16", 3, 5, 128, 70), ("f16", 2, 256, 64)]:
        a, b = cases.random(dtype, *lens), cases.random(dtype, *lens[:-2], lens[-1], n)
        cases.add(dtype, build("relu", build("dot", a, b)))
    image, filters = cases.random("f16", 1, 4, 4, 128), cases.random("f16", 64, 3, 3, 128)
    cases.add("four pixels", build("convolution", image, filters, channels_last=True))
    report = inspect_assembly(cases.program, arch, tmp_path)
    assert (report.faults, report.split) == ([], [])


def four_bit_dots(cases, dtype="f16"):
    build = cases.build
    for stored, rows, *lens in [
        ("u4", 1, 16, 32, 512),
        ("i4", 128, 4, 32, 128),
        ("u4", 70, 3, 24, 100),
        ("i4", 5, 1, 128, 64),
    ]:
        blocks, _, columns = lens
        scale, zero = (weights(cases, kind, blocks, 1, columns) for kind in (dtype, stored))
        real = build.elementwise("dequantizelinear", weights(cases, stored, *lens), scale, zero)
        matrix = build.reshape(real, [-1, columns])
        product = build("dot", cases.random(dtype, rows, matrix.shape.lens[0]), matrix)
        cases.add(f"{rows} rows", build("relu", product))


@pytest.mark.parametrize("arch", [name if name == "gfx942" else slow(name) for name in AMD])
def test_four_bit_weights_are_decoded_by_their_dot(arch, tmp_path):
    four_bit_dots(cases := Cases())
    report = inspect_assembly(cases.program, arch, tmp_path)
    assert (report.faults, report.split) == ([], [])
    check_on_cpu(cases)


def test_several_chips_each_get_their_own_tiles(tmp_path):
    attention(cases := Cases(), "f16", 197, 197, 64)
    df.compile(cases.program, arch="gfx942,gfx1100", dump=tmp_path)
    assembly = "".join(path.read_text() for path in tmp_path.rglob("*.rocmasm"))
    assert set(re.findall("v_mfma|v_wmma", assembly)) == {"v_mfma", "v_wmma"}


def test_its_masks_keep_their_meaning_on_a_cpu():
    test_portable.attention(cases := Cases())
    check_on_cpu(cases)

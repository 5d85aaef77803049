"""ROCm with no card: what its assembly holds, and its MLIR run on another device."""

import pytest

import dotfuse as df
from tests.lowering import test_portable
from tests.support import Cases, assert_close, slow
from tests.targets.amd import AMD, compile_as_for_rocm, inspect_assembly


def layers(dtype):
    """A padded convolution, a dot and attention, each with an epilogue."""
    cases = Cases()
    build, quantized = cases.build, df.DType.of(dtype).size == 1
    image, weights = cases.random(dtype, 1, 14, 14, 64), cases.random(dtype, 64, 3, 3, 64)
    name = "quant_convolution" if quantized else "convolution"
    features = build(name, image, weights, padding=[1, 1], channels_last=True)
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


def test_attention_of_any_length_uses_matrix_instructions(tmp_path):
    cases = Cases()
    heads = (cases.build.transpose(cases.random("bf16", 77, 2, 64), [1, 0, 2]) for _ in "qkv")
    mixed = cases.build.transpose(cases.build("attention", *heads), [1, 0, 2])
    cases.add("77", cases.build.elementwise("mul", mixed, cases.random("bf16", 2, 64)))
    report = inspect_assembly(cases.program, "gfx942", tmp_path)
    assert (report.faults, report.dispatches) == ([], 2)
    check_on_cpu(cases)


def test_its_attention_keeps_the_meaning_of_masks():
    test_portable.attention(cases := Cases())
    check_on_cpu(cases)

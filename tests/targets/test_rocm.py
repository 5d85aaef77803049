"""What the assembly for AMD's chips holds. `tests/amd` runs it."""

import re

import pytest

import dotfuse as df
from benchmarks.amd.assembly import kernels_of_roots
from dotfuse.dialects.ops.linear import Convolution, Dot
from dotfuse.pipelines.backends import BACKENDS
from tests.kernels import test_amd_units
from tests.support import Cases, slow

CARDS = {card.arch: card for card in BACKENDS["rocm"].architectures}


def faults_of(program, arch):
    """Roots that spill, and those of 64 or more each way that lack a matrix instruction."""
    operands, faults = {shape.operand for shape in CARDS[arch].matrix_shapes}, []
    for root, kernel in kernels_of_roots(program, arch).items():
        suits = min(lengths_of(root)) >= 64 and root.inputs[0].shape.dtype in operands
        if kernel.spills or (suits and not kernel.has_matrices):
            faults.append((root.describe(), kernel))
    return faults


def lengths_of(root):
    """M, N and K."""
    first, second = (x.shape for x in root.inputs[:2])
    if isinstance(root.op, Convolution):
        filters = second.lens[0]
        return root.shape.elements // filters, filters // root.op.group, second.elements // filters
    return *first.lens[-2:], second.lens[-1 if isinstance(root.op, Dot) else -2]


def add_layers(cases, dtype):
    """A padded convolution, a dot and attention, each with an epilogue."""
    build, quantized = cases.build, dtype.size == 1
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


@pytest.mark.parametrize("arch", [x if x == "gfx950" else slow(x) for x in CARDS])
def test_each_chip_uses_its_matrix_instructions_and_spills_nothing(arch):
    cases = Cases()
    for dtype in dict.fromkeys([df.DType.F16, *(x.operand for x in CARDS[arch].matrix_shapes)]):
        add_layers(cases, dtype)
    assert faults_of(cases.program, arch) == []


def test_an_fp8_that_the_chip_lacks_is_multiplied_as_f16():
    test_amd_units.products(cases := Cases(), "f8e4m3fn")
    assembly = df.read_stage(cases.program, "asm", arch="gfx942")
    assert set(re.findall(r"v_mfma_f32_\w+_(\w+)", assembly)) == {"f16"}


def test_several_chips_each_get_their_own_kernels(tmp_path):
    test_amd_units.attention(cases := Cases(), "f16")
    df.compile(cases.program, arch="gfx942,gfx1100", dump=tmp_path)
    assembly = "".join(path.read_text() for path in tmp_path.rglob("*.rocmasm"))
    assert set(re.findall("v_mfma|v_wmma", assembly)) == {"v_mfma", "v_wmma"}

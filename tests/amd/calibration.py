"""Kernels that IREE alone schedules and runs, which its makers test on real cards.

So they show that the emulator is right, where ours would show only that it agrees with us.
Run them with `python -m tests.amd CHIP pytest tests/amd/calibration.py`.
"""

import re

import iree.runtime as ireert
import pytest

from benchmarks.amd import stock
from dotfuse.pipelines.backends import BACKENDS
from dotfuse.runtime.hal.queue import device_at, vm_instance
from tests.kernels.test_products import contraction
from tests.support import Cases, assert_close, require

ELEMENTS = {
    "int8": ireert.HalElementType.INT_8,
    "float32": ireert.HalElementType.FLOAT_32,
    "float16": ireert.HalElementType.FLOAT_16,
    "bfloat16": ireert.HalElementType.BFLOAT_16,
    "float8_e4m3fn": ireert.HalElementType.FLOAT_8_E4M3_FN,
    "float8_e4m3fnuz": ireert.HalElementType.FLOAT_8_E4M3_FNUZ,
}
TYPES = ("f16", "bf16", "f32", "i8", "f8e4m3fn", "f8e4m3fnuz")


def dot(cases, dtype):
    a, b = cases.random(dtype, 1, 64, 256), cases.random(dtype, 1, 128, 256)
    return cases.build(contraction("dot", dtype), a, cases.build.transpose(b, [0, 2, 1]))


def convolution(cases, dtype):
    x, w = cases.random(dtype, 1, 16, 16, 32), cases.random(dtype, 64, 3, 3, 32)
    window = {"padding": [1, 1], "channels_last": True}
    return cases.build(contraction("convolution", dtype), x, w, **window)


def attention(cases, dtype):
    return cases.build("attention", *(cases.random(dtype, 2, 128, 64) for _ in "qkv"), scale=0.125)


def run_by_iree(path, arrays):
    device, instance = device_at("hip://0"), vm_instance()
    module = ireert.VmModule.copy_buffer(instance, path.read_bytes())
    context = ireert.VmContext(instance, [ireert.create_hal_module(instance, device), module])
    arguments, results = ireert.VmVariantList(len(arrays)), ireert.VmVariantList(1)
    for array in arrays:
        bits = ireert.asdevicearray(device, array.view(f"i{array.itemsize}"))._buffer_view
        kind = ELEMENTS[array.dtype.name]
        arguments.push_ref(ireert.HalBufferView(bits.get_buffer(), array.shape, kind))
    context.invoke(module.lookup_function("main"), arguments, results)
    view = results.get_as_object(0, ireert.HalBufferView)
    return ireert.DeviceArray(device, view).to_host().copy()


@pytest.mark.parametrize(
    ("make", "dtype"), [*((dot, x) for x in TYPES), (convolution, "f16"), (attention, "f16")]
)
def test_it_is_right_on_matrix_instructions(make, dtype, tmp_path):
    card = BACKENDS["rocm"].completed(require("rocm"))
    if dtype not in {str(shape.operand) for shape in card.matrix_shapes}:
        pytest.skip(f"{card.arch} has no matrix instruction for {dtype}")
    cases = Cases()
    cases.add("root", root := make(cases, dtype))
    path = stock.compile_for(card.arch, stock.source_of(root), tmp_path)
    assert re.search("v_mfma|v_wmma", "".join(x.read_text() for x in tmp_path.glob("*.rocmasm")))
    (want,), got = cases.program.eval(cases.inputs), run_by_iree(path, cases.inputs.values())
    assert_close(got.astype(want.dtype), want)

"""A device's limits on buffers, on the device that is here with smaller ones."""

from dataclasses import replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse.pipelines.passes.large_weights import SplitWeights
from dotfuse.runtime.plan import Launch
from tests.support import Cases, assert_close, assert_matches_reference, require, slow

LIMIT = 1 << 15
DOUBLED = "x = @param:x -> f32[{}]\ny = add(x, x)"


@pytest.fixture
def small():
    return replace(require("vulkan"), name="small", largest_binding=LIMIT)


def use(monkeypatch, executable, device):
    """The runtime takes the open device for this one from now on."""
    queue = executable._open().queue
    monkeypatch.setattr(queue, "found", replace(queue.found, device=device))


def tied(dtype, indices):
    cases = Cases()
    table = np.random.default_rng(0).normal(size=(700, 32)).astype(dtype)
    rows = cases.build("gather", cases.build.literal(table), cases.given(indices))
    cases.add("rows", rows)
    cases.add("logits", cases.build("dot", rows, cases.build.literal(table.T)))
    return cases


@pytest.mark.parametrize("kind", [np.int64, np.uint32, np.int8])
def test_pieces_give_the_same_values(kind):
    picked = [0, 127, -1, -128] if kind is np.int8 else [0, 127, 128, 255, 256, 511, 512, 699]
    cases = tied(np.float32, np.array(picked, kind))
    split = (program := cases.program).copy()
    split.apply([SplitWeights(LIMIT)])
    assert max(x.shape.bytes for x in split.get_main_module() if x.literal is not None) <= LIMIT
    for got, want in zip(split.eval(cases.inputs), program.eval(cases.inputs), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("dtype", [slow(np.float32), np.float16])
def test_a_tied_table_is_split_and_still_stored_once(small, dtype):
    cases = tied(dtype, np.array([0, 255, 256, 699, -1, -700]))
    executable = assert_matches_reference(cases.program, "vulkan", cases.inputs, device=small)
    (weights,) = executable._archive.plan("main").constants
    assert weights.size < 1.2 * 700 * 32 * dtype().itemsize


def test_quantized_weights_are_split(small):
    program = df.parse_text("""
        x = @param:x -> f32[2,128]
        w = @literal{seed=1} -> f32[128,600]
        y = dot(x, w)""")
    df.quantize_int4_weights(program)
    assert_matches_reference(program, "vulkan", device=small, tolerance=1e-4)


def test_a_tensor_that_is_too_large_is_refused_by_the_compile(small):
    with pytest.raises(df.UnsupportedError, match=r"40,000 bytes.*32,768 \(maxStorageBufferRange"):
        df.compile(df.parse_text(DOUBLED.format(10000)), device=small)


def test_an_open_tensor_is_refused_only_by_a_call_that_makes_it_too_large(small, monkeypatch):
    executable = df.compile(df.parse_text(DOUBLED.format("n")), "vulkan")
    use(monkeypatch, executable, small)
    with pytest.raises(df.UnsupportedError, match=r"40,000 bytes.*maxStorageBufferRange"):
        executable.run({"x": np.ones(10000, np.float32)})
    x = np.arange(LIMIT // 4, dtype=np.float32)  # Its slot is now larger than the limit.
    np.testing.assert_array_equal(executable.run({"x": x})[0], 2 * x)
    monkeypatch.setattr(executable._open().queue.device, "largest_allocation", 1 << 20)
    with pytest.raises(df.DeviceError, match=r"out of memory.*maxMemoryAllocationSize"):
        executable.run({"x": np.ones(1_234_567, np.float32)})


@pytest.mark.slow
def test_portable_temporaries_are_aligned_for_any_device(small, monkeypatch):
    program = df.parse_text("""
        x = @param:x -> f32[3,5,7]
        y = softmax[axis=1](x)
        z = attention[scale=1.0](y, y, y)""")
    executable = assert_matches_reference(program, "vulkan", portable=True)
    launches = [x for x in executable._archive.plan("main").commands if isinstance(x, Launch)]
    offsets = {place.offset for launch in launches for place in launch.buffers}
    assert max(offsets) and all(offset % 256 == 0 for offset in offsets)
    use(monkeypatch, executable, replace(small, binding_alignment=1 << 20))
    with pytest.raises(df.UnsupportedError, match="minStorageBufferOffsetAlignment"):
        df.Executable(executable._archive).wait()

"""Copies between the host and a device, and those within a Vulkan device that a call avoids."""

import gc
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from itertools import count

import numpy as np
import pytest

import dotfuse as df
from dotfuse import InputError, Shape
from dotfuse.runtime import devices, fixed_replay, vulkan
from dotfuse.runtime.arrays import download, upload
from dotfuse.runtime.chores import crew
from dotfuse.runtime.found import Kind
from dotfuse.runtime.opening import open_queue
from dotfuse.runtime.receiving import Share, receive
from dotfuse.runtime.staging import SHARE_BYTES, WAVE_BYTES, StagedQueue
from dotfuse.runtime.streams import StreamQueue
from dotfuse.runtime.vulkan.slabs import Slabs
from tests.runtime.programs import assert_layers_right, compiled_layers, layer_inputs
from tests.support import require

SIZES = [3, 0, SHARE_BYTES - 64, 1, 5 * SHARE_BYTES, WAVE_BYTES + 77, 65, 1 << 20]


def random_bytes(size, seed):
    words = np.random.default_rng(seed).bit_generator.random_raw(size // 8 + 1)
    return words.view(np.uint8)[:size]


def spy(monkeypatch, owner, name):
    """The arguments of each call of a method."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (calls.append(given), real(*given))[1])
    return calls


@pytest.mark.parametrize(("pinned", "shares"), [((), 16), ((), 1), ((0, 1, 5), 3), ((2, 4, 7), 2)])
def test_arrays_of_any_size_go_there_and_back(target, monkeypatch, pinned, shares):
    monkeypatch.setattr(crew(), "size", shares)
    queue = open_queue(devices.best(target))
    sent = [random_bytes(size, seed) for seed, size in enumerate(SIZES)]
    with queue:
        arrays = [
            (queue.pinned(size + 5) if i in pinned else np.empty(size + 5, np.uint8))[5:]
            for i, size in enumerate(SIZES)
        ]
        for array, content in zip(arrays, sent, strict=True):
            array[:] = content
        regions = upload(queue, arrays)
    for array in arrays:
        array[:] = 0
    with queue:
        download(queue, regions[::-1], arrays[::-1])
    assert [np.array_equal(*pair) for pair in zip(arrays, sent, strict=True)] == [True] * len(SIZES)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_an_upload_leaves_memory_alone_that_queued_work_still_reads(target, monkeypatch, is_pinned):
    queue, size = open_queue(devices.best(target)), 9 * SHARE_BYTES
    if isinstance(queue, StreamQueue):
        monkeypatch.setattr(queue, "_api", queue._api._replace(is_idle=lambda stream: False))
    with queue:
        array, copies = queue.pinned(size) if is_pinned else np.empty(size, np.uint8), []
    for seed in range(6):
        array[:] = random_bytes(size, seed)
        with queue:
            regions = upload(queue, [array[:77], array[77:]])
            for _ in range(1 if queue.found.kind >= Kind.CPU or target == "rocm" else 500):
                queue.copies_of(regions)  # It keeps a card busy.
            copies.append(queue.copies_of(regions))
    for seed, regions in enumerate(copies):
        with queue:
            download(queue, regions, [array[:77], array[77:]])
        assert np.array_equal(array, random_bytes(size, seed))


def shares_of(source, target, arrivals):
    parts = zip(np.split(source, len(arrivals)), np.split(target, len(arrivals)), strict=True)
    return [Share(arrival, [pair]) for arrival, pair in zip(arrivals, parts, strict=True)]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("expected", [0, 0.02, 600])
def test_a_share_is_copied_once_it_has_arrived_whenever_that_was_expected(expected):
    def arrival(number):
        time.sleep(max(0, start + 0.01 * (number + 1) - time.perf_counter()))
        source.reshape(4, -1)[number] = number + 1

    source, target, start = np.zeros(4096, np.uint8), np.zeros(4096, np.uint8), time.perf_counter()
    receive(shares_of(source, target, [partial(arrival, n) for n in range(4)]), expected)
    assert np.array_equal(target, np.repeat([1, 2, 3, 4], 1024))


def test_an_interrupted_download_writes_nothing_later():
    source, target = np.ones(4096, np.uint8), np.zeros(4096, np.uint8)
    arrivals = [int, partial(time.sleep, 0.05), partial(time.sleep, 0.05), interrupt]
    with pytest.raises(KeyboardInterrupt):
        receive(shares_of(source, target, arrivals), expected=0)
    target[:] = 0
    time.sleep(0.12)
    assert not target.any()


def test_ctrl_c_while_the_device_works_waits_for_no_share_and_changes_no_target():
    source, target, waits = np.zeros(1 << 20, np.uint8), random_bytes(1 << 20, 0), []
    arrivals = [interrupt, *(partial(waits.append, n) for n in range(3))]
    with pytest.raises(KeyboardInterrupt):
        receive(shares_of(source, target, arrivals), expected=600)
    assert waits == []
    assert np.array_equal(target, random_bytes(1 << 20, 0))


def test_an_interrupted_download_writes_nothing_later_to_a_pinned_array(monkeypatch):
    queue = open_queue(require("vulkan"))
    monkeypatch.setattr(queue, "_request", lambda *x: StagedQueue._request(queue, *x) and interrupt)
    with queue:
        array, regions = queue.pinned(64), upload(queue, [np.ones(WAVE_BYTES, np.uint8)])
        for _ in range(10):
            queue.copies_of(regions)  # It keeps the device busy.
    with pytest.raises(KeyboardInterrupt), queue:
        download(queue, [regions[0].part(0, 64)], [array])
    array[:] = 0
    with queue:
        queue.finish()
    assert not array.any()


def test_a_copy_that_fails_on_another_thread_fails_for_the_caller():
    chore = crew().offer(lambda: 1 / 0)
    chore.attempt()
    with pytest.raises(ZeroDivisionError):
        chore.finish()


def test_progress_counts_only_jobs_that_are_done_and_leaves_none_running():
    def job(number):
        time.sleep(0.002 * (number % 3))
        finished.append(number)

    finished = []
    progress = crew().progress(partial(job, number) for number in range(12))
    for done in progress:
        assert set(finished) >= set(range(done))
        if done > 3:
            progress.close()
    assert sorted(finished) == list(range(12))


def test_a_large_output_may_be_of_a_subclass(target):
    queue, sent = open_queue(devices.best(target)), random_bytes(4 * SHARE_BYTES, 0)
    matrix = np.zeros((4, SHARE_BYTES), np.uint8).view(np.matrix)
    with queue:
        download(queue, upload(queue, [sent]), [matrix])
    assert np.array_equal(matrix.A1, sent)


def test_slabs_give_aligned_ranges_that_never_overlap_and_take_them_all_back():
    numbers, allocated, random, held = count(), set(), np.random.default_rng(0), []

    def allocate(size, kind):
        allocated.add(memory := next(numbers))
        return memory

    slabs = Slabs(allocate, allocated.remove)
    for _ in range(1000):
        size, alignment = int(2 ** random.uniform(0, 25)), 1 << int(random.integers(12))
        new = slabs.take(size, alignment, kind=0)
        assert new.start % alignment == 0
        assert new.start + size <= new.end <= new.slab.size
        assert all(x.end <= new.start or new.end <= x.start for x in held if x.slab is new.slab)
        held.append(new)
        if len(held) > 50:
            slabs.give_back(held.pop(random.integers(50)))
    for space in held:
        slabs.give_back(space)
    assert len(allocated) == 1


def test_pinned_arrays_are_inputs_and_outputs_and_pass_through_no_other(target, monkeypatch):
    executable, inputs = compiled_layers(target), layer_inputs()
    pinned = {name: executable.pinned_array(Shape.of(x)) for name, x in inputs.items()}
    for name, array in inputs.items():
        pinned[name][...] = array
    outputs = list(map(executable.pinned_array, executable.get_output_shapes()))
    queue = executable._open().queue
    sends, requests = (spy(monkeypatch, queue, name) for name in ("_send", "_request"))
    assert_layers_right(executable.run(pinned, outputs), inputs)
    fewer = executable.run(
        {**pinned, "x": pinned["x"][2:]},
        [outputs[0][:2], *outputs[1:2], pinned["x"][:2], outputs[3]],
    )
    assert_layers_right(fewer, {**inputs, "x": inputs["x"][2:]})
    assert all(piece.array is None for _, pieces, *_ in sends + requests for piece in pieces)
    assert len(sends) == len(requests) == (0 if target == "cpu" else 2)


def test_a_pinned_input_may_change_once_it_is_submitted(target):
    executable, queued = compiled_layers(target), []
    x = executable.pinned_array(Shape("f32", (4, 8)))
    for inputs in map(layer_inputs, range(20)):
        x[...] = inputs["x"]
        queued.append((executable.submit({**inputs, "x": x}), inputs))
    for outputs, inputs in queued:
        assert_layers_right(outputs, inputs)


def test_pinned_memory_lasts_as_long_as_any_view_of_it(target):
    array = compiled_layers(target).pinned_array(Shape("bf16", (6, 5)))
    assert (array.shape, array.dtype) == ((6, 5), df.DType.BF16.numpy)
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    block, view = weakref.ref(owner.lease.block), array[2:]
    del array, owner
    gc.collect()
    assert block() is not None
    del view
    assert block() is None


def test_a_pinned_array_may_be_empty_but_not_open(target):
    executable = compiled_layers(target)
    assert executable.pinned_array(Shape("f32", (0, 3))).shape == (0, 3)
    for shape in (Shape("f32", (df.Dim(1, 8, name="n"), 3)), (8, 3)):
        with pytest.raises(InputError, match="needs a Shape of fixed lengths"):
            executable.pinned_array(shape)


@pytest.fixture
def product():
    """An executable on Vulkan that has had no call, and an input with its result."""
    require("vulkan")
    program = df.parse_text("""
        x = @param:x -> f32[8,8]
        h = dot(x, x)
        y = dot(h, x)
        @return(y)
    """)
    x = np.arange(64, dtype=np.float32).reshape(8, 8) % 3
    return df.compile(program, "vulkan"), x, x @ x @ x


def test_vulkan_is_right_after_ctrl_c_at_any_call_that_queues_work(product):
    def interrupt(frame, event, _):
        is_ours = event == "call" and frame.f_globals["__name__"].startswith(vulkan.__name__)
        if is_ours and next(calls) == chosen:
            raise KeyboardInterrupt

    executable, x, y = product
    for chosen in range(80):
        calls = count()
        sys.setprofile(interrupt)
        try:
            with suppress(KeyboardInterrupt):
                executable.run({"x": x})
        finally:
            sys.setprofile(None)
        n = 2 + chosen % 3
        np.testing.assert_array_equal(executable.run({"x": n * x}), [n**3 * y])


def test_ctrl_c_just_as_a_queue_is_locked_leaves_it_free_for_other_threads():
    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ == "acquire":
            raise KeyboardInterrupt

    def use():
        with queue:
            queue.finish()

    queue = open_queue(require("cpu"))
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)  # Python unsets it when it raises.
        use()
    (other := threading.Thread(target=use, daemon=True)).start()
    other.join(10)
    assert not other.is_alive()


def test_vulkan_copies_nothing_once_a_calls_buffers_are_common(product, monkeypatch):
    executable, x, y = product
    inputs, first = {"x": executable.to_device(x)}, executable.submit({"x": 2 * x})
    for _ in range(20):
        executable.submit(inputs)
    copies = spy(monkeypatch, executable._open().queue, "copy")
    records = spy(monkeypatch, executable._open()._runner, "record")
    (result,) = executable.submit(inputs)
    assert (copies, records) == ([], [])
    for _ in range(20):
        executable.submit({"x": 3 * x})
    np.testing.assert_array_equal([result, first[0]], [y, 8 * y])


def test_vulkan_writes_straight_to_an_output_that_is_no_input(product, monkeypatch):
    executable, x, y = product
    inputs, output = {"x": executable.to_device(x)}, executable.to_device(0 * x)
    for _ in range(20):
        np.testing.assert_array_equal(executable.submit(inputs, [output]), [y])
    copies = spy(monkeypatch, executable._open().queue, "copy")
    executable.submit(inputs, [output])
    assert copies == []
    for _ in range(20):
        executable.submit({"x": executable.to_device(x)}, [output])
        both = executable.to_device(x)
        np.testing.assert_array_equal(executable.submit({"x": both}, [both]), [y])


def test_vulkan_does_not_record_again_for_ever_new_buffers(product, monkeypatch):
    executable, x, y = product
    records = spy(monkeypatch, executable._open()._runner, "record")
    results = [executable.submit({"x": n * x})[0] for n in range(20)]
    np.testing.assert_array_equal(results, [n**3 * y for n in range(20)])
    assert len(records) == 1


def test_vulkan_never_copies_what_takes_longer_than_recording(product, monkeypatch):
    monkeypatch.setattr(fixed_replay, "_BYTES_PER_COMMAND", 1)
    executable, x, y = product
    inputs = [executable.to_device(n * x) for n in range(40)]
    copies = spy(monkeypatch, executable._open().queue, "copy")
    results = [executable.submit({"x": each})[0] for each in inputs]
    assert copies == []
    np.testing.assert_array_equal(results, [n**3 * y for n in range(40)])


def test_vulkan_asks_the_driver_for_no_memory_at_sizes_below_the_largest(monkeypatch):
    require("vulkan")
    program = df.Program()
    build = df.Builder(program.get_main_module())
    x = build.module.add_parameter("x", Shape("f32", (df.Dim(1, 1024, name="n"), 1024)))
    build.module.add_return([build("add", x, x)])
    executable, values = df.compile(program, "vulkan"), np.ones((1024, 1024), np.float32)
    device = executable._open().queue.device
    executable.run({"x": values})
    allocations = spy(monkeypatch, device._slabs, "_allocate")
    for rows in (1, 7, 32, 128, 512, 231, 160, 900):
        assert (executable.run({"x": values[:rows]})[0] == 2).all()
    assert allocations == []

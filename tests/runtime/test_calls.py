"""Calling an executable on each target."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import psutil
import pytest

import dotfuse as df
from dotfuse import DeviceError, DType, InputError, Shape
from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.program import parse_text
from dotfuse.dialects.seeded import generate_argument
from dotfuse.runtime import devices, timing
from dotfuse.runtime.arrays import DeviceArray, download, upload
from dotfuse.runtime.calls import Loaded
from dotfuse.runtime.hal.context import Context
from dotfuse.runtime.hal.queue import HalQueue
from tests.runtime.programs import BRANCH, assert_layers_right, compiled_layers, layer_inputs
from tests.support import require


@pytest.fixture
def executable(target):
    return compiled_layers(target)


def on_device(executable, inputs):
    return {name: executable.to_device(array) for name, array in inputs.items()}


@pytest.mark.parametrize("rows", [4, 2])
def test_the_inputs_choose_the_specialization(executable, rows):
    inputs = layer_inputs(rows=rows)
    assert_layers_right(executable.run(inputs), inputs)
    assert_layers_right(executable.submit(on_device(executable, inputs)), inputs)


def test_a_missing_shape_lists_those_that_are_there(executable):
    with pytest.raises(InputError, match=r"x \[3, 8\].*x f32\[4,8\].*or x f32\[2,8\]"):
        executable.run(layer_inputs(rows=3))


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        lambda array: array.astype(f"{array.dtype.kind}8"),
        lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
        lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    ],
)
def test_inputs_may_have_any_layout(executable, form):
    inputs = layer_inputs()
    assert_layers_right(executable.run({k: form(v) for k, v in inputs.items()}), inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda inputs: {"x": inputs["x"]}, "Parameter not found: ids"),
        (lambda inputs: {**inputs, "z": 1}, "no parameter named z"),
        (lambda inputs: list(inputs.values()), "as a dict by name"),
        (lambda inputs: {**inputs, "ids": np.ones(3, np.float32)}, "Incorrect element type"),
        (lambda inputs: {**inputs, "ids": [0, 5, 0]}, "ids holds 5, .* 5 entries"),
        (lambda inputs: {**inputs, "ids": [0, -6, 0]}, "ids holds -6"),
    ],
)
def test_bad_inputs_are_refused(executable, change, message):
    with pytest.raises(InputError, match=message):
        executable.run(change(layer_inputs()))


def test_a_device_array_of_another_type_is_refused(executable):
    inputs = layer_inputs()
    inputs["x"] = executable.to_device(inputs["x"].astype(np.float16))
    with pytest.raises(
        InputError, match=r"Incorrect element type f16 for parameter: x should be: f32"
    ):
        executable.run(inputs)


def test_an_array_on_another_device_is_refused():
    inputs = layer_inputs()
    inputs["x"] = DeviceArray.from_host(inputs["x"], require("vulkan"))
    with pytest.raises(InputError, match=r"x is on .*vulkan"):
        compiled_layers("cpu").run(inputs)


def test_later_calls_leave_results_alone(executable):
    inputs = [layer_inputs(seed) for seed in range(40)]
    queued = [executable.submit(each) for each in inputs]
    finished = [executable.run(each) for each in inputs[:3]]
    for outputs, each in zip(queued + finished, inputs + inputs[:3], strict=True):
        assert_layers_right(outputs, each)


def test_memory_that_the_collector_returns_is_still_good(target):
    device, arrays = devices.best(target), [np.full(77, n, np.int32) for n in range(8)]
    cycle = [DeviceArray.from_host(array, device) for array in arrays[:4]]
    cycle.append(cycle)
    del cycle
    gc.collect()
    held = [DeviceArray.from_host(array, device) for array in arrays]
    np.testing.assert_array_equal([array.numpy() for array in held], arrays)


def test_a_host_input_may_change_once_it_is_submitted(executable):
    inputs = layer_inputs()
    outputs = executable.submit(inputs)
    inputs["x"][:] = 0
    assert_layers_right(outputs, layer_inputs())


def test_outputs_feed_the_next_call(executable):
    inputs = layer_inputs()
    first = executable.submit(inputs)
    second = executable.run({**inputs, "x": first[0]})
    assert_layers_right(second, {**inputs, "x": first[0].numpy()})


def test_the_caller_may_supply_host_outputs(executable):
    inputs = layer_inputs()
    outputs = [np.zeros(shape.lens, np.float32, "F") for shape in executable.get_output_shapes()]
    returned = executable.run(inputs, outputs)
    assert all(a is b for a, b in zip(returned, outputs, strict=True))
    assert_layers_right(outputs, inputs)
    with pytest.raises(InputError, match=r"output y needs a writable array of f32\[4,8\]"):
        executable.run(inputs, [outputs[0].astype(np.float64), *outputs[1:]])
    with pytest.raises(InputError, match="there are 4 outputs, not 1"):
        executable.run(inputs, outputs[:1])


def test_an_output_may_replace_an_input(executable):
    inputs = layer_inputs()
    state = on_device(executable, inputs)
    earlier = executable.submit(state)
    others = [DeviceArray.empty(s, executable.device) for s in executable.get_output_shapes()[1:]]
    executable.submit(state, [state["x"], *others])
    assert_layers_right([state["x"], *others], inputs)
    assert_layers_right(earlier, inputs)


def test_results_that_are_one_value_share_no_memory(target):
    program = parse_text("""
        x = @param:x -> f32[2,3]
        y = add(x, x)
        flat = reshape[dims={6}](y)
        @return(y, flat)
    """)
    executable, x = df.compile(program, target), np.ones((2, 3), np.float32)
    y, flat = executable.submit({"x": x})
    executable.submit({"x": 5 * x}, [y, DeviceArray.empty(flat.shape, flat.device)])
    assert (y.numpy() == 10).all()
    assert (flat.numpy() == 2).all()


def test_threads_share_an_executable(executable):
    inputs = [layer_inputs(seed, rows=2 + seed % 2 * 2) for seed in range(64)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(executable.run, inputs))
    for outputs, each in zip(results, inputs, strict=True):
        assert_layers_right(outputs, each)


def test_many_calls_leak_nothing(executable):
    if executable.device.name.startswith("emulated"):
        pytest.skip("the emulator takes minutes over it, and never reuses an address")
    inputs, process = layer_inputs(), psutil.Process()

    def memory_after(calls):
        for _ in range(calls):
            executable.run(inputs)
        gc.collect()
        return process.memory_info().rss

    before = memory_after(500)
    assert memory_after(4000) - before < 4000 * 100


def test_every_type_survives_the_round_trip(target):
    for dtype, lens in product(set(DType) - {DType.TUPLE}, [(2, 3, 4, 5), (3,), (), (0, 2)]):
        array = generate_argument(Shape(dtype, lens))
        back = DeviceArray.from_host(array, devices.best(target)).numpy()
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, lens, array.tobytes())


def test_control_flow_takes_and_gives_arrays_on_the_device(target):
    executable = df.compile(parse_text(BRANCH), target)
    assert timing.dispatches(executable) is None
    x = np.arange(5, dtype=np.float32)
    kept = executable.submit({"flag": False, "x": x})
    np.testing.assert_array_equal(executable.run({"flag": True, "x": kept[0]})[0], 2 * x)
    np.testing.assert_array_equal(kept[0].numpy(), x)


def test_iree_replays_a_plan_on_a_gpu():
    """A runtime in another language may use the file's own functions for that."""
    require("vulkan")
    executable = compiled_layers("vulkan")
    queue = HalQueue(devices.locate(executable.device), executable._open()._runner.open_in_iree())
    inputs, specialization = layer_inputs(), executable.signature.specializations[0]
    outputs = [np.empty(shape.lens, np.float32) for shape in executable.get_output_shapes()]
    with queue:
        call = Loaded(executable._archive, queue, Context(executable._archive, queue)).call_of(
            specialization
        )
        regions = call.finish(call.begin(upload(queue, list(inputs.values())), Sizes()))
        download(queue, regions, outputs)
    del call, regions
    queue.close()
    assert_layers_right(outputs, inputs)


def test_running_out_of_memory_is_a_device_error(target):
    device = devices.best(target)
    with pytest.raises(DeviceError, match=re.escape(f"{device.name} is out of memory")):
        DeviceArray.empty(Shape("u64", [1 << 47]), device)
    assert DeviceArray.from_host([1, 2], device).numpy().tolist() == [1, 2]


def test_timing_covers_each_dispatch(executable):
    inputs = layer_inputs()
    names = timing.dispatches(executable)
    records = executable.signature.specializations[0].mlir_ops
    assert len(names) == sum(len(record.dispatches) for record in records) == 3
    times = timing.kernel_times(executable, inputs, 0.01, only=names.__contains__)
    assert [time.name for time in times] == names
    assert all(time.seconds > 0 for time in times)
    for measure in (timing.latency, timing.throughput, timing.host_to_host):
        result = measure(executable, inputs, 0.01)
        assert 0 < result.fastest <= result.median <= result.tail
    assert_layers_right(executable.run(inputs), inputs)

"""Recurrent loops: a GPU takes one launch for each trip, and no device waits for a condition."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import dotfuse as df
from dotfuse.runtime.timing import dispatches
from tests.runtime.programs import run_in_stock_iree
from tests.support import assert_close, slow, slow_on

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(path, op, steps, batch, hidden, lengths=False, **attributes):
    """Gives onnxruntime's session for the model."""
    random, ways = np.random.default_rng(0), 1 + (attributes.get("direction") == "bidirectional")
    rows = _GATES[op] * hidden
    shapes = {"w": (ways, rows, 5), "r": (ways, rows, hidden), "b": (ways, 2 * rows)}
    weights = [
        numpy_helper.from_array(np.float32(random.uniform(-1, 1, lens) / hidden**0.5), name)
        for name, lens in shapes.items()
    ]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [steps, batch, 5])]
    inputs += [helper.make_tensor_value_info("n", TensorProto.INT32, [batch])] * lengths
    names = ["x", *shapes, *["n"] * lengths]
    node = helper.make_node(op, names, ["y", "h"], hidden_size=hidden, **attributes)
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "yh"]
    graph = helper.make_graph([node], "g", inputs, outputs, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=9), path
    )
    return onnxruntime.InferenceSession(path)


def check(executable, session, steps, batch, tolerance=None):
    random = np.random.default_rng(steps)
    inputs = {"x": random.standard_normal((steps, batch, 5), np.float32)}
    if len(session.get_inputs()) > 1:
        inputs["n"] = random.integers(1, steps + 1, batch, np.int32)
    for got, want in zip(executable.run(inputs), session.run(None, inputs), strict=True):
        assert_close(got, want, tolerance)


@pytest.mark.parametrize(
    ("op", "batch", "hidden", "attributes"),
    [
        ("LSTM", 2, 10, {}),
        slow("LSTM", 6, 300, {"direction": "bidirectional", "lengths": True, "clip": 0.9}),
        slow("GRU", 1, 64, {"direction": "reverse", "linear_before_reset": 1}),
        slow("RNN", 9, 1100, {}),
    ],
)
@slow_on("cpu")
def test_a_trip_is_one_launch(target, tmp_path, op, batch, hidden, attributes):
    session = recurrent(path := tmp_path / "m.onnx", op, 40, batch, hidden, **attributes)
    executable = df.compile(df.parse_onnx(path), target)
    check(executable, session, 40, batch)
    launched = dispatches(executable)
    assert launched is not None, "a condition decides what is launched"
    ways = 1 + (attributes.get("direction") == "bidirectional")
    assert target == "cpu" or len(launched) <= 48 * ways


@pytest.mark.slow
@pytest.mark.parametrize(("op", "steps"), [("GRU", 40), ("LSTM", 1003)])
def test_trips_of_two_dots_and_very_many_trips(target, tmp_path, op, steps):
    session = recurrent(path := tmp_path / "m.onnx", op, steps, 2, 12)
    check(executable := df.compile(df.parse_onnx(path), target), session, steps, 2)
    inputs = {"x": np.ones((steps, 2, 5), np.float32)}
    stock = run_in_stock_iree(executable, inputs, tmp_path)
    for got, want in zip(stock, session.run(None, inputs), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("half", [False, slow(True)])
@slow_on("vulkan")
def test_any_number_of_trips_and_rows(target, tmp_path, half):
    session = recurrent(path := tmp_path / "m.onnx", "LSTM", "steps", "batch", 16)
    program = df.parse_onnx(path)
    if half:
        df.quantize_fp16(program)
    executable = df.compile(program, target)
    in_loop = [op for op in executable.signature.specializations[0].mlir_ops if ":body" in op.name]
    assert target == "cpu" or len(in_loop) == 1
    for steps, batch in [(1, 1), (4, 3), (16, 1), (39, 6)]:
        check(executable, session, steps, batch, 4e-3 if half else None)
    for lens in [(0, 2, 5), (3, 0, 5)]:
        inputs = {"x": np.zeros(lens, np.float32)}
        for got, want in zip(executable.run(inputs), df.parse_onnx(path).eval(inputs), strict=True):
            assert_close(got, want)

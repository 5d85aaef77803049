"""InferenceSession: when it compiles, and what it refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from dotfuse import InferenceSession, InputError
from tests.onnx.support import peer, text_model
from tests.runtime.test_files import python
from tests.support import slow

MODEL = text_model("""g (float[n,?,2] x, int64[1] k, float[2] w = {1, 2})
    => (float[n,m,2] y, int64[n,m,2] where) {
    scaled = Mul (x, w)  y, where = TopK <axis = 1> (scaled, k) }""")


def _feed(rows, k=1):
    x = np.random.default_rng(rows).standard_normal((rows, 3, 2), np.float32)
    return {"x": x, "k": np.array([k])}


def _assert_as_peer(session, feed, names=None):
    for got, want in zip(session.run(names, feed), peer(MODEL).run(names, feed), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_it_describes_the_model_as_onnxruntime_does():
    ours, theirs = InferenceSession(MODEL, target="ref"), peer(MODEL)
    for method in ("get_inputs", "get_outputs"):
        a, b = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs))
        assert a == b


def test_it_compiles_once_for_all_shapes_and_threads():
    seen = []
    session = InferenceSession(MODEL, providers=["CPUExecutionProvider"], prepare=seen.append)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda rows: _assert_as_peer(session, _feed(rows)), [1, 4] * 4))
    assert [list(program.dims) for program in seen] == [["n", "x.1"]]


@pytest.mark.filterwarnings("ignore:.*compiles for each size of n")
def test_a_call_that_needs_no_compile_does_not_wait_for_one():
    compiling, go_on = threading.Event(), threading.Event()

    def prepare(program):
        if program.get_parameter_shapes()["x"].lens[0] == 2:
            compiling.set()
            assert go_on.wait(30)

    session = InferenceSession(MODEL, target="ref", prepare=prepare)
    _assert_as_peer(session, _feed(1))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(_assert_as_peer, session, _feed(2))
        assert compiling.wait(30)
        _assert_as_peer(session, _feed(1))
        go_on.set()
        waiting.result()


FORK = """if True:
    import os, signal, sys, threading, time, numpy as np, dotfuse as df
    path, file, function = sys.argv[1:]
    session, arrived = df.InferenceSession(path, target="cpu"), threading.Event()
    call = lambda n: session.run(None, {"x": np.ones(n, "f4")})[0].tolist() == [3] * n

    def pause(frame, event, argument):
        code = frame.f_code
        if code.co_name == function and code.co_filename.endswith(file) and not arrived.is_set():
            arrived.set()
            time.sleep(0.3)

    def compile_one():
        sys.setprofile(pause)
        results.append(call(2))

    results = []
    (thread := threading.Thread(target=compile_one)).start()
    assert arrived.wait(30)
    if not os.fork():
        signal.alarm(45)
        sys.exit(not call(3))
    thread.join()
    assert results == [True] and os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    ("file", "function"),
    [
        ("subprocess.py", "_close_pipe_fds"),
        slow("builtins.py", "digest"),
        slow("lowered.py", "<module>"),
        slow("process.py", "write_module"),
    ],
)
def test_a_child_that_is_forked_during_a_compile_can_compile(file, function, tmp_path):
    model = text_model("g (float[n] x, float[1] w = {3}) => (float[n] y) { y = Mul (x, w) }")
    onnx.save(model, tmp_path / "m.onnx")
    python(FORK, tmp_path / "m.onnx", file, function, DOTFUSE_CACHE_DIR=str(tmp_path))


def test_it_specializes_on_an_axis_but_never_on_data():
    seen, model = [], text_model("g (float[2, 3, 4] x, int64 axis) => (y) { y = CumSum (x, axis) }")
    session = InferenceSession(model, target="ref", prepare=seen.append, keep=2)
    calls = [(0, 1, 1), (1, 1, 2), (0, -3, 2), (2, 1, 3), (0, 1, 3), (1, 1, 4)]
    for axis, value, compiles in calls:
        x = np.full((2, 3, 4), value, "f")
        assert (session.run(None, {"x": x, "axis": axis})[0] == x.cumsum(axis)).all()
        assert len(seen) == compiles


def test_outputs_by_name_and_an_initializer_overridden():
    session = InferenceSession(MODEL, target="ref")
    _assert_as_peer(session, _feed(2) | {"w": np.array([-1, 3], "f")}, ["where", "y"])
    _assert_as_peer(session, _feed(2), ["y"])
    assert session.run(["y"], {"x": [[[1, 2]]], "k": [1]})[0].tolist() == [[[1, 4]]]


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["z"], _feed(1), "no output named z; the outputs are y, where"),
        (None, {"x": _feed(1)["x"]}, r"Parameter not found: k.*x f32\[n,x.1,2\]"),
        (None, _feed(1) | {"z": 1}, "no parameter named z"),
        (None, _feed(1) | {"x": np.zeros((1, 3), "f")}, "'x' has shape"),
        (None, _feed(1) | {"x": [[1], []]}, "'x' is not an array"),
        (None, _feed(1) | {"k": np.array([1.5])}, "for parameter: k"),
    ],
)
def test_bad_calls(names, feed, message):
    with pytest.raises(InputError, match=message):
        InferenceSession(MODEL, target="ref").run(names, feed)

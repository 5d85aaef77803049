"""InferenceSession, and torch.compile on top of it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dotfuse import InferenceSession, InputError
from tests.onnx.support import peer, text_model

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


def test_each_shape_compiles_once_among_threads():
    seen = []
    session = InferenceSession(
        MODEL, providers=["Other", "CPUExecutionProvider"], prepare=seen.append
    )
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda rows: _assert_as_peer(session, _feed(rows)), [1, 4] * 4))
    assert sorted(p.get_parameter_shapes()["x"].lens[0] for p in seen) == [1, 4]


def test_it_specializes_on_a_shape_but_never_on_data():
    seen = []
    session = InferenceSession(MODEL, target="ref", prepare=seen.append, keep=2)
    for k, scale, compiles in [(1, 1, 1), (2, 1, 2), (1, -3, 2), (3, 1, 3), (1, 1, 3), (2, 1, 4)]:
        feed = _feed(2, k)
        _assert_as_peer(session, feed | {"x": feed["x"] * scale})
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


@pytest.mark.slow
def test_torch_compile():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(16, 3)
    )
    compiled = torch.compile(model.eval(), backend="dotfuse", options={"target": "cpu"})
    with torch.no_grad():
        for batch in (2, 3, 2):
            x = torch.randn(batch, 2, 4, 4)
            torch.testing.assert_close(compiled(x), model(x))
        for changed in (model[0].weight, model[1].running_mean):
            changed.add_(1)
            torch.testing.assert_close(compiled(x), model(x))
        halved = torch.compile(lambda a: (a.T / 2, a.sum() > 0), backend="dotfuse")
        a = torch.ones(2, 3, dtype=torch.bfloat16)
        torch.testing.assert_close(halved(a), (a.T / 2, torch.tensor(True)))
        with pytest.raises(InputError, match="in place"):
            torch.compile(lambda a: a.add_(1) * 2, backend="dotfuse")(x)

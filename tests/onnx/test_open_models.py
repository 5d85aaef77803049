"""Real models against onnxruntime, each compiled once and run at several shapes."""

import numpy as np
import pytest

import dotfuse as df
from tests.onnx.export import model_path
from tests.onnx.support import peer
from tests.support import relative_error

pytestmark = pytest.mark.slow

SENTENCES = [(1, 1), (3, 17), (64, 2), (1, 512)]
# The sizes of each model's dimensions, in the order in which its inputs name them.
SIZES = {
    "minilm": SENTENCES,
    "minilm_int8": SENTENCES,
    "resnet50": [(1,), (3,)],
    "small_bert": SENTENCES,
    "small_resnet": [(1,), (5,)],
    **{
        prefix + name: sizes
        for prefix in ("", "small_")
        for name, sizes in {
            "detr": [(1, 33, 97), (2, 128, 70), (1, 17, 1)],
            "wav2vec2": [(1, 400), (2, 1999), (1, 8000)],
            "t5_encoder": [(1, 1), (3, 17), (1, 140)],
            "t5_decoder": [(1, 1, 1), (3, 5, 17), (1, 70, 9)],
            "whisper_decoder": [(1, 1, 1500, 9), (2, 4, 30, 0), (3, 2, 7, 446), (1, 1, 1, 0)],
        }.items()
    },
}


def _feed(session, sizes):
    """Seeded inputs. A mask hides the last quarter of its last axis."""
    random, feed = np.random.default_rng(0), {}
    names = {n: None for x in session.get_inputs() for n in x.shape if isinstance(n, str)}
    named = dict(zip(names, sizes, strict=True))
    for x in session.get_inputs():
        lens = [named.get(n, n) for n in x.shape]
        if "mask" in x.name:
            feed[x.name] = np.ones(lens, np.int64) * (np.arange(lens[-1]) < 0.75 * lens[-1])
        elif "int64" in x.type:
            feed[x.name] = random.integers(0, 2 if "type" in x.name else 1000, lens)
        else:
            feed[x.name] = random.standard_normal(lens, np.float32)
    return feed


@pytest.mark.parametrize("name", SIZES)
def test_one_compile_is_right_at_several_shapes(name, any_target):
    path = model_path(name)
    session, executable = peer(path), df.compile(df.parse_onnx(path), any_target)
    for sizes in SIZES[name]:
        feed = _feed(session, sizes)
        tolerance = 1e-4
        wanted = session.run(None, feed)
        if (
            name == "minilm_int8"
        ):  # One rounding that differs spreads, up to quantizing's own error.
            tolerance = relative_error(wanted[0], peer(model_path("minilm")).run(None, feed)[0])
        for got, want in zip(executable.run(feed), wanted, strict=True):
            assert got.shape == want.shape and want.std() > 0
            print(f"{name} at {sizes}: relative error {relative_error(got, want):.1e}")
            assert relative_error(got, want) < tolerance


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("minilm", (1, 513), "input_ids .* sequence_length 513, but it must be from 0 to 512"),
        ("small_bert", (1, 513), "input_ids .* length 513, but it must be from . to 512"),
        ("wav2vec2", (1, 399), "audio .* samples 399, but it must be .*400"),
        ("whisper_decoder", (1, 3, 1, 446), "<= 448, but .* past 446"),
        ("small_whisper_decoder", (1, 3, 1, 446), "<= 448, but .* past 446"),
    ],
)
def test_a_size_that_the_model_cannot_take_is_refused(name, sizes, message):
    path = model_path(name)
    with pytest.raises(df.InputError, match=message):
        df.parse_onnx(path).eval(_feed(peer(path), sizes))

"""Random numbers: their distributions, their freshness, and their agreement between targets."""

import math

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.ops.random import threefry
from tests.dims.support import assert_right_at
from tests.onnx.support import text_model

EVERY_KIND = text_model(
    """g (float[n, 4] x, int64 trips) => (u, twin, z, half, coin, class, dropped, kept, sum) {
        u = RandomUniformLike <low = -1.0, high = 3.0> (x)
        twin = RandomUniformLike <low = -1.0, high = 3.0> (x)
        z = RandomNormalLike <mean = 1.0, scale = 2.0> (x)
        half = RandomUniform <shape = [20000], dtype = 10> ()
        p = Softmax (x)
        coin = Bernoulli <dtype = 6> (p)
        class = Multinomial <sample_size = 3> (x)
        ratio = Constant <value = float {0.25}> ()
        yes = Constant <value = bool {1}> ()
        dropped, kept = Dropout (p, ratio, yes)
        zeros = Sub (x, x)
        sum = Loop (trips, yes, zeros) <body = b (int64 i, bool c, float[n, 4] s) => (c, t) {
            step = RandomNormalLike (s)  t = Add (s, step) }> }"""
)


def test_threefry_gives_its_published_answers():
    for key, counter, answer in [
        ([0, 0], [0, 0], (0x6B200159, 0x99BA4EFE)),
        ([0x13198A2E, 0x03707344], [0x243F6A88, 0x85A308D3], (0xC4923A9C, 0x483DF7A0)),
    ]:
        assert threefry(np.uint32(key)[:, None], np.uint32(counter)[:, None]) == answer


def test_each_operator_has_its_distribution():
    chances = np.float32([0.1, 0, 0.6, 0.3])
    x = np.tile(np.float32([math.log(p) if p else -1e4 for p in chances]), (10000, 1))
    results = df.parse_onnx(EVERY_KIND).eval({"x": x, "trips": 9, KEY: [1, 0]})
    u, twin, z, half, coin, classes, dropped, kept, total = results
    assert -1 <= u.min() < -0.99 and 2.99 < u.max() < 3 and abs(u.mean() - 1) < 0.03
    assert abs(np.corrcoef(u.flat, twin.flat)[0, 1]) < 0.02
    assert abs(z.mean() - 1) < 0.04 and abs(z.std() - 2) < 0.04
    assert abs(np.mean(abs(z - 1) > 4) - 0.0455) < 0.005
    assert half.dtype == np.float16 and half.max() < 1 and abs(half.mean(dtype="f") - 0.5) < 0.01
    for shares in (coin.mean(0), np.bincount(classes.flat) / classes.size):
        assert shares[1] == 0 and np.allclose(shares, chances, atol=0.02)
    assert abs(kept.mean() - 0.75) < 0.01 and np.allclose(dropped, kept * chances / 0.75)
    assert abs(total.std() - 3) < 0.06  # It would be 9 if each trip drew the same.


def test_every_target_draws_what_the_reference_does(target):
    program = df.parse_onnx(EVERY_KIND, input_values={"trips": 40})
    executable = assert_right_at(program, target, [{"n": 1}, {"n": 301}])
    x = {"x": np.zeros((5, 4), np.float32)}
    assert not np.array_equal(executable.run(x)[0], executable.submit(x)[0].numpy())


def test_unrolling_a_loop_changes_no_draw():
    given = {"x": np.zeros((3, 4), np.float32), KEY: [5, 6]}
    rolled = df.parse_onnx(EVERY_KIND).eval({**given, "trips": 3})
    unrolled = df.parse_onnx(EVERY_KIND, {"n": 3}, input_values={"trips": 3}).eval(given)
    assert all(map(np.array_equal, rolled, unrolled))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", ["", "<seed = 7.0>"])
def test_calls_are_fresh_and_a_seed_repeats_their_sequence(seed):
    model = text_model(f"g (float[n] x) => (y) {{ y = RandomNormalLike {seed} (x) }}")
    x = {"x": np.zeros(8, np.float32)}
    session, program = df.InferenceSession(model, target="ref"), df.parse_onnx(model)
    assert [described.name for described in session.get_inputs()] == ["x"]
    some = [session.run(None, x)[0].tobytes() for _ in range(3)]
    others = [program.eval(x)[0].tobytes() for _ in range(3)]
    assert len(set(some)) == 3 and (some == others) == bool(seed)
    keyed = {**x, KEY: [3, 4]}
    assert np.array_equal(session.run(None, keyed), program.eval(keyed))


def test_verify_gives_both_sides_one_key():
    assert df.verify(df.parse_onnx(EVERY_KIND, {"n": 6}, input_values={"trips": 2}), "cpu").passed

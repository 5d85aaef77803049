"""4-bit weights: how they are rounded, embeddings, and what is stored."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.pipelines.quantization import moments
from dotfuse.pipelines.quantization.moments import Moments, estimate
from dotfuse.pipelines.quantization.rounding import feedback_for, round_matrix
from tests.support import relative_error


def normal(*lens, seed=0):
    return np.random.default_rng([seed, *lens]).standard_normal(lens, np.float32)


def decoded(codes):
    stored, scale, zero = (x.astype(np.float32) for x in codes)
    return ((stored - zero) * scale).reshape(-1, stored.shape[-1])


def by_range(weights):
    blocks = weights.reshape(-1, 32, weights.shape[1])
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    scale = (high - low) / 15
    zero = np.rint(-low / scale)
    return decoded((np.clip(np.rint(blocks / scale) + zero, 0, 15), scale, zero))


def network(inputs, make):
    program = df.Program()
    main = program.get_main_module()
    x = main.add_parameter("x", inputs)
    main.add_return([make(df.Builder(main), x)])
    return program


def related_rows(count, seed):
    """Rows of 64 channels that lie close to a space of 8."""
    return normal(count, 8, seed=seed) @ normal(8, 64) + 0.1 * normal(count, 64, seed=seed)


def test_the_search_beats_the_range_in_every_block():
    weights = normal(64, 4100)
    searched, plain = (
        np.square(x - weights).reshape(2, 32, -1).sum(1)
        for x in (decoded(round_matrix(weights, 32)), by_range(weights))
    )
    assert (searched <= plain * 1.0001).all() and searched.sum() < 0.95 * plain.sum()


@pytest.mark.parametrize("size", [0, 2.0**-120, 1, 2.0**120])
def test_weights_on_a_grid_are_kept(size):
    grid = np.random.default_rng(0).permuted(np.tile(np.arange(64) % 16 - 3, (5, 1)), axis=0).T
    weights = np.float32(grid * size)
    for known in ((), feedback_for(Moments.of_rows(related_rows(50, 1)))):
        np.testing.assert_allclose(decoded(round_matrix(weights, 32, known)), weights, rtol=1e-6)


@pytest.mark.parametrize("widest", [2048, 24])
def test_calibration_helps_on_inputs_that_it_did_not_see(widest, monkeypatch):
    monkeypatch.setattr(moments, "_WIDEST", widest)
    weights, unseen = normal(64, 40), related_rows(200, 2)

    def error(calibration):
        shape = df.Shape(DType.F32, (200, 64))
        program = network(shape, lambda build, x: build("dot", x, build.literal(weights)))
        df.quantize_int4_weights(program, calibration=calibration)
        return relative_error(program.eval({"x": unseen})[0], unseen @ weights)

    assert error(iter([{"x": related_rows(200, 1)}])) < 0.75 * error(None)


def test_moments_follow_gains_dots_and_gates():
    gain, first, second = np.exp(normal(16)), normal(16, 24), normal(16, 24, seed=1)

    def gated(build, x):
        x = build.elementwise("mul", x, build.literal(gain))
        return build("mul", *(build("dot", x, build.literal(w)) for w in (first, second)))

    main = network(df.Shape(DType.F32, (3, 16)), gated).get_main_module()
    ((_, found),) = estimate(main, main.results)
    a, b = (w.T * gain**2 @ w for w in (first, second))
    want = a / a.diagonal().mean() * b / b.diagonal().mean()
    np.testing.assert_allclose(found.squares[0], want, rtol=1e-3, atol=1e-5)


def test_rounding_needs_no_data_to_use_what_an_earlier_layer_does():
    first, second, x = normal(8, 64), normal(64, 40), normal(100, 8)

    def layers(build, x):
        hidden = build("dot", x, build.literal(first))
        hidden.origin = ("first",)
        return build("dot", hidden, build.literal(second))

    program, want = network(df.Shape.of(x), layers), x @ first @ second
    df.quantize_int4_weights(program, keep_float=["first"])
    got, plain = program.eval({"x": x})[0], x @ first @ by_range(second)
    assert relative_error(got, want) < 0.5 * relative_error(plain, want)


def language_model(table, head, tokens):
    def layers(build, ids):
        rows = build("gather", build.literal(table), ids)
        return build("dot", build("tanh", rows), build.literal(head))

    return network(df.Shape(DType.I32, (tokens,)), layers)


def stored_bytes(program, path, target="cpu"):
    (executable := df.compile(program, target)).save(path)
    return executable, path.stat().st_size


@pytest.mark.parametrize(
    ("precision", "bits"),
    [
        ({}, 32),
        pytest.param({"fp16": True}, 16, marks=pytest.mark.slow),
        ({"int4_weights": True}, 5.5),
    ],
)
def test_a_tied_table_is_stored_once_for_any_number_of_rows(precision, bits, tmp_path):
    table = normal(4000, 128) / 8
    programs = [language_model(table, table.T.copy(), tokens) for tokens in (1, 5)]
    for program in programs:
        df.quantize(program, df.Precision(**precision))
    executable, size = stored_bytes(programs, tmp_path / "model.vmfb")
    assert size < 1.3 * table.size * bits / 8
    for program, ids in zip(programs, ([3999], [0, 77, -1, 2048, 63]), strict=True):
        (got,), (want,) = executable.run(inputs := {"x": np.int32(ids)}), program.eval(inputs)
        assert relative_error(got, want) < (2e-3 if "fp16" in precision else 1e-5)
        assert relative_error(got, np.tanh(table[ids]) @ table.T) < 0.12


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_take_4_bits(tied, target):
    table, ids = normal(16384, 64), np.int32([5, 16383, 0])
    head = table.T if tied else normal(64, 8)
    df.quantize_int4_weights(program := language_model(table, head, 3))
    large = {
        x.shape.dtype
        for x in program.get_main_module()
        if x.literal is not None and x.literal.size == table.size
    }
    assert large == {DType.U4}
    (got,), (want,) = df.compile(program, target).run({"x": ids}), program.eval({"x": ids})
    assert relative_error(got, want) < 1e-5
    assert relative_error(got, np.tanh(table[ids]) @ head) < 0.15


def test_a_table_of_angles_stays_exact():
    angles = normal(16384, 64)

    def scores(build, positions):
        rows = build("gather", build.literal(angles), positions)
        return build("dot", rows, build.transpose(rows, [1, 0]))

    program, inputs = network(df.Shape(DType.I32, (2,)), scores), {"x": np.int32([1, 9])}
    (want,) = program.eval(inputs)
    df.quantize_int4_weights(program)
    np.testing.assert_array_equal(program.eval(inputs)[0], want)

"""When a session compiles, and what it says when a dimension cannot stay open."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import dotfuse as df
import dotfuse.backend
from tests.onnx.support import peer, text_model

SUM = text_model("g (float[a,n] x, float[b,n] y) => (z) { z = Add (x, y) }")


@contextmanager
def announcing(*messages):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert len(caught) == len(messages), [str(x.message) for x in caught]
    for found, message in zip(caught, messages, strict=True):
        assert message in str(found.message)


def compiled_for(model, calls, prepare=lambda program: None, target="ref", **options):
    """Checks each call, a dict of shapes. Gives the first input's shape in each compile."""
    seen = []

    def watch(program):
        prepare(program)
        seen.append(str(next(iter(program.get_parameter_shapes().values()))))

    session = df.InferenceSession(model, target=target, prepare=watch, **options)
    for call in calls:
        feed = {
            name: np.round(df.generate_argument(df.Shape("f32", call[name])) * 8) for name in call
        }
        np.testing.assert_array_equal(session.run(None, feed)[0], peer(model).run(None, feed)[0])
    return seen


def alike(*shapes):
    return [{"x": lens, "y": lens} for lens in shapes]


@pytest.mark.parametrize("prepare", [df.quantize_fp16, lambda p: (str(p), df.generate_inputs(p))])
def test_dotfuses_own_code_pins_nothing_inside_prepare(prepare):
    with announcing():
        assert compiled_for(SUM, alike((2, 3), (1, 1), (0, 4)), prepare) == ["f32[a,n]"]


def test_only_the_dimension_that_a_node_needs_is_pinned():
    model = text_model("""g (float[a,n] x) => (z) {
        two = Constant <value_int = 2> ()
        [pieces] parts = SplitToSequence <axis = 1> (x, two)
        z = ConcatFromSequence <axis = 1> (parts) }""")
    calls = [{"x": lens} for lens in [(2, 3), (5, 3), (2, 4), (7, 4), (1, 3)]]
    with announcing("each size of n, since node 'pieces' (SplitToSequence) needs it"):
        assert compiled_for(model, calls) == ["f32[a,3]", "f32[a,4]"]


def test_a_prepare_that_compares_a_length_gets_the_number():
    def prepare(program):
        answers.append(program.get_parameter_shapes()["x"].lens[1] == 3)

    answers = []
    with announcing("each size of n, since the function `prepare` needs it"):
        compiled_for(SUM, alike((2, 3), (4, 3), (2, 5)), prepare)
    assert answers == [True, False]


def test_a_prepare_that_cannot_cope_gets_fixed_shapes():
    def prepare(program):
        assert all(type(n) is int for n in program.get_parameter_shapes()["x"].lens)

    with announcing("each shape, since none can stay open: AssertionError"):
        assert compiled_for(SUM, alike((2, 3), (4, 3), (2, 3)), prepare) == ["f32[2,3]", "f32[4,3]"]


@pytest.mark.parametrize("target", ["ref", pytest.param("cpu", marks=pytest.mark.slow)])
def test_calls_that_the_open_build_refuses_get_their_own(target):
    stretched, differing = {"x": (2, 3), "y": (1, 3)}, {"x": (4, 1), "y": (4, 3)}
    calls = [stretched, *alike((2, 3), (5, 2)), differing, stretched, *alike((6, 6)), differing]
    with announcing("its open build refuses: input y has shape [1, 3], but must have [2, 3]"):
        assert compiled_for(SUM, calls, target=target) == ["f32[2,3]", "f32[a,n]", "f32[4,1]"]


def test_a_dimension_that_a_constant_fixes_may_still_be_1():
    model = text_model("g (float[n] x) => (z) <float[3] w = {1, 2, 3}> { z = Add (x, w) }")
    with announcing("its open build refuses"):
        assert compiled_for(model, [{"x": (3,)}, {"x": (1,)}, {"x": (3,)}]) == ["f32[3]", "f32[1]"]


def test_an_input_with_no_shape_is_compiled_for_each():
    model = text_model("g (float[] x) => (z) { z = Neg (x) }")
    with announcing("each shape of 'x', which declares no shape"):
        assert compiled_for(model, [{"x": (3,)}, {"x": (1, 2)}]) == ["f32[3]", "f32[1,2]"]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((2, 3), (4, 3), r"input y has shape \[4, 3\], but must have \[2, 3\]"),
        ((2, 9), (2, 9), "9.* must be from 1 to 8"),
        ((2,), (2, 3), r"input 'x' has shape \[a, n\], not \[2\]"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(is_first, x, y, message):
    seen, good = [], {"x": np.ones((2, 3), "f"), "y": np.ones((2, 3), "f")}
    session = df.InferenceSession(SUM, target="ref", dims={"n": df.Dim(1, 8)}, prepare=seen.append)
    with announcing():
        if not is_first:
            session.run(None, good)
        with pytest.raises(df.InputError, match=message):
            session.run(None, {"x": np.ones(x, "f"), "y": np.ones(y, "f")})
        assert session.run(None, good)[0].sum() == 12
    assert [program.dims["n"].max for program in seen] == [8]


def test_onnxs_backend_interface_compiles_each_shape():
    seen = []
    with announcing():
        prepared = dotfuse.backend.prepare(SUM, "REF", prepare=seen.append)
        assert prepared.run([np.ones((2, 3), "f"), np.ones((1, 3), "f")])[0].sum() == 12
    assert [program.dims for program in seen] == [{}]

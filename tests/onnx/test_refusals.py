"""One message lists every cause for which a model is refused, and nothing else."""

import pytest

import dotfuse as df
from tests.onnx.support import text_model


def _causes(text, attempt=df.parse_onnx):
    with pytest.raises(df.InputError) as raised:
        attempt(text_model(text, domains=', "other": 1, "local": 1'))
    lines = str(raised.value).removeprefix("the model: ").splitlines()
    return [line.strip() for line in lines if "cannot be imported" not in line]


def _nodes(causes):
    return [cause.rpartition("At ")[2] for cause in causes]


def test_values_and_types_behind_an_unknown_operator():
    causes = _causes(
        """g (float[1, 2, 4, 4] x, bool c) => (y) <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
            ["first"] a = other.Mystery (x)  b = Relu (a)
            ["mode"] d = Pad <mode = "mirror"> (b, pads)  e = Squeeze (d, a)  f = MatMul (e, x)
            ["call"] h = local.Call <how = "ABC"> (f)
            y = If (c) <then_branch = t () => (p) { ["type"] p = Cast <to = 14> (h) },
                        else_branch = e () => (q) { ["names"] q = Neg <u = 1, v = 2> (h) }> }
        <domain: "local", opset_import: ["": 21]>
        Call <how> (a) => (b) {
            ["inner"] b = DepthToSpace <blocksize = 2, mode: string = @how> (a) }
        """
    )
    assert _nodes(causes) == ["'first'", "'names'", "'mode'", "'call/inner'", "'type'"]
    assert "'u', 'v'" in causes[1] and "'mirror'" in causes[2] and "complex64" in causes[4]


def test_a_cause_that_shows_only_with_the_shape_of_a_refused_node():
    causes = _causes(
        """g (float[3, 300] x) => (y) {
            ["first"] a = Gelu <approximate = "roughly"> (x)  axes = ArgMax (a)
            ["second"] b = Unique <axis = 0> (a)  y = ReduceSum (b, axes) }"""
    )
    assert _nodes(causes) == ["'first'", "'second'"]


@pytest.mark.parametrize("attempt", [df.parse_onnx, df.InferenceSession])
def test_inputs_and_outputs_are_listed_with_the_nodes(attempt):
    causes = _causes(
        """g (string[2] s, seq(float[2]) t, float[2] x) => (y, seq(float[2]) z) {
            a = Cast <to = 1> (s)  ["odd"] y = other.Mystery (a, x)  z = Identity (t) }""",
        attempt,
    )
    assert [cause.split()[1] for cause in causes[:3]] == ["'s':", "'t'", "'z'"]
    assert _nodes(causes[3:]) == ["'odd'"]

"""Control flow, functions, sequences and run-time lengths, against onnxruntime."""

import numpy as np
import pytest

from dotfuse import InferenceSession, parse_onnx
from tests.onnx.conformance import Case, assert_all_pass
from tests.onnx.support import peer, text_model

X = np.array([[1, -2, 3], [-4, 5, -6]], np.float32)

GRAPHS = {
    "if on data, with captures": """(float[2,3] x) => (float[2,3] y) <float[3] w = {1, 2, 3}> {
        s = ReduceSum <keepdims = 0> (x)  zero = Constant <value_float = 0.0> ()  c = Less (s, zero)
        n = Neg (x)
        y = If (c) <then_branch = t () => (a) { a = Mul (n, w) },
                    else_branch = e () => (b) { b = Identity (x) }> }""",
    "while loop holding an if": """(float[2,3] x) => (float[2,3] y, int64 n)
        <bool go = {1}, int64 none = {0}, int64 one = {1}, int64 two = {2}, float most = {300}> {
        y, n = Loop ("", go, x, none) <body = b (int64 i, bool c, float[2,3] v, int64 k)
                                              => (bool again, float[2,3] next, int64 count) {
            rest = Mod (i, two)  odd = Equal (rest, one)
            next = If (odd) <then_branch = t () => (a) { a = Add (v, x) },
                             else_branch = e () => (d) { d = Add (v, v) }>
            top = ReduceMax <keepdims = 0> (next)  again = Less (top, most)  count = Add (k, one)
        }> }""",
    "loop that stacks and stops early": """(float[2,3] x) => (float[2,3] y, float[N,2,3] all)
        <bool go = {1}, int64 trips = {9}, float most = {30}> {
        y, all = Loop (trips, go, x) <body = b (int64 i, bool c, float[2,3] v)
                                             => (bool again, float[2,3] next, float[2,3] seen) {
            next = Add (v, v)  seen = Neg (v)
            top = ReduceMax <keepdims = 0> (next)  again = Less (top, most) }> }""",
    "loop of no iterations": """(float[2,3] x) => (float[2,3] y) <bool go = {1}, int64 n = {0}> {
        y = Loop (n, go, x) <body = b (int64 i, bool c, float[2,3] v) => (bool d, float[2,3] w) {
            d = Identity (c)  w = Neg (v) }> }""",
    "loop whose state grows": """(float[2,3] x) => (float[N,3] y) <bool go = {1}, int64 n = {2}> {
        y = Loop (n, go, x) <body = b (int64 i, bool c, float[M,3] v) => (bool d, float[K,3] w) {
            d = Identity (c)  m = Neg (v)  w = Concat <axis = 0> (v, m) }> }""",
    "loop over a sequence": """(float[2,3] x) => (float[3,2] y) <bool go = {1}> {
        parts = SplitToSequence <axis = 1, keepdims = 0> (x)  n = SequenceLength (parts)
        none = SequenceEmpty ()
        all = Loop (n, go, none) <body = b (int64 i, bool c, seq(float) s)
                                        => (bool d, seq(float) t) {
            d = Identity (c)  e = SequenceAt (parts, i)  r = Relu (e)  t = SequenceInsert (s, r) }>
        fewer = SequenceErase (all)  first = SequenceAt (parts, zero)
        more = SequenceInsert (fewer, first, zero)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (more)  zero = Constant <value_int = 0> ()
        }""",
    "long scan, backward": """(float[2,3] x) => (float[2] y, float[2,N] all)
        <float[2] start = {0, 1}, int64[2] times = {1, 12}> {
        long = Tile (x, times)
        y, all = Scan (start, long) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] s, float[2] e) => (float[2] t, float[2] o) {
                t = Add (s, e)  o = Mul (s, e) }> }""",
    "functions with attributes": """(float[2,3] x) => (float[2,3] y) {
            h = local.Twice <slope = 0.5> (x)  y = local.Twice (h) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope: float = 0.25> (a) => (b) {
            c = local.Once <s: float = @slope> (a)  b = Neg (c) }
        <domain: "local", opset_import: ["": 21]>
        Once <s> (a) => (b) { b = LeakyRelu <alpha: float = @s> (a) }""",
    "selection by a mask": """(float[2,3] x) => (float[N] y, float mean, int64[2] lens, float[M] z)
        <float zero = {0}, int64[1] flat = {-1}, int64 last = {-1}, int64[1] front = {0}> {
        mask = Greater (x, zero)  found = NonZero (mask)  at = Transpose (found)
        picked = GatherND (x, at)  again = NonZero (mask)  columns = Gather (again, last)
        numbers = Cast <to = 1> (columns)  product = Mul (picked, numbers)
        final = Gather (picked, last)  y = Add (product, final)
        mean = ReduceMean <keepdims = 0> (picked)  lens = Shape (at)
        raised = Unsqueeze (at, front)  row = Reshape (raised, flat)  z = Cast <to = 1> (row) }""",
    "assignment through a mask": """(float[2,3] x) => (float[2,3] y, float[2,3] z)
        <float zero = {0}, int64[1] flat = {-1}, int64[1] front = {0}> {
        mask = Greater (x, zero)  found = NonZero (mask)  at = Transpose (found)
        row = Reshape (mask, flat)  ones = Cast <to = 7> (row)  count = ReduceSum (ones)
        fill = Expand (zero, count)  y = ScatterND (x, at, fill)
        picked = GatherND (x, at)  halves = Sqrt (picked)  wide = Expand (halves, count)
        lens = Shape (at)  n = Gather (lens, front)  cut = Slice (wide, front, n)
        z = ScatterND <reduction = "add"> (x, at, cut) }""",
    "rows chosen by a mask": """(float[2,3] x) => (float[N,2] y, int64[N] best, float[M,3] most)
        <float zero = {0}, int64[1] one = {1}, int64[1] front = {0}, int64[1] back = {-1}> {
        turned = Transpose (x)  all = Concat <axis = 0> (x, x, x)
        column = Gather <axis = 1> (all, front)  flat = Reshape (column, back)
        mask = Greater (flat, zero)  rows = Compress <axis = 0> (all, mask)
        product = MatMul (rows, turned)  y = Softmax (product)
        best = ArgMax <axis = 1, keepdims = 0> (rows)
        lens = Shape (rows)  blank = ConstantOfShape (lens)  same = Add (rows, blank)
        shaped = Reshape (same, lens)  most = Slice (shaped, one, back) }""",
    "outputs that are inputs, weights or repeats": """(float[2,3] x, float[2] w = {1, 2})
        => (float[2,3] x, float[2] w, float[2,3] y, float[2,3] z) {
        y = Neg (x)  z = Identity (y) }""",
}


def _model(name):
    return text_model(f"g {GRAPHS[name]}", domains=', "local": 1')


def _cases(name):
    session = peer(_model(name))
    return [Case(name, _model(name), {"x": x}, session.run(None, {"x": x})) for x in (X, -X)]


def test_graphs_match_onnxruntime(any_target):
    assert_all_pass([case for name in GRAPHS for case in _cases(name)], any_target)


@pytest.mark.parametrize(
    ("name", "nested"),
    [
        ("if on data, with captures", ["if"]),
        ("while loop holding an if", ["loop", "if"]),
        ("long scan, backward", ["loop"]),
        ("loop whose state grows", []),
    ],
)
def test_control_flow_stays_rolled_when_it_can(name, nested):
    program = parse_onnx(_model(name))
    instructions = [x for module in program.modules for x in module]
    assert [x.name for x in instructions if x.modules] == nested
    assert all(user.module is x.module for x in instructions for user in x.users)


def test_branches_of_different_shapes_are_chosen_by_the_input():
    model = text_model("""g (float[2,3] x, bool c) => (y) {
        y = If (c) <then_branch = t () => (a) { a = Transpose (x) },
                    else_branch = e () => (b) { b = Neg (x) }> }""")
    session = InferenceSession(model, target="ref")
    for condition, want in ((True, X.T), (False, -X)):
        np.testing.assert_array_equal(session.run(None, {"x": X, "c": condition})[0], want)


def test_a_loop_with_only_a_trip_count_ignores_its_bodys_condition():
    model = text_model("""g (float[2,3] x, int64 n) => (y) <bool stop = {0}> {
        y = Loop (n, "", x) <body = b (i, c, v) => (d, w) {
            d = Identity (stop)  w = Add (v, v) }> }""")
    np.testing.assert_array_equal(parse_onnx(model).eval({"x": X, "n": 3})[0], 8 * X)

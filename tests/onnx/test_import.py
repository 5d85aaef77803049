"""Dimensions, weights, origins and refusals."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

from dotfuse import InputError, Shape, UnsupportedError, parse_onnx
from tests.onnx.kinds import KINDS, Dice
from tests.onnx.support import Fixed, single_node, text_model

BATCHED = text_model("""g (float[batch,length,4] x, float[batch,?] other, int64[2] s)
    => (float[batch,N] y) <int64[1] first = {0}, int64[1] rest = {-1}> {
    ["measure"] lens = Shape (x)  n = Gather (lens, first)  shape = Concat <axis = 0> (n, rest)
    ["flatten"] flat = Reshape (x, shape)  y = Relu (flat) }""")


def test_shape_arithmetic_folds_away_and_origins_remain():
    program = parse_onnx(BATCHED, {"batch": 2, "length": 3, "other.1": 5})
    assert [(x.name, x.origin) for x in program.get_main_module()][3:5] == [
        ("reshape", ("flatten",)),
        ("relu", ("Relu:y",)),
    ]
    assert len(program.get_main_module()) == 6
    assert (program.get_output_names(), program.get_output_shapes()) == (
        ["y"],
        [Shape("f32", (2, 12))],
    )


def test_one_inputs_shape_pins_the_dimensions_of_others():
    program = parse_onnx(BATCHED.SerializeToString(), {"other.1": 5}, {"x": (7, 1, 4)})
    assert program.get_parameter_shapes()["other"].lens == (7, 5)


def test_a_dimension_that_is_a_formula_is_computed():
    model = text_model('g (float["2*past + 1"] x) => (y) { y = Neg (x) }')
    assert parse_onnx(model, {"past": 3}).get_output_shapes()[0].lens == (7,)


@pytest.mark.parametrize(
    ("dims", "shapes", "message"),
    [
        (
            {"bach": 1},
            {},
            "no input has a dimension named 'bach'; its dimensions are batch, length",
        ),
        ({"batch": -1}, {}, "'batch' needs a whole number"),
        ({}, {"z": (1,)}, "no input 'z'; the inputs are x, other, s"),
        ({}, {"x": (1, 2, 3)}, r"'x' has shape \[batch, length, 4\], not \[1, 2, 3\]"),
        ({"batch": 2}, {"x": (1, 2, 4)}, "'x' has 1 for 'batch', which is pinned to 2"),
    ],
)
def test_dimensions_that_do_not_fit(dims, shapes, message):
    with pytest.raises(InputError, match=message):
        parse_onnx(BATCHED, dims, shapes)


def test_an_input_that_decides_an_axis_must_be_fixed():
    model, _ = single_node("Unsqueeze", np.zeros(6, "f"), np.array([1]))
    with pytest.raises(UnsupportedError, match="axes depends on the value of input 'x1'"):
        parse_onnx(model)


def test_an_input_that_decides_a_shape_may_be_fixed():
    model, _ = single_node("Reshape", np.zeros(6, "f"), np.array([2, 3]))
    program = parse_onnx(model, input_values={"x1": [3, 2]})
    assert list(program.get_parameter_shapes()) == ["x0"]
    assert program.get_output_shapes()[0].lens == (3, 2)


def test_every_unsupported_node_is_reported_at_once():
    model = text_model(
        """g (float[99] x) => (y) {
            ["six"] odd = Cast <to = 14> (x)  top = ReduceMax (x)  c = IsNaN (top)
            ["one"] a = other.Mystery (x)  ["two"] b = StringConcat (a)
            ["three"] d = Relu <novel = 1> (b)  ["four"] e = local.Call (d)
            y = If (c) <then_branch = t () => (p) { ["five"] p = other.Mystery (e) },
                        else_branch = e () => (q) { q = Neg (odd) }>
            ["unused"] z = other.Mystery (x) }
        <domain: "local", opset_import: ["": 21]>
        Call (a) => (b) { ["inner"] b = StringSplit (a) }""",
        domains=', "other": 3, "local": 1',
    )
    with pytest.raises(UnsupportedError) as raised:
        parse_onnx(model)
    assert str(raised.value).splitlines()[1:] == [
        "  Cast (opset 21): the element type complex64 is not supported. At 'six'",
        "  other.Mystery (opset 3): the operator is not supported. At 'one', 'five'",
        "  StringConcat (opset 21): the operator is not supported. At 'two'",
        "  Relu (opset 21): the attribute 'novel' is not supported. At 'three'",
        "  StringSplit (opset 21): the operator is not supported. At 'four/inner'",
    ]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add (x, b)  b = Neg (a)  y = Neg (b)", "cycle through node '(Add:a|Neg:b)'"),
        ("y = Neg (x)  y = Abs (x)", "two nodes produce 'y'"),
        ("y = Neg (ghost)", "nothing produces the value 'ghost'"),
        ("z = Neg (x)", "nothing produces the value 'y'"),
        ("y = Add (x)", r"input 1 \(b\) is missing"),
        ("y = Concat (x)", "the attribute 'axis' is missing"),
        ('y = Softmax <axis = "last"> (x)', "Softmax .*not valid"),
        ("y = Transpose <perm = [0, 1]> (x)", r"f32\[2\] has no axis 1"),
        ("i = Constant <value_int = 2> ()  y = Gather (x, i)", "index 2 is outside"),
        ("y = SequenceConstruct (x)", "output 'y' is a sequence"),
        ("s = SequenceConstruct (x)  y = Neg (s)", "it takes no sequence"),
        (
            "a = Constant <value_int = 1> ()  b = Constant <value_int = 99999999999> ()"
            "y = Range (a, b, a)",
            "the limit is 268,435,456",
        ),
        (
            f"s = Constant <value_ints = {[1] * 33}> ()  y = Expand (x, s)",
            "above the limit of 32",
        ),
    ],
)
def test_a_graph_that_is_not_valid(nodes, message):
    with pytest.raises(InputError, match=message):
        parse_onnx(text_model(f"g (float[2] x) => (y) {{ {nodes} }}"))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(UnsupportedError, match="newest opset that is supported is 29"):
        parse_onnx(single_node("Neg", np.zeros(1), opset=99)[0])


@pytest.mark.parametrize(
    ("levels", "calls", "message"),
    [
        (20, "c = l.F{n} (a)  b = l.F{n} (c)", "more than 250,000 nodes"),
        (1, "b = l.F0 (a)", "itself"),
    ],
)
def test_functions_that_expand_without_bound(levels, calls, message):
    functions = "".join(
        f'<domain: "l", opset_import: ["l": 1]> F{i} (a) => (b) {{ {calls.format(n=i + 1)} }}'
        for i in range(levels)
    )
    with pytest.raises(InputError, match=message):
        parse_onnx(text_model(f"g (float[2] x) => (y) {{ y = l.F0 (x) }} {functions}"))


def test_a_long_chain_in_reverse_order_needs_no_recursion():
    model, _ = single_node("Neg", np.float32(1))
    model.graph.node[0].input[0] = "v3000"
    model.graph.node.extend(
        helper.make_node("Neg", [f"v{i}" if i else "x0"], [f"v{i + 1}"]) for i in range(3000)[::-1]
    )
    assert parse_onnx(model).eval({"x0": 2.0}) == [-2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*No such file"),
        (b"", "is empty"),
        (BATCHED.SerializeToString()[:-40], "truncated"),
        (BATCHED.SerializeToString()[:2], "not a whole ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html></html>", "is a web page"),
        (b"PK\x03\x04" + bytes(range(99)), "not an ONNX model"),
    ],
)
def test_a_file_that_is_not_a_model(tmp_path, content, message):
    path = tmp_path / "my model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=message) as raised:
        parse_onnx(path)
    assert str(path) in str(raised.value)


def test_a_damaged_file_imports_or_is_refused_with_a_message():
    dice, refused = Dice(0), 0
    for generate in [*KINDS.values()] * 20:
        content = bytearray(generate(dice)[0].SerializeToString())
        content[dice.int(0, len(content) - 1)] = dice.pick(0, 1, 7, 255)
        try:
            parse_onnx(bytes(content)).check_valid()
        except InputError:
            refused += 1
    assert 0 < refused < 20 * len(KINDS)


WEIGHTS = np.arange(512, dtype=np.float32)


def _with_external_data(folder, location="weights.bin", lens=(512,)):
    model, _ = single_node("Add", np.float32(0), Fixed(WEIGHTS))
    (tensor,) = model.graph.initializer
    onnx.external_data_helper.set_external_data(tensor, location, offset=8)
    tensor.ClearField("raw_data")
    tensor.dims[:] = lens
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "weights.bin").write_bytes(bytes(8) + WEIGHTS.tobytes())
    return folder / "model.onnx"


def test_weights_over_2_gb_are_mapped_and_not_read(tmp_path):
    path = _with_external_data(tmp_path, lens=(3, 2**28))
    with (tmp_path / "weights.bin").open("r+b") as file:
        file.truncate(8 + 3 * 2**30)
    tracemalloc.start()
    program = parse_onnx(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    (weights,) = (x.literal for x in program.get_main_module() if x.literal is not None)
    assert peak < 2**22 and weights.nbytes == 3 * 2**30 and weights[0, 511] == 511


def test_external_data_of_a_model_in_memory_needs_its_folder(tmp_path):
    content = _with_external_data(tmp_path).read_bytes()
    with pytest.raises(InputError, match="data_folder"):
        parse_onnx(content)
    (result,) = parse_onnx(content, data_folder=tmp_path).eval({"x0": 1})
    np.testing.assert_array_equal(result, WEIGHTS + 1)


def _in_a_hubs_cache(cache, shared, location="weights.bin"):
    """Each file links to its repository's blobs, and a shared one from there to the cache's."""
    blobs, snapshot = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/1/onnx"
    snapshot.mkdir(parents=True)
    _with_external_data(blobs, location)
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
        if name in shared:
            (cache / "blobs" / name[:2]).mkdir(parents=True)
            (blobs / name).rename(cache / "blobs" / name[:2] / name)
            (blobs / name).symlink_to(f"../../blobs/{name[:2]}/{name}")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("shared", ["", "model.onnx", "weights.bin", "model.onnx weights.bin"])
def test_external_data_linked_as_in_a_hubs_cache(tmp_path, shared):
    path = _in_a_hubs_cache(tmp_path, shared)
    for program in (parse_onnx(path), parse_onnx(path.read_bytes(), data_folder=path.parent)):
        np.testing.assert_array_equal(program.eval({"x0": 0})[0], WEIGHTS)


@pytest.mark.parametrize("location", ["../../../../blobs/we/weights.bin", "link.bin"])
def test_a_hubs_cache_opens_no_way_out(tmp_path, location):
    path = _in_a_hubs_cache(tmp_path, "weights.bin", location)
    (tmp_path / "token").write_bytes(bytes(4096))
    (tmp_path / "models--a--b/blobs/link.bin").symlink_to(tmp_path / "token")
    (path.parent / "link.bin").symlink_to("../../../blobs/link.bin")
    with pytest.raises(InputError, match="leaves the model's folder"):
        parse_onnx(path)


@pytest.mark.parametrize(
    ("location", "lens", "message"),
    [
        ("absent.bin", (512,), "cannot read the external data file .*absent.bin"),
        ("weights.bin", (513,), "too short for tensor 'x1'"),
        ("../outside.bin", (512,), "leaves the model's folder"),
        ("{root}/outside.bin", (512,), "leaves the model's folder"),
        ("link.bin", (512,), "leaves the model's folder"),
    ],
)
def test_bad_external_data(tmp_path, location, lens, message):
    path = _with_external_data(tmp_path / "model", location.format(root=tmp_path), lens)
    (tmp_path / "outside.bin").write_bytes(bytes(4096))
    (path.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(InputError, match=message) as raised:
        parse_onnx(path)
    assert len(str(raised.value).splitlines()) == 1


def test_sparse_and_packed_weights(tmp_path):
    model = text_model("g () => (y, z) { y = Neg (sparse)  z = Cast <to = 1> (packed) }")
    values = helper.make_tensor("sparse", 1, [2], [5, 7])
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, helper.make_tensor("", 7, [2], [1, 2]), [2, 2])
    )
    model.graph.initializer.append(helper.make_tensor("packed", 22, [3], b"\x9f\x07", raw=True))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    y, z = parse_onnx(tmp_path / "m.onnx").eval()
    assert (y.tolist(), z.tolist()) == ([[0, -5], [-7, 0]], [-1, -7, 7])

"""The text form: what is printed parses back, and a mistake is given its line and column."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.program import format_program

TENSOR_TYPES = [dtype for dtype in df.DType if dtype is not df.DType.TUPLE]

CANONICAL = """\
module main
x = @param:x -> f32[2,3]{8,1}
@1 = @param:"input 1" -> bool[]
@2 = @literal{0.1, -0.0, inf, nan, 1e-07, 3.0} -> f32[2,3]
@3 = mlir_op[op=reduce_sum[axes={1}]](x), [fused:0] -> f32[2,1]
@4 = if(@1, @2), [branch, branch@2] -> (f32[2,3])
@5 = get_tuple_elem(@4) -> f32[2,3]
@6 = convert[target_type=f16](@5) -> f16[2,3]
@7 = pad[pads={0,0,0,1},value=-inf](@6) -> f16[2,4]
@return[names={"sum","a \\"b\\""}](@3, @7)

module fused:0 bypass
x:00010 = @param:x:00010 -> f32[2,3]
@1 = reduce_sum[axes={1}](x:00010) -> f32[2,1]

module branch
a = @param:a -> f32[2,3]
@1 = neg(a) -> f32[2,3]

module branch@2
a = @param:a -> f32[2,3]"""


def holding(values):
    program = df.Program()
    program.get_main_module().add_literal(values)
    return program


def test_printed_text_is_the_text_that_was_parsed():
    assert str(df.parse_text(CANONICAL)) == CANONICAL


def test_handwritten_text_needs_no_header_or_result_shapes():
    program = df.parse_text("""
        # A comment.
        x = @param:x -> float[1, 1, 4]
        module = pooling[mode=max, lengths={2}, stride={2}](x)  # Any word names a value.
        half = @literal{0.5} -> f32[1,1,2]
        %y = mul(module, half)
        @return[names={y}](%y)""")
    assert program.eval({"x": [[[1, 4, 6, 2]]]})[0].tolist() == [[[2, 3]]]
    assert program.get_output_names() == ["y"]
    assert program.get_main_module().results[0].origin == ("line 6",)


def test_windows_line_ends_and_a_byte_order_mark_change_nothing():
    assert df.parse_text("\ufeff" + CANONICAL.replace("\n", "\r\n")) == df.parse_text(CANONICAL)


@pytest.mark.parametrize("count", [0, 1, 5, 256])
@pytest.mark.parametrize("dtype", TENSOR_TYPES, ids=str)
def test_any_literal_round_trips_in_full(dtype, count):
    noise = np.random.default_rng(count).integers(0, 256, count * dtype.size, np.uint8)
    mask = 1 if dtype is df.DType.BOOL else min(2**dtype.bits - 1, 255)
    program = holding((noise & mask).view(dtype.numpy))
    assert df.parse_text(format_program(program, full=True)) == program


def test_a_nan_keeps_its_bits():
    program = holding(np.array([0x7FC00001, 0xFFC00000], np.uint32).view(np.float32))
    assert df.parse_text(str(program)) == program


def test_weights_are_elided_and_can_be_seeded():
    text = str(holding(np.ones((9, 9), np.float32)))
    assert text.endswith("@literal{...} -> f32[9,9]")
    [values] = df.parse_text(text.replace("...", "seed=7")).eval()
    assert np.array_equal(values, df.generate_literal(df.Shape("f32", (9, 9)), 7))


@pytest.mark.parametrize(
    "name",
    ["a b", 'q"\\', "入力", "a\nb", "", "1", "@0", "inf", "nan.x", "x:", "a#b", "module", "\u2028"],
)
def test_any_name_round_trips(name):
    program = df.Program(df.Module(name))
    main = program.get_main_module()
    x = main.add_parameter(name, df.Shape("f32"))
    main.add_return([main.add_instruction(df.make_op("neg"), x, origin=[name, "other"])], [name])
    parsed = df.parse_text(format_program(program, origins=True))
    assert parsed == program
    assert parsed.get_main_module().results[0].origin == (name, "other")


@pytest.mark.parametrize(
    ("line", "column", "message"),
    [
        ("y = rleu(x)", 5, "unknown operator 'rleu'; did you mean 'relu'?"),
        ("y = relu(z)", 10, "'z' is not defined above in this module"),
        ("y = relu(x", 11, "expected ',' or ')', found the end of the line"),
        ("y relu(x)", 3, "expected '=', found 'relu'"),
        ("x = relu(x)", 5, "'x' is defined twice"),
        ("y = relu(x) -> f32[3]", 5, "the result is f32[2], not f32[3]"),
        ("y = relu(x) z", 13, "expected the end of the line, found 'z'"),
        ("y = dot(x, x)", 5, "dot(f32[2], f32[2]): operands need at least two axes"),
        ("y = transpose[permutation=0](x)", 27, "must be a list in braces, each item an integer"),
        ("y = softmax[axis=0.5](x)", 18, "attribute 'axis' of softmax must be an integer"),
        ("y = softmax[axes={0}](x)", 5, "the attributes of 'softmax' are: axis; given: axes"),
        ("y = @param:y -> f33[2]", 17, "unknown element type 'f33'"),
        ("y = @param:x -> f32[2]", 5, "already has a parameter 'x'"),
        ("y = @literal{1, 2} -> f32[3]", 13, "it needs 3 values or one, and has 2"),
        ("y = @literal{300} -> u8[]", 13, "u8 cannot hold 300"),
        ("y = @literal{...} -> f32[99]", 14, "print it with `dotfuse read --full`"),
        ("y = @literal{0} -> f32[99999,99999]", 13, "the limit of 1 GiB"),
        ("y = pointwise(x), [nowhere]", 20, "there is no module 'nowhere'"),
        ("y = pointwise(x), [main]", 20, "module 'main' refers to itself"),
        ("y = reshape[dims=" + "{" * 5000, 49, "brackets nest deeper than the limit of 32"),
        ("@return[names={a,b}](x)", 1, "2 names for 1 results"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_given_its_place(line, column, message):
    with pytest.raises(df.InputError) as raised:
        df.parse_text(f"x = @param:x -> f32[2]\n{line}\n", "model.dfir")
    assert str(raised.value).startswith(f"model.dfir, line 2, column {column}: ")
    assert message in str(raised.value)


def test_a_long_chain_needs_no_recursion():
    lines = ["v0 = @param:x -> i32[]", *(f"v{n + 1} = neg(v{n})" for n in range(3001))]
    assert df.parse_text("\n".join(lines)).eval({"x": 4}) == [-4]

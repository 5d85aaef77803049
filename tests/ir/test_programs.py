"""Building, editing, printing and comparing programs."""

import copy

import numpy as np
import pytest

import dotfuse as df

ADD, SUB = df.make_op("add"), df.make_op("sub")
INT = df.Shape("int32")


@pytest.fixture
def program():
    return df.Program()


@pytest.fixture
def main(program):
    return program.get_main_module()


@pytest.fixture
def one(main):
    return main.add_literal(np.int32(1))


@pytest.fixture
def two(main):
    return main.add_literal(np.int32(2))


def result(program):
    assert program.validate() is None
    [value] = program.eval()
    return value


def test_literals_add(program, main, one, two):
    total = main.add_instruction(ADD, one, two)
    assert result(program) == 3
    main.add_instruction(ADD, total, two)
    assert result(program) == 5


def test_return_decides_the_results(program, main, one, two):
    main.add_return([two, main.add_instruction(ADD, one, two), one])
    assert program.eval() == [2, 3, 1]


def test_parameters_add(program, main):
    main.add_instruction(ADD, main.add_parameter("x", INT), main.add_parameter("y", INT))
    [total] = program.eval({"x": 1, "y": 2})
    assert (total, total.dtype, total.shape) == (3, np.int32, ())


def test_a_missing_parameter_is_named(program, main):
    main.add_instruction(ADD, main.add_parameter("x", INT), main.add_parameter("y", INT))
    with pytest.raises(df.InputError, match="Parameter not found: y"):
        program.eval({"x": 1})


def test_a_scalar_is_not_a_matrix(program, main):
    main.add_parameter("x", df.Shape("int32", (1, 1)))
    with pytest.raises(df.InputError) as raised:
        program.eval({"x": np.int32(1)})
    assert str(raised.value) == (
        "Incorrect shape {int32_type, {1}, {0}} for parameter: x "
        "should be: int32_type, {1, 1}, {1, 1}"
    )


def test_parameters_are_found_by_name(program, main):
    x = main.add_parameter("x", INT)
    main.add_parameter("a", df.Shape("float", (2,)))
    assert program.get_parameter("x") is x
    assert program.get_parameter("nothing") is None
    assert program.get_parameter_shapes() == {"x": INT, "a": df.Shape("f32", (2,))}


def test_replace_by_an_operator(program, main, one, two):
    total = main.add_instruction(ADD, one, two)
    main.replace_instruction(total, SUB, two, one)
    assert result(program) == 1


@pytest.mark.parametrize("returned", [True, False])
def test_replace_the_result_by_another_instruction(program, main, one, two, returned):
    difference = main.add_instruction(SUB, two, one)
    total = main.add_instruction(ADD, one, two)
    if returned:
        main.add_return([total])
    main.replace_instruction(total, difference)
    assert result(program) == 1


def test_replace_by_a_later_instruction(program, main, one, two):
    total = main.add_instruction(ADD, one, two)
    difference = main.add_instruction(SUB, two, one)
    main.add_return([total])
    main.replace_instruction(total, difference)
    assert result(program) == 1


def test_replacing_a_value_by_its_user_makes_no_cycle(program, main, one, two):
    total = main.add_instruction(ADD, one, two)
    difference = main.add_instruction(SUB, two, one)
    main.replace_instruction(two, total)
    assert (total.inputs, difference.inputs) == ((one, two), (total, one))
    assert result(program) == 2


def test_an_instruction_changes_its_operator(program, main, one, two):
    main.add_instruction(ADD, two, one).replace(SUB)
    assert result(program) == 1


def test_replacing_infers_shapes_downstream(main, one, two):
    total = main.add_instruction(ADD, two, one)
    user = main.add_instruction(df.make_op("max"), total, total)
    total.replace(df.make_op("less"))
    assert total.shape == user.shape == df.Shape("bool")


def test_a_refused_replacement_changes_nothing(program, main, one, two):
    total = main.add_instruction(ADD, two, one)
    before = program.copy()
    with pytest.raises(df.InputError, match="takes 1 input"):
        total.replace(df.make_op("neg"))
    assert program == before
    assert result(program) == 3


def test_insert_then_replace(program, main, one, two):
    s = main.add_instruction(ADD, one, two)
    main.add_instruction(ADD, s, two)
    t = main.insert_instruction(s, ADD, two, two)
    main.replace_instruction(s, SUB, t, two)
    assert result(program) == 4


def test_remove_an_unused_instruction(program, main, one, two):
    unused = main.add_instruction(SUB, two, one)
    main.add_instruction(ADD, one, two)
    main.remove_instruction(unused)
    assert (result(program), len(main)) == (3, 3)


def test_remove_the_last_instruction(program, main, one, two):
    main.add_instruction(ADD, one, two)
    main.remove_instruction(main.add_instruction(SUB, two, one))
    assert result(program) == 3


def test_a_used_instruction_cannot_be_removed(program, main, one, two):
    main.add_instruction(ADD, one, two)
    with pytest.raises(df.InputError, match=r"add .* uses it"):
        main.remove_instruction(one)
    assert result(program) == 3


def test_validate_names_the_first_use_of_a_later_value(program, main, one, two):
    total = main.add_instruction(ADD, one, two)
    early = main.insert_instruction(total, SUB, total, one)
    main.insert_instruction(total, ADD, total, total)
    assert program.validate() is early
    with pytest.raises(df.InputError, match="not valid: sub"):
        program.eval()


def test_validate_names_the_use_of_a_foreign_value(program, main, one):
    foreign = df.Program().get_main_module().add_literal(np.int32(2))
    user = main.add_instruction(ADD, one, foreign)
    assert program.validate() is user
    assert "add(@0, @foreign)" in str(program)


def test_instructions_print_as_in_their_module(program, main, two):
    x = main.add_parameter("x", INT)
    total = main.add_instruction(ADD, x, two)
    lines = ["x = @param:x -> i32[]", "@1 = @literal{2} -> i32[]", "@2 = add(x, @1) -> i32[]"]
    assert str(program).splitlines() == str(main).splitlines() == ["module main", *lines]
    assert main.debug_print(total) == str(total) == lines[2]
    assert main.debug_print([two, total]).splitlines() == lines[1:]


def test_what_is_not_an_instruction_of_the_module_says_so(main):
    foreign = df.Program().get_main_module().add_literal(np.int32(2))
    assert main.debug_print(main.end) == "End instruction"
    assert main.debug_print(foreign) == "Instruction not part of module"


@pytest.mark.parametrize("duplicate", [df.Program.copy, copy.copy, copy.deepcopy])
def test_a_copy_is_equal_and_independent(program, main, one, two, duplicate):
    main.add_instruction(ADD, two, one)
    other = duplicate(program)
    assert other == program
    other.get_main_module().last.replace(SUB)
    assert other != program
    assert (result(program), result(other)) == (3, 1)


def test_equality_reads_every_byte_of_a_literal():
    def holding(values):
        program = df.Program()
        program.get_main_module().add_literal(values)
        return program

    zeros, signed = np.zeros(1000, np.float32), np.zeros(1000, np.float32)
    signed[501] = -0.0
    assert holding(zeros) == holding(zeros.copy())
    assert str(holding(zeros)) == str(holding(signed))
    assert holding(zeros) != holding(signed)


def test_sort_makes_two_ways_to_build_a_graph_equal():
    def build(order):
        program = df.Program()
        main = program.get_main_module()
        x = {name: main.add_parameter(name, INT) for name in order}
        ops = {"a": "neg", "b": "abs"}
        y = {name: main.add_instruction(df.make_op(ops[name]), x[name]) for name in order}
        main.add_return([main.add_instruction(SUB, y["a"], y["b"])])
        return program

    first, second = build("ab"), build("ba")
    assert first != second
    assert first.sort() == second.sort()
    assert second.eval({"a": 1, "b": -2}) == [-3]

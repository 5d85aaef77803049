"""Operators, passes and targets that a user defines outside the package."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import dotfuse as df


@dataclass(frozen=True)
class Sum(df.Operator, name="test.sum"):
    def infer(self, a, b):
        return a

    def compute(self, a, b):
        return a + b


@dataclass(frozen=True)
class Minus(Sum, name="test.minus"):
    def compute(self, a, b):
        return a - b


@dataclass(frozen=True)
class CountsCalls(df.Operator, name="test.counts_calls"):
    def infer(self, x):
        return x

    def compute(self, x, *, context):
        context["calls"] += 1
        return x

    def output_alias(self):
        return 0


@dataclass(frozen=True)
class CountsFinalizing(df.Operator, name="test.counts_finalizing"):
    def infer(self, x):
        return x

    def compute(self, x):
        return x

    def finalize(self, context):
        context["finalized"] += 1


class Swap:
    name = "swap"

    def apply(self, module):
        for instruction in module:
            if isinstance(instruction.op, Sum):
                instruction.replace(Sum() if instruction.op == Minus() else Minus())


class Reverse:
    name = "reverse_the_list"

    def apply(self, module):
        for instruction in reversed(module):
            module.move_instruction(instruction, module.end)


@dataclass
class Target:
    passes: tuple = ()
    name: str = "mine"
    context: dict = field(default_factory=lambda: {"calls": 0, "finalized": 0})


def sum_of_two_and_one(then=None):
    program = df.Program()
    main = program.get_main_module()
    total = main.add_instruction(Sum(), *(main.add_literal(np.int32(n)) for n in (2, 1)))
    if then is not None:
        main.add_instruction(then, total)
    return program


@pytest.mark.parametrize(("passes", "expected"), [((), 3), ((Swap(),), 1), ((Swap(), Swap()), 3)])
def test_a_target_runs_its_passes(passes, expected):
    program = sum_of_two_and_one()
    program.compile(Target(passes))
    assert program.is_compiled()
    assert program.eval() == [expected]


def test_a_pass_that_breaks_the_program_is_named():
    with pytest.raises(df.CompilerError, match=r"pass 'reverse_the_list', test\.sum -> i32"):
        sum_of_two_and_one().compile(Target((Reverse(),)))


def test_compile_and_eval_leave_the_context_alone():
    program, target = sum_of_two_and_one(), Target()
    program.compile(target)
    program.eval()
    assert program.context == target.context == {"calls": 0, "finalized": 0}


def test_compute_changes_the_context_at_eval():
    program, target = sum_of_two_and_one(CountsCalls()), Target()
    program.compile(target)
    assert program.context["calls"] == 0
    assert program.eval() == program.eval() == [3]
    assert (program.context["calls"], target.context["calls"]) == (2, 0)


def test_finalize_changes_the_context_once_for_each_program():
    target = Target()
    for _ in range(2):
        program = sum_of_two_and_one(CountsFinalizing())
        program.compile(target)
        assert program.context["finalized"] == 1
        program.eval()
        assert (program.context["finalized"], target.context["finalized"]) == (1, 0)


def test_a_users_operator_is_made_parsed_and_saved_by_name(tmp_path):
    program = sum_of_two_and_one()
    program.save(tmp_path / "p")
    assert df.make_op("test.sum") == Sum()
    assert df.parse_text(str(program)) == df.Program.load(tmp_path / "p") == program

"""Removing instructions that nothing uses, or that repeat an earlier one."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import signature_of
from dotfuse.dialects.ir.structure import operator_key


def ensure_return(module: Module) -> None:
    """Spells out the results, so that they have a user and need not stay last."""
    last = module.last
    if not isinstance(last.op, Return):
        module.add_return(Builder(module).unpack(last) if last.shape.is_tuple else [last])


@contextmanager
def explicit_return(module: Module) -> Iterator[None]:
    """`ensure_return` for a while: afterwards a module that had no `@return` still has none."""
    implicit = not isinstance(module.last.op, Return) and not module.last.shape.is_tuple
    ensure_return(module)
    remove_dead_code(module)
    yield
    if implicit and module.before(module.last) is module.results[0]:
        module.remove_instruction(module.last)


def erase_if_dead(module: Module, candidates: Iterable[Instruction]) -> None:
    """Erases those that nothing uses, then whatever that leaves unused. Parameters stay."""
    pending = list(candidates)
    while pending:
        found = pending.pop()
        needed = found.is_used or found is module.last or isinstance(found.op, Parameter)
        if not needed and found in module:
            pending += found.dependencies
            module.remove_instruction(found)


def remove_dead_code(module: Module) -> None:
    erase_if_dead(module, module)


@dataclass(frozen=True)
class DeadCodeElimination:
    name = "dead_code_elimination"

    def apply(self, module: Module) -> None:
        remove_dead_code(module)


@dataclass(frozen=True)
class EliminateCommonSubexpression:
    name = "eliminate_common_subexpression"

    def apply(self, module: Module) -> None:
        ensure_return(module)
        first: dict[Hashable, Instruction] = {}
        for instruction in module:
            if _depends_only_on_inputs(instruction):
                key = (operator_key(instruction.op), instruction.inputs)
                if (earlier := first.setdefault(key, instruction)) is not instruction:
                    module.redirect(instruction, earlier)
                    module.remove_instruction(instruction)


def _depends_only_on_inputs(instruction: Instruction) -> bool:
    """A user's operator may keep state, unless it is a dataclass that takes no context."""
    op = instruction.op
    if isinstance(op, Parameter | Return):
        return False
    takes_extras = signature_of(type(op).compute)[2]
    return isinstance(op, Literal) or (dataclasses.is_dataclass(op) and not takes_extras)

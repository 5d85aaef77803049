"""The driver that applies rewrite rules, and does their bookkeeping."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.errors import CompilerError
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.nested import GetTupleElem
from dotfuse.pipelines.passes.cleanup import ensure_return, erase_if_dead, remove_dead_code

Replacement: TypeAlias = Instruction | Sequence[Instruction] | None
RuleFunction: TypeAlias = Callable[[Instruction, Builder], Replacement]
Selector: TypeAlias = type[Operator] | str | Trait

_SPARE_GENERATIONS = 256


@dataclass(frozen=True)
class Rule:
    """A function that gives a value to use in place of an instruction, or None.

    For an instruction that gives a tuple, it gives one value for each element.
    """

    function: RuleFunction
    roots: tuple[Selector, ...]

    def matches(self, op: Operator) -> bool:
        return any(_selects(root, op) for root in self.roots)


def _selects(selector: Selector, op: Operator) -> bool:
    if isinstance(selector, Trait):
        return op.has(selector)
    return op.name == selector if isinstance(selector, str) else isinstance(op, selector)


def rule(*roots: Selector) -> Callable[[RuleFunction], Rule]:
    """Makes a rule for instructions whose operator has one of these classes, names or traits."""
    return lambda function: Rule(function, roots)


@dataclass(frozen=True)
class Rewrite:
    """A pass that offers each instruction, in order, to the first rule that takes it.

    What a rule builds is inserted before the instruction, takes its origin and is offered to the
    rules in turn, unless `revisit` is off. Whatever is left unused is erased at once, so rules can
    trust `user_count`.
    """

    name: str
    rules: tuple[Rule, ...]
    revisit: bool = True

    def apply(self, module: Module) -> None:
        ensure_return(module)
        remove_dead_code(module)
        rules_by_name: dict[str, list[Rule]] = {}
        fired: Counter[str] = Counter()
        last_generation = len(module) + _SPARE_GENERATIONS
        pending = [(instruction, 0) for instruction in reversed(module)]
        while pending:
            instruction, generation = pending.pop()
            if instruction not in module:
                continue
            if generation > last_generation:
                busiest = ", ".join(name for name, _ in fired.most_common(3))
                raise CompilerError(f"pass '{self.name}' does not settle; see the rules {busiest}")
            if instruction.name not in rules_by_name:
                matching = [found for found in self.rules if found.matches(instruction.op)]
                rules_by_name[instruction.name] = matching
            for candidate in rules_by_name[instruction.name]:
                added = _try(candidate, instruction, module)
                if added is not None:
                    fired[candidate.function.__name__] += 1
                    pending += [(new, generation + 1) for new in added if self.revisit]
                    break


def _try(candidate: Rule, instruction: Instruction, module: Module) -> list[Instruction] | None:
    """Applies a rule. Gives what it added, last first, or None if it declined."""
    boundary = module.before(instruction)
    replacement = candidate.function(instruction, Builder(module, instruction, instruction.origin))
    added = []
    cursor = instruction
    while (cursor := module.before(cursor)) is not boundary:
        added.append(cursor)
    declined = replacement is None or replacement is instruction
    replaced = [] if replacement is None or declined else _pairs(instruction, replacement)
    for old, new in replaced:
        if new.shape.standard() != old.shape.standard():
            name = candidate.function.__name__
            raise CompilerError(f"rule '{name}' turned {old.describe()} into {new.shape}")
        module.redirect(old, new)
    erase_if_dead(module, [*added, *(old for old, _ in replaced)])
    return None if declined else added


def _pairs(
    instruction: Instruction, replacement: Instruction | Sequence[Instruction]
) -> list[tuple[Instruction, Instruction]]:
    if isinstance(replacement, Instruction):
        return [(instruction, replacement)]
    if not instruction.shape.is_tuple:
        return [(instruction, replacement[0])]
    elements = instruction.users
    return [(e, replacement[e.op.index]) for e in elements if isinstance(e.op, GetTupleElem)]


def rebuild(
    build: Builder, instruction: Instruction, *inputs: Instruction, op: Operator | None = None
) -> Instruction:
    """Another instruction's operator, or `op`, on new inputs. It keeps that one's origin."""
    rebuilt = build(op or instruction.op, *inputs, modules=instruction.modules)
    rebuilt.origin = instruction.origin or rebuilt.origin
    return rebuilt

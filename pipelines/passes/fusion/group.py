"""A set of instructions that is to become one `mlir_op`, and the sweep that grows such sets."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from dotfuse.dialects.dims import typical
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.nested import MlirOp
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose
from dotfuse.pipelines.passes.fusion.criteria import (
    generator_of,
    is_free,
    is_load,
    is_pointwise,
    loads_directly,
    steps_of,
)
from dotfuse.pipelines.passes.matching import view_chain

MAX_BINDINGS = 16
"""The most inputs and results, together, of one `mlir_op`."""
MAX_STEPS = 128
"""The most operators in one `mlir_op`, apart from the views and scalars that its inputs need."""

_MAX_PATHS = 4
_FEW_STEPS = 4
_FEW_ELEMENTS = 1 << 16

Path: TypeAlias = tuple[Instruction, ...]
"""The operators that change the index at which a group reads a value."""


@dataclass(eq=False)
class Group:
    """Grows forward by `add`, is settled by `choose_results`, then grows back by `absorb`."""

    root: Instruction
    index: int = 0
    reserved: int = 0
    """Bindings kept for the operands of a dot, convolution, attention or pooling."""
    members: dict[Instruction, int] = field(default_factory=dict)
    """For each member, how many of its users are not members."""
    inputs: set[Instruction] = field(default_factory=set)
    results: list[Instruction] = field(default_factory=list)
    copies: set[Instruction] = field(default_factory=set)
    """Members that also stay outside, for their other users."""
    steps: int = 0

    def has_room(self, candidate: Instruction) -> bool:
        """Whether the limits hold even if every value with a user outside has to be a result."""
        read = set(candidate.inputs)
        inputs = len(self.inputs | read.difference(self.members))
        stored = 1 + sum(waiting > (member in read) for member, waiting in self.members.items())
        fits = self.reserved + inputs + stored <= MAX_BINDINGS
        return fits and self.steps + len(steps_of(candidate)) <= MAX_STEPS

    def add(self, member: Instruction) -> None:
        self.members[member] = member.user_count
        self.steps += len(steps_of(member))
        for value in set(self._reads(member)):
            if value in self.members:
                self.members[value] -= 1
            else:
                self.inputs.add(value)

    def _reads(self, member: Instruction) -> tuple[Instruction, ...]:
        """A member's inputs. The operands of a root are bound apart from all else."""
        return () if member.op.has(Trait.ROOT) else member.inputs

    def choose_results(self) -> None:
        """Decides what is stored, and drops the last members if their readers do them better."""
        needed: set[Instruction] = set()
        for member in reversed(list(self.members)):
            readers = self._outside_readers(member)
            if readers and self._better_outside(member, readers, member in needed):
                self.copies.add(member)
            elif readers:
                self.results.insert(0, member)
                needed.add(member)
            if member in needed:
                needed.update(self._reads(member))
        self.members = {member: n for member, n in self.members.items() if member in needed}
        self.inputs = needed.difference(self.members)

    def _outside_readers(self, member: Instruction) -> list[Instruction]:
        return [user for user in member.users if user not in self.members or user in self.copies]

    def _better_outside(self, member: Instruction, readers: list[Instruction], used: bool) -> bool:
        if isinstance(member.op, MultiBroadcast):
            return True
        if isinstance(member.op, Reshape):
            return not isinstance(member.inputs[0].op, Transpose)
        if isinstance(member.op, Transpose):
            return all(_reads_through(reader, member) for reader in readers)
        if not is_pointwise(member) or not all(map(_computes_inputs, readers)):
            return False
        if is_load(member):
            return True
        unstored = [
            value
            for value in member.inputs
            if value in self.members and not any(map(self._is_stored, view_chain(value)))
        ]
        extra = sum(value.shape.bytes for value in unstored)
        return len(readers) == 1 and not used and typical(extra) < typical(member.shape.bytes)

    def _is_stored(self, value: Instruction) -> bool:
        return value in self.members and bool(self._outside_readers(value))

    def absorb(
        self,
        allows: Callable[[Instruction, set[Path]], bool],
        may_store: Callable[[Instruction], bool] = lambda _: False,
    ) -> None:
        """Draws in what computes the inputs, latest first.

        Views, scalars and iotas are copied in. Anything else needs `allows`, and must be a load or
        generated, or have no user left outside, or be one that `may_store` lets become a result.
        """
        readers: dict[Instruction, list[Instruction]] = {}
        paths: dict[Instruction, set[Path]] = {}
        pending: list[tuple[int, Instruction]] = []

        def offer(reader: Instruction, onward: set[Path]) -> None:
            for value in self.inputs.intersection(self._reads(reader)):
                if value not in readers:
                    readers[value], paths[value] = [], set()
                    heapq.heappush(pending, (-value.position, value))
                readers[value].append(reader)
                paths[value] |= onward

        for member in self.members:
            moves = member.op.has(Trait.VIEW | Trait.MOVES)
            offer(member, {(member,) if moves else ()})
        while pending:
            value = heapq.heappop(pending)[1]
            shared = value.user_count > sum(r not in self.copies for r in readers[value])
            if shared and _is_copied_anyway(value):
                continue
            free = is_free(value)
            if not free and not (allows(value, paths[value]) and _is_cheap(value, paths[value])):
                continue
            stored = shared and not (free or is_load(value) or generator_of(value))
            if stored and not (paths[value] == {()} and may_store(value)):
                continue
            inputs = self.inputs.union(value.inputs).difference(self.members, [value])
            bindings = self.reserved + len(inputs) + len(self.results) + stored
            steps = self.steps + len(steps_of(value)) * (1 if free else len(paths[value]))
            if bindings > MAX_BINDINGS or steps > MAX_STEPS * (2 if free else 1):
                continue
            self.inputs, self.steps, self.members[value] = inputs, steps, 0
            if stored:
                self.results.append(value)
            elif shared:
                self.copies.add(value)
            onward = paths[value]
            offer(value, onward if is_pointwise(value) else {(*path, value) for path in onward})


def _is_cheap(value: Instruction, paths: set[Path]) -> bool:
    """Whether computing a value at each place that reads it costs less than a dispatch."""
    if len(paths) > _MAX_PATHS:
        return False
    steps = steps_of(value)
    if len(steps) <= _FEW_STEPS and not any(x.op.has(Trait.TRANSCENDENTAL) for x in steps):
        return True
    reads = sum(
        max((typical(x.shape.elements) for x in path if _spreads(x)), default=0) for path in paths
    )
    return reads <= max(_FEW_ELEMENTS, 4 * typical(value.shape.elements))


def _spreads(step: Instruction) -> bool:
    return isinstance(step.op, MultiBroadcast) or step.op.has(Trait.MOVES)


def _is_copied_anyway(value: Instruction) -> bool:
    """Whether this is a transpose that some root cannot read in place."""
    return isinstance(value.op, Transpose) and any(
        (isinstance(user.op, MlirOp) or user.op.has(Trait.ROOT)) and not _reads_through(user, value)
        for user in value.users
    )


def _computes_inputs(reader: Instruction) -> bool:
    return is_pointwise(reader) or isinstance(reader.op, Reduce) or reader.op.has(Trait.MOVES)


def _reads_through(reader: Instruction, transpose: Instruction) -> bool:
    if reader.op.has(Trait.ROOT):
        return loads_directly(reader, [transpose, transpose.inputs[0]])
    return _computes_inputs(reader) or isinstance(reader.op, Slice | MultiBroadcast)


class Sweep:
    """Assigns instructions to groups in one pass, in order.

    Groups are numbered as they start, and a group only ever reads from lower numbers, so no cycle
    can form and none needs to be searched for.
    """

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.owner: dict[Instruction, Group] = {}
        self._latest: dict[Instruction, int] = {}
        """The highest number among the groups that a value depends on."""

    def visit(self, instruction: Instruction) -> Group | None:
        """Notes the next instruction. Gives the latest group it depends on, if it reads from it."""
        latest = max((self._latest[value] for value in instruction.dependencies), default=-1)
        self._latest[instruction] = latest
        if latest >= 0 and any(
            value in self.groups[latest].members for value in instruction.inputs
        ):
            return self.groups[latest]
        return None

    def is_ready(self, group: Group, instruction: Instruction) -> bool:
        """Whether every dependency is in the group, or can be computed before it."""
        needed = instruction.dependencies
        return all(x in group.members or self._latest[x] < group.index for x in needed)

    def start(
        self, root: Instruction, earlier: Iterable[Instruction] = (), reserved: int = 0
    ) -> None:
        self.groups.append(Group(root, len(self.groups), reserved))
        for member in (*earlier, root):
            self.join(self.groups[-1], member)

    def join(self, group: Group, instruction: Instruction) -> None:
        group.add(instruction)
        self.owner[instruction], self._latest[instruction] = group, group.index

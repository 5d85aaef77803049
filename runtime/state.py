"""A state whose tensors stay on a device, where each call updates them in place."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.ties import Carried, Lens, first_lens
from dotfuse.dialects.state import State
from dotfuse.runtime.memory import Region
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.signature import Specialization

_LEAST_ROOM = 256
"""The positions that a state with no capacity first has room for. Its room doubles from there."""


class Kinds:
    """Carried tensors that have the same shapes in every function are of one kind.

    A call then works out a few lengths, where a model may carry hundreds of tensors.
    """

    def __init__(self, functions: Sequence[Specialization]) -> None:
        keys = [
            tuple((x.before, x.after, x.axis) for x in versions)
            for versions in zip(*(function.state for function in functions), strict=True)
        ]
        distinct = list(dict.fromkeys(keys))
        self.of_tensor = list(map(distinct.index, keys))
        self._leaders = list(map(keys.index, distinct))

    def leaders(self, function: Specialization) -> list[Carried]:
        """One tensor of each kind."""
        return [function.state[position] for position in self._leaders]


class Storage:
    """A buffer for each tensor. Recordings that name these buffers last as long as it does."""

    def __init__(self, regions: Sequence[Region] = (), room: Sequence[int] = ()) -> None:
        self.regions, self.room = list(regions), list(room)
        """`room` is the bytes that a buffer of each kind has."""


class DeviceState(State):
    def __init__(self, function: Specialization, kinds: Kinds, capacity: int | None) -> None:
        super().__init__(function.state, capacity)
        self.kinds = kinds
        self._queue: Queue | None = None
        self._leaders = kinds.leaders(function)
        self._storage = Storage()
        self.lens: tuple[Lens, ...] | None = None
        """The lengths of each kind of tensor, or None while the state is empty."""

    @property
    def length(self) -> int:
        return self._length_of(self.lens) if self.lens else 0

    def reset(self) -> None:
        self.lens = None

    def lens_for(self, function: Specialization, given: Mapping[str, Lens]) -> Sequence[Lens]:
        """The lengths of each kind of tensor, as a call on inputs of these lengths begins."""
        leaders = self.kinds.leaders(function)
        return self.lens or first_lens(leaders, function.input_shapes, given, self._capacity)

    def prepare(self, queue: Queue, before: Sequence[Lens], after: Sequence[Lens]) -> Storage:
        """Makes room for a call. If that fails, the state is as it was."""
        if self._queue not in (None, queue):
            raise InputError("the state was used before this process was forked; make a new one")
        self._queue = queue
        self._check_room(self._length_of(after))
        held, room = self._bytes(before), self._storage.room
        needed = list(map(max, held, self._bytes(after)))
        if not room or any(size > own for size, own in zip(needed, room, strict=True)):
            self._storage = self._larger(queue, held, list(map(max, needed, self._ample(after))))
        if self.lens is None:
            for region in self._parts(self._storage, held):
                queue.upload([np.zeros(region.size, np.uint8)], [region])
        return self._storage

    def _cut(self, length: int) -> None:
        self.lens = tuple(
            tuple(length if axis == x.axis else n for axis, n in enumerate(lens))
            for x, lens in zip(self._leaders, self.lens or (), strict=True)
        )

    def _length_of(self, lens: Sequence[Lens]) -> int:
        pairs = zip(self._leaders, lens, strict=True)
        return max([own[x.axis] for x, own in pairs if x.axis is not None], default=0)

    def _bytes(self, lens: Sequence[Lens]) -> list[int]:
        pairs = zip(self._leaders, lens, strict=True)
        return [math.prod(own) * x.before.dtype.size for x, own in pairs]

    def _ample(self, lens: Sequence[Lens]) -> list[int]:
        """The bytes of each kind at the capacity, or else with room to double."""
        length = self._capacity or max(2 * self._length_of(lens), _LEAST_ROOM)
        return self._bytes(
            [
                tuple(length if axis == x.axis else n for axis, n in enumerate(own))
                for x, own in zip(self._leaders, lens, strict=True)
            ]
        )

    def _larger(self, queue: Queue, held: Sequence[int], room: Sequence[int]) -> Storage:
        if self.lens is None:
            self._storage = Storage()  # First, so that the old and the new never add up.
        take = queue.pool.take_for_good
        larger = Storage([take(room[kind]) for kind in self.kinds.of_tensor], room)
        if self.lens is not None:
            queue.copy(self._parts(self._storage, held), self._parts(larger, held))
        return larger

    def _parts(self, storage: Storage, sizes: Sequence[int]) -> list[Region]:
        pairs = zip(storage.regions, self.kinds.of_tensor, strict=True)
        return [region.part(0, sizes[kind]) for region, kind in pairs if sizes[kind]]

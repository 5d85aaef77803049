"""Global memory, LDS and scratch memory, each of which checks the addresses that it is given."""

import mmap
from functools import cache

import numpy as np

from tests.amd import Fault

MAX_ALLOCATIONS = 1 << 20


class Memory:
    def __init__(self, buffer):
        def items(size):
            return np.ndarray(max(len(buffer) - size + 1, 0), f"V{size}", buffer, strides=(1,))

        self.items = cache(items)
        """For a size, the array whose item `i` is the bytes from offset `i` on."""


class Arena(Memory):
    """Global memory. It starts with the list of allocations that hip.c keeps."""

    def __init__(self, descriptor):
        self._bytes = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        super().__init__(self._bytes)
        self._head = self._bytes[: 16 + 16 * MAX_ALLOCATIONS].view(np.int64)
        self._starts, self._ends = self._head[2:].reshape(2, -1)

    def at(self, address, size):
        offset = self.offsets(np.array([address]), size)[0]
        return self._bytes[offset : offset + size]

    def offsets(self, addresses, size, slack=0):
        base, count = self._head[:2]
        allocations = self._starts[:count].searchsorted(addresses, "right") - 1
        outside = addresses > self._ends[allocations] + (slack - size)
        if outside.any() or allocations.min(initial=0) < 0:
            first = np.argmax(outside)
            start, end = self._starts[allocations[first]], self._ends[allocations[first]]
            raise Fault(
                f"{size} bytes at offset {addresses[first] - start} are outside "
                f"an allocation of {end - start}"
            )
        return addresses - base


class Slices(Memory):
    """An equal slice for each owner: LDS for workgroups, or scratch memory for lanes."""

    def __init__(self, name, owners, size):
        super().__init__(np.full(owners * size + 1, 0xFF, np.uint8))
        self.name, self.size = name, size

    def offsets(self, owners, addresses, size):
        if (last := int(addresses.max(initial=0))) + size > self.size and addresses.size:
            raise Fault(f"{size} bytes at {last} are outside the {self.size} of {self.name}")
        return owners * self.size + addresses

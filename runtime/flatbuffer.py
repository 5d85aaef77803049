"""Just enough of FlatBuffers to read the kernels in a `.vmfb`."""

from __future__ import annotations

import struct

_HEADER_BYTES = 64


class Table:
    """Its fields are known by their position in IREE's schema."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._start = data, start
        layout = start - struct.unpack_from("<i", data, start)[0]
        (size,) = struct.unpack_from("<H", data, layout)
        self._offsets = dict(enumerate(struct.unpack_from(f"<{size // 2 - 2}H", data, layout + 4)))

    @staticmethod
    def root(executable: bytes) -> Table:
        """The root table of one of IREE's executables, which start with a header of their own."""
        return Table(executable, _follow(executable, _HEADER_BYTES))

    def words(self, field: int, count: int) -> tuple[int, ...]:
        if not (offset := self._offsets.get(field)):
            return (0,) * count
        return struct.unpack_from(f"<{count}I", self._data, self._start + offset)

    def word(self, field: int) -> int:
        return self.words(field, 1)[0]

    def position_of(self, field: int) -> int:
        """Where a field that is present lies in the data."""
        return self._start + int(self._offsets[field])

    def bytes_of(self, field: int, item_size: int = 1) -> bytes:
        """A string, or a vector of numbers."""
        first, length = self._vector(field)
        return self._data[first : first + length * item_size]

    def tables(self, field: int) -> list[Table]:
        first, length = self._vector(field)
        return [Table(self._data, _follow(self._data, first + 4 * i)) for i in range(length)]

    def _vector(self, field: int) -> tuple[int, int]:
        start = _follow(self._data, self.position_of(field))
        return start + 4, struct.unpack_from("<I", self._data, start)[0]


def _follow(data: bytes, position: int) -> int:
    return position + int(struct.unpack_from("<I", data, position)[0])

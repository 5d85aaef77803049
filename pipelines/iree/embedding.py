"""Putting the weights into a `.vmfb` that IREE wrote with one byte in their place.

IREE would copy them three times, and takes longer over that than over the rest of its last run.
The file is a ZIP archive with no compression. Its first member, the program, has a table of where
the others lie. As a script, this takes IREE's file, a file of weights, and the file to write.
"""

from __future__ import annotations

import struct
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from dotfuse.lowering.weights import Weights
from dotfuse.pipelines.iree.process import IreeError
from dotfuse.pipelines.planning.placing import EMBEDDED_NAME, WeightLayout
from dotfuse.runtime.flatbuffer import Table

MEMBER = f"{EMBEDDED_NAME}.bin"

_ALIGNMENT = 64
_HEADER_BYTES = 30
"""Before a member's name. They end in the lengths of the name and of the extra field after it."""
_PADDING_FIELD = 0xFECA
# Positions in IREE's schema: the program's table, and the offset and length in each of its rows.
_SEGMENTS, _OFFSET, _LENGTH = 9, 3, 4


def member_size(layout: WeightLayout) -> int:
    """0 if the weights go beside the file."""
    return max((x.size for x, _ in layout.places.values() if not x.external), default=0)


def member_pieces(weights: Weights, layout: WeightLayout) -> Iterator[bytes]:
    written = 0
    for key, (constant, offset) in layout.places.items():
        if not constant.external:
            yield bytes(offset - written)
            yield from weights.chunks(key)
            written = offset + weights.sizes[key]
    yield bytes(member_size(layout) - written)


def embed(code: Path, size: int, pieces: Iterable[bytes], path: Path) -> None:
    """Writes a copy of `code` with the pieces, of `size` bytes in all, as its weights."""
    data = code.read_bytes()
    with zipfile.ZipFile(code) as archive:
        members = {x.filename: (_start_of(x, data), x.file_size) for x in archive.infolist()}
    if MEMBER not in members:
        path.write_bytes(data)
        return
    (program, _), (place, _) = next(iter(members.values())), members[MEMBER]
    growth = _aligned(size)  # So each member after the weights keeps its alignment.
    data = _make_room(data, program, place, size, growth)
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, (start, length) in members.items():
            entry = zipfile.ZipInfo(name)
            header = file.tell() + _HEADER_BYTES + len(name.encode())
            gap = start + growth * (start > place) - header - 4
            entry.extra = struct.pack("<HH", _PADDING_FIELD, gap) + bytes(gap)
            with archive.open(entry, "w") as member:
                member.writelines(pieces if name == MEMBER else [data[start : start + length]])


def _make_room(data: bytes, program: int, place: int, size: int, growth: int) -> bytes:
    """Corrects the program's table. Its offsets count from the program's aligned end."""
    length, root = struct.unpack_from("<II", data, program)
    base, edited, found = _aligned(program + 4 + length), bytearray(data), False
    for segment in Table(data, program + 4 + root).tables(_SEGMENTS):
        offset = segment.word(_OFFSET)
        if base + offset > place:
            struct.pack_into("<Q", edited, segment.position_of(_OFFSET), offset + growth)
        elif (base + offset, segment.word(_LENGTH)) == (place, 1):
            struct.pack_into("<Q", edited, segment.position_of(_LENGTH), size)
            found = True
    if not found:
        raise IreeError("IREE wrote a .vmfb in which dotfuse cannot find the place for the weights")
    return bytes(edited)


def _start_of(entry: zipfile.ZipInfo, data: bytes) -> int:
    name = entry.header_offset + _HEADER_BYTES
    return name + int(sum(struct.unpack_from("<HH", data, name - 4)))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


if __name__ == "__main__":
    weightless, stored, output = map(Path, sys.argv[1:])
    embed(weightless, stored.stat().st_size, [stored.read_bytes()], output)

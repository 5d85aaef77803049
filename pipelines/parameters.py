"""Writing weights as an IREE parameter archive (`.irpa`, version 0).

IREE's own writer wants every weight in memory, and maps the whole file too. This one streams.
"""

from __future__ import annotations

import struct
from pathlib import Path

from dotfuse.lowering.weights import Weights

# Magic, version, own size, next header, flags, entries; then where entries, names and data lie.
_HEADER = struct.Struct("<4sHHQQQQ 2Q 2Q 2Q")
# Own size, kind, flags, where its name and metadata lie, its alignment, where its data lies.
_ENTRY = struct.Struct("<QIQ 2Q 2Q Q 2Q")
_DATA_ENTRY, _ALIGNMENT, _PAGE = 2, 64, 4096


def write_archive(path: Path, weights: Weights) -> None:
    entries, names, offsets, stored = bytearray(), bytearray(), {}, 0
    for key, size in weights.sizes.items():
        name = len(names), len(key)
        entry = _ENTRY.pack(_ENTRY.size, _DATA_ENTRY, 0, *name, 0, 0, _ALIGNMENT, stored, size)
        entries += entry.ljust(_round_up(_ENTRY.size, 16), b"\0")
        names += key.encode()
        offsets[key], stored = stored, _round_up(stored + size, _ALIGNMENT)
    entries_at = _round_up(_HEADER.size, 16)
    names_at = entries_at + len(entries)
    data_at = _round_up(names_at + len(names), _PAGE)
    segments = entries_at, len(entries), names_at, len(names), data_at, stored
    header = _HEADER.pack(b"IRPA", 0, 0, _HEADER.size, 0, 0, len(offsets), *segments)
    with path.open("wb") as file:
        file.write(header.ljust(entries_at, b"\0") + entries + names)
        for key, offset in offsets.items():
            file.seek(data_at + offset)
            file.writelines(weights.chunks(key))
        file.truncate(_round_up(data_at + stored, _PAGE))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

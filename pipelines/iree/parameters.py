"""Writing weights as an IREE parameter archive (`.irpa`, version 0).

IREE's own writer wants every weight in memory, and maps the whole file too. This one streams.
"""

from __future__ import annotations

import struct
import zlib
from pathlib import Path

from dotfuse.lowering.weights import Weights
from dotfuse.runtime.weights import METADATA_BYTES, metadata_for

# Magic, version, own size, next header, flags, entries; then where entries, names and data lie.
_HEADER = struct.Struct("<4sHHQQQQ 2Q 2Q 2Q")
# Own size, kind, flags, where its name and metadata lie, its alignment, where its data lies.
_ENTRY = struct.Struct("<QIQ 2Q 2Q Q 2Q")
_DATA_ENTRY, _ALIGNMENT, _PAGE = 2, 64, 4096


def write_archive(path: Path, weights: Weights) -> None:
    """Each weight's name is followed by its metadata, which is known once the weight is written."""
    sizes = weights.sizes
    entries_at, entry_bytes = _round_up(_HEADER.size, 16), _round_up(_ENTRY.size, 16)
    names_at = entries_at + entry_bytes * len(sizes)
    data_at = _round_up(names_at + sum(len(key) + METADATA_BYTES for key in sizes), _PAGE)
    entries, names, stored = bytearray(), bytearray(), 0
    with path.open("wb") as file:
        for key, size in sizes.items():
            file.seek(data_at + stored)
            checksum = 0
            for chunk in weights.chunks(key):
                file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
            labels = len(names), len(key), len(names) + len(key), METADATA_BYTES
            entry = _ENTRY.pack(_ENTRY.size, _DATA_ENTRY, 0, *labels, _ALIGNMENT, stored, size)
            entries += entry.ljust(entry_bytes, b"\0")
            names += key.encode() + metadata_for(checksum)
            stored = _round_up(stored + size, _ALIGNMENT)
        segments = entries_at, len(entries), names_at, len(names), data_at, stored
        header = _HEADER.pack(b"IRPA", 0, 0, _HEADER.size, 0, 0, len(sizes), *segments)
        file.seek(0)
        file.write(header.ljust(entries_at, b"\0") + entries + names)
        file.truncate(_round_up(data_at + stored, _PAGE))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

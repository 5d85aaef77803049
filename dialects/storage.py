"""A saved program: a header, its text form, then its weights, which are mapped and not read.

The header holds the magic bytes, the format's version, the text's CRC-32, and the lengths of the
text and of the whole file, all little-endian. Weights are row-major and aligned; the text gives
each one's offset from the first.
"""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike, open_atomically
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.printer import Printer, format_operator
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.structure import operator_key
from dotfuse.dialects.text.attributes import read_operator
from dotfuse.dialects.text.parser import parse_module
from dotfuse.dialects.text.tokens import Line

MAGIC = b"\x93DOTFUSE"
VERSION = 1
_HEADER = struct.Struct("<8sIIQQ")
_ALIGNMENT = 64


def save_program(main: Module, path: PathLike) -> None:
    with open_atomically(path) as file:
        write_program(main, file)


def load_program(path: PathLike) -> Module:
    name = os.fspath(path)
    try:
        with Path(path).open("rb") as file:
            empty = not os.fstat(file.fileno()).st_size
            data = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    return read_program(data, name)


def write_program(main: Module, file: BinaryIO) -> None:
    for module in main.walk():
        for instruction in module:
            _check_storable(instruction)
    weights: dict[int, tuple[int, Array]] = {}
    end = 0

    def place(weight: Array) -> str:
        nonlocal end
        if id(weight) not in weights:
            weights[id(weight)] = end, weight
            end = _aligned(end + weight.nbytes)
        return f"offset={weights[id(weight)][0]}"

    text = Printer(main, place, origins=True).text().encode()
    start = _aligned(_HEADER.size + len(text))
    header = _HEADER.pack(MAGIC, VERSION, zlib.crc32(text), len(text), start + end)
    file.write((header + text).ljust(start, b"\0"))
    for _, weight in weights.values():
        file.write(np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data)
        file.write(bytes(_aligned(weight.nbytes) - weight.nbytes))


def read_program(data: bytes | mmap.mmap, name: str) -> Module:
    """The program's weights are views of `data`."""
    if len(data) < _HEADER.size or data[: len(MAGIC)] != MAGIC:
        raise InputError(f"{name} is not a saved dotfuse program; `Program.save` writes one")
    _, version, checksum, text_length, file_length = _HEADER.unpack_from(data)
    if version != VERSION:
        raise InputError(
            f"{name} has format version {version}, and this dotfuse reads version {VERSION}; "
            "upgrade dotfuse"
        )
    text = data[_HEADER.size : _HEADER.size + text_length]
    if (len(data), len(text), zlib.crc32(text)) != (file_length, text_length, checksum):
        raise InputError(f"{name} is truncated or damaged; save or copy it again")
    start = _aligned(_HEADER.size + text_length)

    def weight(offset: int, shape: Shape) -> Array:
        if offset < 0 or offset % _ALIGNMENT or start + offset + shape.bytes > len(data):
            raise InputError("its bytes are not in the file")
        flat = np.frombuffer(data, shape.dtype.numpy, shape.elements, start + offset)
        return flat.reshape(shape.lens)

    return parse_module(text.decode(errors="replace"), name, weight)


def _check_storable(instruction: Instruction) -> None:
    """Refuses now an operator that could not be loaded later."""
    op = instruction.op
    if isinstance(op, Literal | Parameter | Return):
        return
    try:
        line = Line(format_operator(op), "", 1)
        storable = operator_key(read_operator(line, line.name(), line.next)) == operator_key(op)
    except InputError:
        storable = False
    if not storable:
        raise InputError(
            f"cannot save {instruction.describe()}: it must be a registered operator whose "
            "attributes are numbers, names, types or lists. A compiled program is saved as a "
            ".vmfb, with `dotfuse.compile(program).save(path)`"
        )


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT

"""A saved program: a header, its text form, its weights, which are mapped, and a checksum.

The header holds the magic bytes, the format's version, the text's CRC-32, and the lengths of the
text and of the whole file, all little-endian. Weights are row-major and aligned; the text gives
each one's offset from the first. The file ends in the CRC-32 of all before it, which version 1
lacks.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike, open_atomically
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.copying import contiguous
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import dims_of
from dotfuse.dialects.ir.printer import Printer, format_operator
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.structure import operator_key
from dotfuse.dialects.mapping import MappedFile, check_files, crc32, files_of
from dotfuse.dialects.text.attributes import read_operator
from dotfuse.dialects.text.parser import parse_module
from dotfuse.dialects.text.tokens import Line

MAGIC = b"\x93DOTFUSE"
VERSION = 2
_HEADER = struct.Struct("<8sIIQQ")
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 64


def save_program(main: Module, path: PathLike) -> None:
    with open_atomically(path) as file:
        checksum = 0
        for piece in _pieces(main):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(_CHECKSUM.pack(checksum))
        check_files(files_of(main))


def load_program(path: PathLike) -> Module:
    """The program's weights are views of the file."""
    name = os.fspath(path)
    try:
        file = MappedFile(path)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    except EOFError as error:
        raise _not_a_program(name) from error
    text = _checked_text(file, name)
    weights = file.array()[_aligned(_HEADER.size + len(text)) :]

    def weight(offset: int, shape: Shape) -> Array:
        if offset < 0 or offset % _ALIGNMENT or offset + shape.bytes > weights.size:
            raise InputError("its bytes are not in the file")
        return weights[offset : offset + shape.bytes].view(shape.dtype.numpy).reshape(shape.lens)

    return parse_module(text.decode(errors="replace"), name, weight)


def _pieces(main: Module) -> Iterator[bytes | memoryview]:
    """All of the file but its last checksum."""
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
    header = _HEADER.pack(MAGIC, VERSION, zlib.crc32(text), len(text), start + end + _CHECKSUM.size)
    yield (header + text).ljust(start, b"\0")
    for _, weight in weights.values():
        yield contiguous(weight).reshape(-1).view(np.uint8).data
        yield bytes(_aligned(weight.nbytes) - weight.nbytes)


def _checked_text(file: MappedFile, name: str) -> bytes:
    """The text form, once all that the file's version allows has been checked."""
    if len(file) < _HEADER.size or file[: len(MAGIC)] != MAGIC:
        raise _not_a_program(name)
    _, version, checksum, text_length, file_length = _HEADER.unpack_from(file)
    if version not in (1, VERSION):
        raise InputError(
            f"{name} has format version {version}, and this dotfuse reads versions up to "
            f"{VERSION}; upgrade dotfuse"
        )
    text = file[_HEADER.size : _HEADER.size + text_length]
    whole = (len(file), len(text), zlib.crc32(text)) == (file_length, text_length, checksum)
    if whole and version > 1:
        covered = len(file) - _CHECKSUM.size
        whole = _CHECKSUM.pack(crc32(file.pieces(0, covered))) == file[covered:]
    if not whole:
        raise InputError(f"{name} is truncated or damaged; save or copy it again")
    return text


def _not_a_program(name: str) -> InputError:
    return InputError(f"{name} is not a saved dotfuse program; `Program.save` writes one")


def _check_storable(instruction: Instruction) -> None:
    """Refuses now an operator that could not be loaded later."""
    op = instruction.op
    if isinstance(op, Literal | Parameter | Return):
        return
    try:
        line = Line(format_operator(op), "", 1, {dim.name: dim for dim in dims_of(op)})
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

"""A code object: an ELF file with the code, the descriptor and the metadata of each kernel."""

import io
import struct
from dataclasses import dataclass

import numpy as np

from tests.amd import Fault
from tests.amd.decoding import disassemble, generation_of
from tests.amd.instructions import step_of

_PROGRAM_BITS, _RELOCATIONS, _NOTE, _DYNAMIC_SYMBOLS = 1, 4, 7, 11
_LONGEST_INSTRUCTION = 20


class CodeObject:
    def __init__(self, elf, chip, arena, address):
        self.elf, self.chip, self.address = elf, chip, address
        [table], [count] = struct.unpack_from("Q", elf, 40), struct.unpack_from("H", elf, 60)
        sections = [struct.unpack_from("4xI8xQQQI", elf, table + 64 * i) for i in range(count)]
        self.image = bytearray(max(start + size for _, start, _, size, _ in sections))
        for kind, start, offset, size, link in sections:
            content = elf[offset : offset + size]
            if kind == _PROGRAM_BITS and start:
                self.image[start : start + size] = content
            elif kind == _NOTE:
                self.metadata = _unpack(io.BytesIO(content[20:]))
            elif kind == _DYNAMIC_SYMBOLS:
                names = sections[link][2]
                self.symbols = {
                    elf[names + name : elf.index(0, names + name)].decode(): value
                    for name, value in struct.iter_unpack("I4xQ8x", content)
                }
            elif kind == _RELOCATIONS:
                raise Fault("the emulator does not apply relocations")
        if (target := self.metadata["amdhsa.target"]).split(":")[0].split("-")[-1] != chip:
            raise Fault(f"code for {target} was loaded on {chip}")
        arena.at(address, len(self.image))[:] = np.frombuffer(self.image, np.uint8)

    def kernel(self, name):
        [metadata] = (found for found in self.metadata["amdhsa.kernels"] if found[".name"] == name)
        at = self.symbols[metadata[".symbol"]]
        lds, scratch, entry, *settings = struct.unpack_from("II8xq20xIIIHH", self.image, at)
        return Kernel(self, metadata, lds, scratch, self.address + at + entry, *settings)


@dataclass
class Kernel:
    """The fields from `lds` on are those of the kernel's descriptor."""

    module: CodeObject
    metadata: dict
    lds: int
    scratch: int
    entry: int
    rsrc3: int
    rsrc1: int
    rsrc2: int
    properties: int
    preload: int

    def __post_init__(self):
        self.name, self.chip = self.metadata[".name"], self.module.chip
        self.generation = generation_of(self.chip)
        self.lanes = 32 if self.properties >> 10 & 1 else 64
        self.float_mode = self.rsrc1 >> 12 & 0xFF
        self.arguments = self.metadata.get(".args", [])
        self.steps = {}

    @property
    def explicit_arguments(self):
        """The offset and the size of each argument that the caller gives."""
        given = (x for x in self.arguments if not x[".value_kind"].startswith("hidden"))
        return [(x[".offset"], x[".size"]) for x in given]

    def text_at(self, address):
        """The text and the size of an instruction."""
        at = address - self.module.address
        code = bytes(self.module.image[at : at + _LONGEST_INSTRUCTION])
        return disassemble(code, self.chip, self.lanes)

    def decode(self, address):
        """The function that executes an instruction, and the address of the next one."""
        text, size = self.text_at(address)
        self.steps[address] = step_of(text, self.chip, self.lanes), address + size
        return self.steps[address]


def _unpack(stream):
    """Reads the part of MessagePack that the metadata uses."""

    def number(size):
        return int.from_bytes(stream.read(size), "big")

    tag = number(1)
    if tag < 0x80 or 0xCC <= tag <= 0xCF:
        return tag if tag < 0x80 else number(1 << tag - 0xCC)
    if tag in (0xC2, 0xC3):
        return tag == 0xC3
    if tag < 0x90 or tag == 0xDE:
        return {
            _unpack(stream): _unpack(stream) for _ in range(tag & 15 if tag < 0x90 else number(2))
        }
    if tag < 0xA0 or tag == 0xDC:
        return [_unpack(stream) for _ in range(tag & 15 if tag < 0xA0 else number(2))]
    if tag < 0xC0 or tag in (0xD9, 0xDA):
        return stream.read(tag & 31 if tag < 0xC0 else number(tag - 0xD8)).decode()
    raise Fault(f"the metadata has the unknown tag {tag:#x}")

"""Machine code to instructions, by way of the text that LLVM's disassembler gives."""

import ctypes
import os
import re
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.amd import Fault

VCC, TTMP, M0, EXEC, SCC = 106, 108, 124, 126, 128
"""Places among the scalar registers."""

_NAMED = {"vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1)}
_NAMED |= {"exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1), "src_scc": (SCC, 1)}
_LIBRARY = "libLLVM.so.23.1"


@dataclass(frozen=True)
class Operand:
    file: str
    """`v`, `a` or `s` for registers, `number`, or `null` for one that is absent."""
    first: int = 0
    count: int = 1
    number: int | float = 0
    part: str = ""
    """A part of a register: `l` or `h` for a half, or one of SDWA's, such as `BYTE_1`."""
    padded: bool = False
    """Whether writing the part clears the rest of the register."""
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


@dataclass
class Instruction:
    name: str
    encoding: str
    """`e32`, `e64`, `dpp` or `sdwa`, or nothing if the instruction has only one form."""
    operands: list[Operand]
    modifiers: dict
    """Whatever implements a modifier removes it, and one that is left over is a fault."""
    chip: str
    lanes: int

    @property
    def generation(self):
        return generation_of(self.chip)


def find_llvm():
    """The path of LLVM's library: $DOTFUSE_LLVM, or the one that conda-forge's lavapipe brings."""
    if chosen := os.environ.get("DOTFUSE_LLVM"):
        return Path(chosen) if Path(chosen).exists() else None
    prefixes = Path(os.environ.get("VK_DRIVER_FILES", "")).parents
    return next((path for p in prefixes if (path := p / "lib" / _LIBRARY).exists()), None)


@cache
def _llvm():
    llvm = ctypes.CDLL(str(find_llvm()))
    for part in ("TargetInfo", "Target", "TargetMC", "Disassembler"):
        getattr(llvm, f"LLVMInitializeAMDGPU{part}")()
    create, decode = llvm.LLVMCreateDisasmCPUFeatures, llvm.LLVMDisasmInstruction
    create.restype, create.argtypes = c_void_p, [c_char_p] * 3 + [c_void_p, c_int] + [c_void_p] * 2
    decode.restype = c_size_t
    decode.argtypes = [c_void_p, c_char_p, c_uint64, c_uint64, c_char_p, c_size_t]
    return create, decode


@cache
def _disassembler(chip, lanes):
    features = f"+wavefrontsize{lanes}" + ",+real-true16" * (generation_of(chip) >= 11)
    return _llvm()[0](b"amdgcn-amd-amdhsa", chip.encode(), features.encode(), None, 0, None, None)


def generation_of(chip):
    """9 for CDNA, and 10, 11 or 12 for RDNA 2, 3 or 4."""
    return int(chip[3:-2])


def disassemble(code, chip, lanes):
    """The text and the size of the instruction that `code` starts with."""
    text = ctypes.create_string_buffer(512)
    size = _llvm()[1](_disassembler(chip, lanes), code, len(code), 0, text, len(text))
    if not size:
        raise Fault(f"LLVM cannot decode {code[:8].hex()}")
    return text.value.decode().strip(), size


def parse(text, chip, lanes):
    mnemonic, *words = re.findall(r"(?:\[.*?\]|\(.*?\)|[^\s,])+", text)
    name, encoding = re.fullmatch(r"(.*?)(?:_e64)??(?:_(e32|e64|dpp|sdwa))?", mnemonic).groups("")
    operands, modifiers = [], {}
    for word in words:
        if operand := _operand(word):
            operands.append(operand)
        else:
            key, _, value = word.partition(":")
            modifiers[key] = _value(value)
    return Instruction(name, encoding, operands, modifiers, chip, lanes)


def _value(text):
    if text.startswith("["):
        return [_value(item) for item in text[1:-1].split(",")]
    return int(text, 0) if re.fullmatch(r"-?\d\w*", text) else text or True


def _operand(word):
    marks = {}
    for mark, pattern in (
        ("negated", r"neg\((.*)\)|-([^\d].*)"),
        ("absolute", r"\|(.*)\|"),
        ("sign_extended", r"sext\((.*)\)"),
        ("", r"lit\((.*)\)"),
    ):
        if found := re.fullmatch(pattern, word):
            word = found[found.lastindex]
            marks |= {mark: True} if mark else {}
    if found := re.fullmatch(r"([vas]|ttmp)\[?(\d+)(?::(\d+)\])?(?:\.([lh]))?", word):
        file, first, last, part = found.groups("")
        count = int(last or first) - int(first) + 1
        if file == "ttmp":
            return Operand("s", TTMP + int(first), count, **marks)
        return Operand(file, int(first), count, part=part, **marks)
    if word in _NAMED:
        return Operand("s", *_NAMED[word], **marks)
    if word in ("null", "off"):
        return Operand("null")
    if re.fullmatch(r"-?\d[\w.]*", word):
        return Operand("number", number=float(word) if "." in word else int(word, 0), **marks)
    return None

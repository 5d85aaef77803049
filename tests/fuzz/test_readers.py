"""Damaged text and saved programs are read, or refused with an InputError: nothing else."""

import random
import re
import struct
import zlib
from contextlib import suppress

import pytest

import dotfuse as df
from dotfuse.dialects.program import format_program
from tests.fuzz.rules import case_of
from tests.ir.test_text import CANONICAL

PIECES = [
    *'{}[](),=:@#"\\\n\r\0 -.é',
    *("->", "...", "-1", "0", "1", "2", "33", "1e999", "0.5", "nan", "9" * 30, "9" * 5000, "{}"),
    *("null", "true", "module", "bypass", "from", "main", "@return", "@param", "@literal", "@0"),
    *("tuple", "bool", "i4", "f64", "seed=1", "offset=64", "offset=-64", "dot", "loop", "if"),
]


def mutate(text, draw):
    words = re.findall(r"\w+|\W", text)
    for _ in range(draw.choice((1, 1, 2, 4))):
        at = draw.randrange(len(words))
        alike = [word for word in words if word.isdigit() == words[at].isdigit()]
        words[at] = draw.choice(("", draw.choice(PIECES), draw.choice(PIECES), draw.choice(alike)))
    return "".join(words)


def check_text(seed, attempts, folder):
    draw = random.Random(seed)
    text = format_program(case_of(seed).program) if seed % 4 else CANONICAL
    text = text.replace("...", "seed=1")
    text = re.sub(r"\) -> .*", ")", text) if seed % 2 else text
    for _ in range(attempts):
        try:
            program = df.parse_text(mutate(text, draw))
        except df.InputError as error:
            assert re.match(r"line \d+, column \d+: ", str(error))
        else:
            assert df.parse_text(format_program(program, full=True)) == program


def check_saved(seed, attempts, folder):
    draw, path = random.Random(seed), folder / "saved.dfp"
    case_of(seed).program.save(path)
    data = path.read_bytes()
    [length] = struct.unpack_from("<Q", data, 16)
    for _ in range(attempts):
        flipped = bytearray(data[: draw.choice((len(data), draw.randrange(1, len(data))))])
        flipped[draw.randrange(len(flipped))] ^= 1 << draw.randrange(8)
        path.write_bytes(flipped)
        with pytest.raises(df.InputError):
            df.Program.load(path)
        text = mutate(data[32 : 32 + length].decode(), draw).encode()
        header = data[:12] + struct.pack(
            "<IQQ", zlib.crc32(text), len(text), len(data) - length + len(text)
        )
        content = header + text + data[32 + length : -4]
        path.write_bytes(content + struct.pack("<I", zlib.crc32(content)))
        with suppress(df.InputError):
            assert df.Program.load(path).validate() is None


@pytest.mark.parametrize("check", [check_text, check_saved])
def test_some_damaged_programs(check, tmp_path):
    for seed in range(20):
        check(seed, 20, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_text, check_saved])
def test_many_damaged_programs(check, tmp_path):
    for seed in range(20, 320):
        check(seed, 50, tmp_path)

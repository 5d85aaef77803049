"""Saved programs, and writing files whole."""

import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import dotfuse as df
from dotfuse import Shape
from dotfuse.dialects.files import open_atomically, write_atomically
from dotfuse.dialects.ir.copying import contiguous
from dotfuse.dialects.program import format_program
from dotfuse.dialects.seeded import generate_argument
from tests.ir.test_text import CANONICAL, TENSOR_TYPES, holding

VERSION_1 = Path(__file__).parent / "data" / "version1.dfp"


def test_a_file_of_version_1_opens():
    program = df.Program.load(VERSION_1)
    [y] = program.eval({"x": np.ones((1, 10), np.float32)})
    assert y.tolist() == [list(range(360, 440, 10))]
    assert program.get_output_names() == ["y"]
    assert program.get_main_module().results[0].origin == ("/layer/MatMul",)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_weights_are_read(version):
    main = df.Program.load(VERSION_1.with_name(f"weights-v{version}.dfp")).get_main_module()
    weights = [found.literal for found in main if found.literal is not None]
    for seed, (weight, dtype) in enumerate(zip(weights, ("f32", "f16", "i8"), strict=True), 1):
        assert np.array_equal(weight, df.generate_literal(df.Shape(dtype, (96,)), seed))


def test_a_flipped_bit_in_any_byte_is_refused(tmp_path):
    data = VERSION_1.with_name("weights-v2.dfp").read_bytes()
    for position in range(len(data)):
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        (tmp_path / "p.dfp").write_bytes(flipped)
        with pytest.raises(df.InputError, match=r"p\.dfp"):
            df.Program.load(tmp_path / "p.dfp")


def test_modules_names_and_origins_are_kept(tmp_path):
    program = df.parse_text(CANONICAL)
    program.save(tmp_path / "p.dfp")
    loaded = df.Program.load(tmp_path / "p.dfp")
    assert loaded == program
    assert format_program(loaded, origins=True) == format_program(program, origins=True)


@pytest.mark.parametrize("dtype", TENSOR_TYPES, ids=str)
def test_weights_of_any_type_and_strides_are_kept(dtype, tmp_path):
    program = holding(df.generate_literal(df.Shape(dtype, (9, 11), (1, 16))))
    program.get_main_module().add_literal(df.generate_literal(df.Shape(dtype, (67,)), 1))
    program.save(tmp_path / "p.dfp")
    assert df.Program.load(tmp_path / "p.dfp") == program


def test_weights_are_mapped_and_outlive_saving_over_their_file(tmp_path):
    weights = np.arange(100_000, dtype=np.float32)
    holding(weights).save(tmp_path / "p.dfp")
    loaded = df.Program.load(tmp_path / "p.dfp")
    memory = loaded.get_main_module().last.literal
    while isinstance(memory, np.ndarray):
        memory = memory.base
    assert isinstance(memory.obj, mmap.mmap)
    holding(-weights).save(tmp_path / "p.dfp")
    assert np.array_equal(loaded.eval()[0], weights)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a saved dotfuse program"),
        (lambda data: data[:-1], "is truncated or damaged"),
        (lambda data: data.replace(b"dot", b"add"), "is truncated or damaged"),
        (lambda data: data[:8] + b"\3" + data[9:], "has format version 3.*upgrade dotfuse"),
    ],
)
def test_a_damaged_file_is_refused_by_name(damage, message, tmp_path):
    (tmp_path / "p.dfp").write_bytes(damage(VERSION_1.read_bytes()))
    with pytest.raises(df.InputError, match=f"p.dfp {message}"):
        df.Program.load(tmp_path / "p.dfp")


def test_an_operator_that_could_not_be_loaded_is_not_saved(tmp_path):
    @dataclass(frozen=True)
    class Callback(df.Operator, name="test.callback"):
        function: object

        def infer(self):
            return df.Shape("f32")

    program = df.Program()
    program.get_main_module().add_instruction(Callback(print))
    with pytest.raises(df.InputError, match=r"cannot save test\.callback"):
        program.save(tmp_path / "p.dfp")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), df.InputError)],
)
def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(failure, raised, tmp_path):
    write_atomically(tmp_path / "out", "old")
    with pytest.raises(raised), open_atomically(tmp_path / "out") as file:
        file.write(b"new")
        raise failure
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write_atomically(tmp_path / "link", b"data")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"data"


@pytest.mark.parametrize("dtype", ["f16", "u4", "f32"])
def test_a_transposed_weight_is_copied_in_tiles(dtype):
    array = np.moveaxis(generate_argument(Shape(dtype, [300, 9, 31]), seed=0), 0, -1)
    copied = contiguous(array)
    assert copied.flags.c_contiguous and copied.dtype == array.dtype
    np.testing.assert_array_equal(copied, array)

"""The cache, and the reproducible builds that it relies on."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.cache import Cache, cache_key
from tests.support import slow

CPU = ARCHITECTURES["x86-64-v3"]


def scaled(weight=2, length=3, op="mul"):
    return df.parse_text(f"""
        x = @param:x -> f32[{length}]
        w = @literal{{{weight}}} -> f32[{length}]
        y = {op}(x, w)
        @return(y)""")


def compiles(cache):
    """Whether IREE had to run. The result is right either way."""
    phases = []
    executable = df.compile(scaled(), "cpu", cache=cache, progress=phases.append)
    assert executable.run({"x": [1, 2, 3]})[0].tolist() == [2, 4, 6]
    return "generating code" in phases


def put(cache, letter, size):
    return cache.add(letter * 64, lambda path: path.write_bytes(bytes(size)), lambda path: True)


def holds(cache, letter):
    return bool(cache.find(letter * 64, lambda path: True))


def test_a_second_compile_is_found_and_a_damaged_entry_is_rebuilt(tmp_path):
    cache = Cache(tmp_path)
    with ThreadPoolExecutor() as pool:
        assert any(pool.map(compiles, [cache, cache]))
    assert not compiles(cache)
    (file,) = tmp_path.glob("*/model.vmfb")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink()
    file.write_bytes(content)
    assert compiles(cache)
    assert not compiles(cache)


def test_a_size_of_zero_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.setenv("DOTFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("DOTFUSE_CACHE_MB", "0")
    assert compiles(True)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("DOTFUSE_CACHE_MB", "lots")
    with pytest.raises(df.InputError, match="DOTFUSE_CACHE_MB"):
        Cache.default()


def test_the_key_follows_all_that_a_build_depends_on():
    keys = [
        cache_key([scaled()], [CPU], [False, {}]),
        cache_key([scaled(weight=3)], [CPU], [False, {}]),
        cache_key([scaled(length=4)], [CPU], [False, {}]),
        cache_key([scaled(op="add")], [CPU], [False, {}]),
        cache_key([scaled(), scaled(length=4)], [CPU], [False, {}]),
        cache_key([scaled()], [replace(CPU, features=frozenset({"sse2"}))], [False, {}]),
        cache_key([scaled()], [CPU], [True, {}]),
        cache_key([scaled()], [CPU], [False, {"dot": {"rows": 4}}]),
    ]
    assert len(set(keys)) == len(keys)
    assert keys[0] == cache_key([scaled()], [CPU], [False, {}])


def test_a_users_operator_is_never_cached():
    @dataclass(frozen=True)
    class Changing(df.Operator, name="changing"):
        def infer(self):
            return df.Shape("f32")

    program = df.Program()
    program.get_main_module().add_instruction(Changing())
    assert cache_key([program], [CPU], None) is None


def test_the_entry_used_longest_ago_goes_first(tmp_path):
    cache = Cache(tmp_path, limit=2500)
    for age, letter in enumerate("ab"):
        put(cache, letter, 1000)
        os.utime(tmp_path / (letter * 64), (age, age))
    assert holds(cache, "a")
    assert put(cache, "c", 1000) and put(cache, "d", 5000)
    assert [holds(cache, letter) for letter in "abcd"] == [True, False, True, False]
    assert 2000 <= cache.size() <= 2500


def test_clearing_removes_only_entries(tmp_path):
    put(cache := Cache(tmp_path), "a", 10)
    (other := tmp_path / "photos").mkdir()
    cache.clear()
    assert list(tmp_path.iterdir()) == [other]


def test_an_interrupted_build_leaves_no_entry(tmp_path):
    def write(path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Cache(tmp_path).add("a" * 64, write, print)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot write the cache in .*cache: Not a directory"):
        assert put(Cache(tmp_path / "file" / "cache"), "a", 10)


def test_a_full_disk_is_a_warning_and_leaves_nothing(tmp_path, monkeypatch):
    def fill(source, target):
        target.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("shutil.copyfile", fill)
    with pytest.warns(UserWarning, match="cannot write the cache in .*: No space left"):
        assert compiles(Cache(tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arch", ["x86-64-v3", *map(slow, ["ampere", "gfx942", "sm_80"])])
def test_builds_are_reproducible(arch, tmp_path):
    program = df.Program()
    build = df.Builder(main := program.get_main_module())
    x = main.add_parameter("x", df.Shape("f32", (8, 8)))
    build("prefix_scan_sum", build("exp", build("dot", x, build.literal(np.tri(8, dtype="f4")))))
    for name in "ab":
        df.compile(program, arch=arch, cache=False).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_a_hit_does_not_load_mlir():
    script = (
        "import sys, dotfuse as df;"
        "df.compile(df.parse_text('x = @param:x -> f32[3]\\ny = abs(x)'), 'cpu');"
        "print('iree.compiler' in sys.modules)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert [run.strip() for run in runs] == ["True", "False"]

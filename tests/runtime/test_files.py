"""Saving and loading, and files that must be refused."""

import dataclasses
import os
import pickle
import platform
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dotfuse as df
from dotfuse import InputError
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.cache import Cache
from dotfuse.pipelines.settings import Settings
from dotfuse.pipelines.targets import DeviceTarget
from dotfuse.runtime import archive, devices, timing
from dotfuse.runtime.executable import load
from tests.runtime.programs import (
    assert_layers_right,
    compiled_layers,
    layer_inputs,
    layers,
    run_in_stock_iree,
)


@pytest.fixture
def saved(tmp_path):
    compiled_layers("cpu").save(path := tmp_path / "a model 模型.vmfb")
    return path


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_saved_file_runs_after_it_is_gone(saved, threads):
    saved.chmod(0o444)
    executable = load(saved, threads=threads)
    saved.unlink()
    assert executable.signature == compiled_layers("cpu").signature
    assert_layers_right(executable.run(layer_inputs()), layer_inputs())


def test_saving_over_its_own_file(saved):
    executable, before = load(saved), saved.read_bytes()
    executable.save(saved)
    assert saved.read_bytes() == before
    assert_layers_right(executable.run(layer_inputs()), layer_inputs())


def test_a_large_file_in_use_is_cached_replaced_and_deleted(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    program = df.parse_text(
        "x = @param:x -> f32[99999]\nw = @literal{seed=1} -> f32[99999]\ny = add(x, w)"
    )
    cache, path = Cache(tmp_path / "cache"), tmp_path / "model.vmfb"
    (compiled := df.compile(program, "cpu", cache=cache)).save(path)
    (loaded := load(path)).save(path)
    assert cache.size() == path.stat().st_size > 399_996
    path.unlink()
    cache.clear()
    assert [x for x in tmp_path.rglob("*") if x.is_file()] == []
    inputs = df.generate_inputs(program)
    for executable in (compiled, loaded):
        np.testing.assert_array_equal(executable.run(inputs), program.eval(inputs))


def assert_apart_right(executable):
    """The stored `apart` models give the greater of each input and a seeded weight."""
    shapes = executable.get_parameter_shapes()
    inputs = {name: df.generate_argument(shape) for name, shape in shapes.items()}
    for seed, (name, got) in enumerate(zip(shapes, executable.run(inputs), strict=True), 1):
        weight = df.generate_literal(shapes[name], seed)
        np.testing.assert_array_equal(got, np.maximum(inputs[name], weight))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored files are x86-64's")
@pytest.mark.parametrize("version", [1, 2])
def test_stored_weights_are_read_and_a_flipped_bit_is_refused_or_harmless(version, tmp_path):
    path = Path(shutil.copy(Path(__file__).with_name("apart-v1.vmfb"), tmp_path))
    data = Path(__file__).with_name(f"apart-v{version}.irpa").read_bytes()
    path.with_suffix(".irpa").write_bytes(data)
    assert_apart_right(load(path))
    refused = 0
    for position in (*range(0, 520, 3), *range(4096, 4800, 7)):  # The index, then the weights.
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        path.with_suffix(".irpa").write_bytes(flipped)
        try:
            assert_apart_right(load(path))
        except InputError as error:
            assert "apart-v1.irpa" in str(error)
            refused += 1
    assert refused > 150


def test_stock_iree_runs_main(target, tmp_path):
    inputs = layer_inputs()
    assert_layers_right(run_in_stock_iree(compiled_layers(target), inputs, tmp_path), inputs)


def test_stock_iree_gives_many_outputs(tmp_path):
    """Each has a block of its own."""
    lines = ["x0 = @param:x -> f32[8]", *(f"x{i + 1} = add(x{i}, x{i})" for i in range(40))]
    lines.append(f"@return({', '.join(f'x{i + 1}' for i in range(40))})")
    x = np.arange(8, dtype=np.float32)
    got = run_in_stock_iree(df.compile(df.parse_text("\n".join(lines)), "cpu"), {"x": x}, tmp_path)
    np.testing.assert_array_equal(got, [x * 2.0 ** (i + 1) for i in range(40)])


def test_equal_layers_share_the_function_that_records_them(target, tmp_path):
    """There are so many that IREE stores the table of their places as a member of the file."""
    lines = ["dim m[min=1,max=4]", "x0 = @param:x -> f32[m,8]"]
    for i in range(100):
        lines += [f"w{i} = @literal{{seed={i}}} -> f32[8,8]", f"d{i} = dot(x{i}, w{i})"]
        lines += [f"t{i} = tanh(d{i})", f"x{i + 1} = add(x{i}, t{i})"]
    program = df.parse_text("\n".join(lines))
    assert 1 <= df.read_stage(program, "hal", target).count("private @main.command") <= 4
    executable = df.compile(program, target)
    inputs = {"x": np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)}
    (got,) = run_in_stock_iree(executable, inputs, tmp_path)
    np.testing.assert_array_equal(got, executable.run(inputs)[0])


def test_running_needs_no_compiler_and_survives_a_fork(saved):
    code = """if True:
        import os, sys, dotfuse
        model = dotfuse.load(sys.argv[1], threads=2)
        call = lambda: model.run({"x": [[1] * 8] * 4, "ids": [0, 1, 2]})[0].tolist()
        first = call()
        if not os.fork():
            os._exit(call() != first)
        assert os.wait()[1] == 0
        print(*sys.modules)
    """
    loaded = set(python(code, saved).split())
    assert "iree.runtime" in loaded
    assert not loaded & {"iree.compiler", "onnx", "rich", "platformdirs", "dotfuse.pipelines"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"<!DOCTYPE html>", r"it is not a \.vmfb"),
        (lambda data: data[:10], "cut short"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data.replace(b'"picked"', b'"pocked"'), "damaged"),
    ],
)
def test_a_damaged_file_is_refused(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(InputError, match=f"a model .*{message}"):
        load(saved)


def test_any_changed_byte_is_refused_or_harmless(saved):
    data, chance = saved.read_bytes(), random.Random(0)
    ends = [*range(0, 140, 2), *range(len(data) - 420, len(data), 2)]
    refused = 0
    for position in ends + chance.sample(range(len(data)), 100):
        changed = bytearray(data)
        changed[position] ^= chance.randrange(1, 256)
        saved.unlink()
        saved.write_bytes(changed)
        try:
            outputs = load(saved, threads=1).run(layer_inputs())
        except InputError:
            refused += 1
        else:
            assert_layers_right(outputs, layer_inputs())
    assert refused > 100


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"absent\.vmfb: No such file"):
        load(tmp_path / "absent.vmfb")
    with pytest.raises(InputError, match="Is a directory"):
        load(tmp_path)


def test_another_iree_release_is_refused(saved, monkeypatch):
    monkeypatch.setattr(archive, "IREE_RELEASE", "9.9")
    with pytest.raises(InputError, match=r"compiled with IREE 3\.\d+, and the runtime here is 9.9"):
        load(saved)


def test_a_cpu_without_the_features_is_refused(saved):
    host = devices.best("cpu")
    feature = min(host.features)
    older = dataclasses.replace(host, features=host.features - {feature})
    with pytest.raises(InputError, match=f"a model .* lacks the features {feature}"):
        load(saved, device=older)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the architectures are x86-64's")
def test_the_first_architecture_that_fits_is_run():
    baseline = ARCHITECTURES["x86-64"]
    absent = dataclasses.replace(baseline, arch="x86-64-v4", features=frozenset({"xop"}))
    executable = df.compile(layers(), DeviceTarget(Settings((absent, baseline), portable=True)))
    assert_layers_right(executable.run(layer_inputs()), layer_inputs())


def test_a_missing_driver_is_a_device_error(tmp_path):
    df.compile(layers(), "vulkan", arch="rdna3").save(tmp_path / "model.vmfb")
    code = """if True:
        import sys, dotfuse
        try:
            dotfuse.load(sys.argv[1])
        except dotfuse.DeviceError as error:
            print(error)
    """
    said = python(code, tmp_path / "model.vmfb", VK_DRIVER_FILES=str(tmp_path / "none.json"))
    assert said.startswith("no vulkan device: ")
    assert "install" in said


def test_large_weights_go_beside_the_file(target, tmp_path, monkeypatch):
    monkeypatch.setattr("dotfuse.pipelines.planning.file.EMBEDDED_WEIGHTS_LIMIT", 0)
    path, weights = tmp_path / "model.vmfb", tmp_path / "model.irpa"
    program = df.Program()
    main, table = program.get_main_module(), np.arange(6000, dtype=np.float32).reshape(3, 2000)
    x = main.add_parameter("x", df.Shape.of(table))
    main.add_return([main.add_instruction(df.make_op("add"), x, main.add_literal(table))])
    df.compile(program, target, cache=False).save(path)

    executable = load(path)
    np.testing.assert_array_equal(executable.run({"x": table})[0], 2 * table)
    assert len(timing.dispatches(executable)) == 1

    whole = weights.read_bytes()
    (key,) = executable._archive.weights._offsets
    for wrong in (whole[: len(whole) // 2], whole.replace(key.encode(), b"x" * len(key)), b"junk"):
        weights.unlink()
        weights.write_bytes(wrong)
        with pytest.raises(InputError, match=r"model\.irpa does not hold the weights"):
            load(path)
    weights.write_bytes(whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:])
    with pytest.raises(InputError, match=r"model\.irpa is damaged"):
        load(path)
    weights.unlink()
    with pytest.raises(InputError, match=r"model\.irpa: No such file"):
        load(path)


def test_a_pickled_executable_holds_its_files_and_opens_a_device_when_called(tmp_path, monkeypatch):
    monkeypatch.setattr("dotfuse.dialects.mapping.LARGEST_READ", 0)  # As for a large model.
    path = Path(shutil.copy(Path(__file__).with_name("apart-v1.vmfb"), tmp_path))
    shutil.copy(Path(__file__).with_name("apart-v2.irpa"), path.with_suffix(".irpa"))
    pickled = pickle.dumps([load(path, threads=1), compiled_layers("cpu")])
    shutil.rmtree(tmp_path)
    apart, whole = pickle.loads(pickled)
    assert (apart._loaded, apart._threads) == (None, 1)
    assert_apart_right(apart)
    assert_layers_right(whole.run(layer_inputs()), layer_inputs())

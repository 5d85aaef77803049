"""The threads that run a plan on the CPU."""

import errno
import os
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse.runtime import opening
from dotfuse.runtime.cpu import library, probe
from dotfuse.runtime.cpu.runner import TeamRunner
from tests.kernels.test_products import weights
from tests.support import Cases, assert_close, require

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="teams are for Linux")


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """A file whose stages each read all of the one before, its inputs, and the right outputs."""
    cases = Cases()
    build, x = cases.build, cases.random("f32", 40, 96)
    for _ in range(4):
        left, right = (build("dot", y, weights(cases, "f32", 96, 96)) for y in (x, build("abs", x)))
        x = build("softmax", build("add", left, right), axis=0)
    cases.add("layers", x)
    cases.add("a subnormal product", build("mul", *[cases.given(np.float32([1e-20]))] * 2))
    path = tmp_path_factory.mktemp("team") / "layers.vmfb"
    df.compile(cases.program, "cpu", device=replace(require("cpu"), compute_units=8)).save(path)
    return path, cases.inputs, cases.program.eval(cases.inputs)[0]


@pytest.mark.parametrize("threads", [2, 3, 9])
def test_any_number_of_threads_gives_the_same_bits(layers, threads):
    path, inputs, want = layers
    alone, together = (df.load(path, threads=count) for count in (1, threads))
    assert isinstance(together._loaded._runner, TeamRunner)
    first, _ = alone.run(inputs)
    assert_close(first, want)
    for _ in range(100):
        np.testing.assert_array_equal(together.run(inputs)[0], first)


def test_idle_threads_sleep_and_are_not_waited_for(layers):
    path, inputs, want = layers
    executable = df.load(path, threads=3)
    executable.run(inputs)
    for _ in range(300):
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.001:
            break
    else:
        pytest.fail("the threads keep spinning")
    assert_close(executable.run(inputs)[0], want)


_ODD_THREADS = """
import os, sys, threading, numpy as np, dotfuse as df
import dotfuse.runtime.cpu.runner, dotfuse.runtime.executable  # Importing takes stack too.

def call():
    inputs = {"a": np.ones((192, 512), "f"), "b": np.ones((512, 512), "f")}
    for threads in (1, 3):
        executable = df.load(sys.argv[1], threads=threads)
        print(all((executable.run(inputs)[0] == 512).all() for _ in range(10)))

threading.stack_size(48 << 10 if os.uname().machine == "x86_64" else 128 << 10)
start = threading.Thread.start
threading.Thread.start = threading.Thread.run  # As under gevent, where none is a real thread.
start(threading.Thread(target=call))
"""


def test_kernels_do_not_depend_on_the_kind_of_threads_that_python_makes(tmp_path):
    text = "a = @param:a -> f32[192,512]\nb = @param:b -> f32[512,512]\nc = dot(a, b)"
    df.compile(df.parse_text(text), "cpu").save(path := tmp_path / "dot.vmfb")
    done = subprocess.run(
        [sys.executable, "-c", _ODD_THREADS, path], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True"]), done.stderr


def test_threads_that_cannot_start_leave_their_work_to_the_others(layers, monkeypatch):
    path, inputs, want = layers
    starts = iter([library.LIBC.pthread_create, lambda *_: errno.EAGAIN])
    monkeypatch.setattr(library.LIBC, "pthread_create", lambda *given: next(starts)(*given))
    monkeypatch.setattr(opening, "_shared", {})
    with pytest.warns(UserWarning, match=rf"only 2 of 5 threads .*{os.strerror(errno.EAGAIN)}"):
        executable = df.load(path, threads=5)
    assert_close(executable.run(inputs)[0], want)


def test_subnormals_are_flushed_in_kernels_and_not_in_the_caller(layers):
    path, inputs, _ = layers
    assert df.load(path, threads=1).run(inputs)[1] == 0
    assert np.float32(1e-20) * np.float32(1e-20) > 0


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "5000 100000"}, 1),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_a_container_counts_the_cores_that_it_has_time_for(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(probe, "_CGROUP", tmp_path)
    monkeypatch.setattr(probe.os, "sched_getaffinity", lambda pid: range(10**6, 10**6 + 8))
    assert probe.find()[0].device.compute_units == cores

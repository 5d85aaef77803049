"""Files that are written over while they are mapped, as `cp` does.

Each case runs in a process of its own, since the failure to fear is a SIGBUS.
"""

import sys

import numpy as np
import onnx
import pytest

import dotfuse as df
from tests.runtime.test_files import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's leases")

PRELUDE = """if True:
    import os, shutil, subprocess, sys, numpy as np, dotfuse as df
    folder, scratch = sys.argv[1:]
    os.chdir(shutil.copytree(folder, scratch, dirs_exist_ok=True))
    x = {"x": np.ones((1, 512), np.float32)}

    def session():
        opened = df.InferenceSession("model.onnx", target="ref")
        return lambda x: opened.run(None, x)

    OPEN = {
        "whole.vmfb": lambda: df.load("whole.vmfb").run,
        "apart.irpa": lambda: df.load("apart.vmfb").run,
        "model.dfp": lambda: df.Program.load("model.dfp").eval,
        "model.data": session,
    }

    def is_right(call):
        return (call(x)[0] == 512).all()

    def is_shared(name):
        return any(name in line and " r--s " in line for line in open("/proc/self/maps"))

    def refuses(name, call):
        try:
            call(x)
        except df.InputError as error:
            return f"{name} was written over while in use" in str(error)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One model in each format, with 1 MB of weights."""
    folder = tmp_path_factory.mktemp("formats")
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20]>
        model (float[1,512] x) => (float[1,512] y) { y = MatMul(x, w) }""")
    weight = 512 * np.eye(512, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.data")
    program = df.parse_onnx(folder / "model.onnx")
    program.save(folder / "model.dfp")
    df.compile(program, "cpu", cache=False).save(folder / "whole.vmfb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dotfuse.pipelines.planning.file.EMBEDDED_WEIGHTS_LIMIT", 0)
        df.compile(program, "cpu", cache=False).save(folder / "apart.vmfb")
    (folder / "other").write_bytes(b"another model")
    return folder


@pytest.fixture
def check(folder, tmp_path):
    return lambda code: python(PRELUDE + code, folder, tmp_path)


def test_results_are_kept_even_by_the_calls_under_way(check):
    check("""
    for name, opened in OPEN.items():
        call = opened()
        assert is_right(call) and is_shared(name)
        writer = subprocess.Popen(["cp", "other", name])
        while writer.poll() is None:
            assert is_right(call)
        assert open(name).read() == "another model" and is_right(call)
    """)


def test_a_file_that_cannot_be_leased_raises_from_then_on(check):
    check("""
    for name, opened in OPEN.items():
        with open(name, "r+b") as file:  # A file that is open for writing gets no lease.
            call = opened()
            assert is_right(call) and is_shared(name)
            file.truncate(0)
        assert refuses(name, call) and refuses(name, call)
    """)


def test_with_no_room_for_a_copy_it_raises(check):
    check("""
    import tempfile
    call, tempfile.tempdir = OPEN["whole.vmfb"](), "absent"
    shutil.copy("other", "whole.vmfb")
    assert refuses("whole.vmfb", call)
    """)


@pytest.mark.parametrize("leased", [True, False])
def test_renaming_and_deleting_are_harmless(check, leased):
    check(f"""
    for name, opened in OPEN.items():
        writer = {leased} or open(name, "r+b")
        call = opened()
        os.rename(name, name + ".old")
        os.replace(shutil.copy("other", "new"), name)
        os.unlink(name + ".old")
        assert is_right(call) and is_shared(name)
    """)


def test_forked_children_answer_for_themselves(check):
    check("""
    call, (ready, tell), (wait, go) = OPEN["whole.vmfb"](), os.pipe(), os.pipe()
    for has_called in (True, False):
        if not os.fork():
            assert not has_called or is_right(call)
            os.write(tell, b".")
            os.read(wait, 1)
            os._exit(not (is_right(call) if has_called else refuses("whole.vmfb", call)))
        os.read(ready, 1)
    subprocess.run(["cp", "other", "whole.vmfb"], timeout=20)
    os.write(go, b"..")
    assert is_right(call) and os.wait()[1] == os.wait()[1] == 0
    """)

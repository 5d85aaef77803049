"""Looking inside a build, and what a failure of IREE says and leaves."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from iree.compiler import ir
from iree.compiler.dialects import arith, math
from iree.compiler.tools.binaries import find_tool

import dotfuse as df
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.lowering.portable.loops import Loops
from tests.support import assert_matches_reference, slow

TEXT = """
    x = @param:x -> f32[8,32]
    w = @literal{seed=1} -> f32[32,32]
    a = dot(x, w)
    b = relu(a)
    c = dot(b, w)
    d = relu(c)
    e = softmax[axis=1](d)
    @return(e)"""


def test_the_dump_holds_every_stage_and_rebuilds_the_file(tmp_path):
    folder = tmp_path / "a dump"
    folder.mkdir()
    (mine := folder / "99-notes.txt").touch()
    df.compile(df.parse_text(TEXT.replace("softmax[axis=1]", "exp")), arch="plain", dump=folder)
    df.compile(df.parse_text(TEXT), "cpu", portable=True, dump=folder).save(tmp_path / "m.vmfb")
    mine.unlink()
    stages = [path.name[3:] for path in sorted(folder.glob("[0-9]*"))]
    later = ["mlir_ops", "module.mlir", "flow.mlir", "stream.mlir", "plan.txt", "hal.mlir"]
    later += ["asm", "iree"]
    assert (stages[0], stages[-8:]) == ("imported.dfir", later)
    graphs = [path.read_text() for path in sorted(folder.glob("*.dfir"))]
    assert len(set(graphs)) == len(graphs) > 2
    assert {path.suffix for path in folder.glob("*-asm/*")} == {".s"}
    modules = list(folder.glob("*-mlir_ops/*"))
    assert len(modules) == 3
    for module in modules:
        subprocess.run([find_tool("iree-opt"), module, "-o", os.devnull], check=True)
    (script,) = folder.glob("*-iree/reproduce.sh")
    path = f"{Path(find_tool('iree-compile')).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", script], check=True, env=os.environ | {"PATH": path})
    assert (script.parent / "model.vmfb").read_bytes() == (tmp_path / "m.vmfb").read_bytes()


def test_the_dump_says_why_a_fusion_was_refused(tmp_path):
    text = TEXT.replace("f32", "f64").replace("@return(e)", "@return(b)")
    df.compile(df.parse_text(text), "cpu", dump=tmp_path)
    graphs = [path.read_text() for path in tmp_path.glob("*.dfir")]
    assert any(re.search("^# refused fuse_mlir: .*f64", graph, re.M) for graph in graphs)


@pytest.mark.parametrize(
    ("stage", "op", "expected"),
    [
        ("imported", None, "softmax"),
        ("optimized", None, "reduce_max"),
        ("fused", "line 4", "relu"),
        ("mlir", None, "#flow.parameter.named"),
        ("mlir", "mlir_main:pointwise0", "tosa.matmul"),
        ("flow", None, "flow.dispatch"),
        ("stream", "line 4", "stream.cmd.dispatch"),
        ("hal", "line 4", "hal.command_buffer"),
        ("asm", "line 4", ".entry"),
    ],
)
def test_reading_one_stage(stage, op, expected):
    text = df.read_stage(df.parse_text(TEXT), stage, arch="sm_80", portable=True, op=op)
    assert expected in text
    assert op is None or "exp" not in re.findall("[a-z]+", text)


def test_an_unknown_stage_or_op_is_refused():
    with pytest.raises(df.InputError, match="use one of imported"):
        df.read_stage(df.parse_text(TEXT), "llvm", "cpu")
    with pytest.raises(df.InputError, match="such as mlir_main"):
        df.read_stage(df.parse_text(TEXT), "mlir", "cpu", op="nothing")


@pytest.mark.parametrize("portable", [False, slow(True)])
def test_the_file_says_which_dispatches_each_mlir_op_became(target, portable):
    from dotfuse.runtime.timing import dispatches

    executable = assert_matches_reference(TEXT, target, tolerance=1e-4, portable=portable)
    first, second, softmax = executable.signature.specializations[0].mlir_ops
    assert (first.root, first.origin) == ("dot", ("line 4", "line 5"))
    assert len(first.dispatches) == 1 and first.dispatches == second.dispatches
    assert dispatches(executable) == [*first.dispatches * 2, *softmax.dispatches]


@dataclass(frozen=True)
class Cube(Elementwise, name="test_cube"):
    def infer(self, x):
        return x

    def compute(self, x):
        return x**3


@df.register_lowering(Cube)
def _lower_cube(op, x):
    return arith.mulf(x, arith.mulf(x, x))


@dataclass(frozen=True)
class Whole(df.Operator, name="test_whole"):
    how: str = "negate"

    def infer(self, x):
        return x

    def compute(self, x):
        return np.negative(x)


@df.register_lowering(Whole)
def _lower_whole(op, x):
    if op.how == "nothing":
        return []
    with Loops(x.type.shape) as loops:
        element = loops.load(x, loops.index)
        if op.how == "negate":
            return loops.collect([arith.negf(element)])
        return loops.collect([math.tanh(element)])  # IREE has none for f64 on a CPU.


def test_users_operators_compile(target):
    text = TEXT.replace("b = relu", "b = test_cube").replace("d = relu", "d = test_whole")
    assert_matches_reference(text.replace("softmax[axis=1]", "abs"), target)


def test_a_missing_or_wrong_lowering_is_refused():
    @dataclass(frozen=True)
    class Bare(df.Operator, name="test_bare"):
        def infer(self, x):
            return x

    with pytest.raises(df.InputError, match="built in"):
        df.register_lowering(type(df.make_op("dot")))
    for name, message in [("test_bare", "register_lowering"), ("test_whole[how=nothing]", "must")]:
        with pytest.raises(df.UnsupportedError, match=message):
            df.lower(df.parse_text(TEXT.replace("d = relu", f"d = {name}")), "cpu")


def test_a_failure_of_iree_names_the_node_and_leaves_a_reproducer(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    text = TEXT.replace("f32", "f64").replace("d = relu", "d = test_whole[how=tanh]")
    with pytest.raises(df.CompilerError, match=r"from line 7\.") as raised:
        df.compile(df.parse_text(text), "cpu")
    (folder,) = tmp_path.iterdir()
    assert str(folder) in str(raised.value)
    path = f"{Path(find_tool('iree-compile')).parent}{os.pathsep}{os.environ['PATH']}"
    again = subprocess.run(["sh", folder / "reproduce.sh"], env={"PATH": path}, capture_output=True)
    assert again.returncode and b"tanh" in again.stderr


def test_names_stay_text():
    program = df.Program()
    main = program.get_main_module()
    x = main.add_parameter('x "quoted" \\ 名', df.Shape("f32", (4,)))
    main.add_instruction(df.make_op("neg"), x, origin=['a") ; } \n 名'])
    executable = assert_matches_reference(program, "cpu", portable=True)
    assert executable.signature.specializations[0].mlir_ops[0].origin == ('a") ; } \n 名',)
    assert ir.Module.parse(df.lower(program, "cpu").mlir, ir.Context())


def test_the_time_limit_stops_iree(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(df.CompilerError, match=r"time limit of 0\.001 s.*--time-limit"):
        df.compile(df.parse_text(TEXT), "cpu", time_limit=0.001, cache=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a process to its parent")
def test_a_killed_compile_leaves_no_iree_process(tmp_path):
    (tool := tmp_path / "iree-compile").write_text(
        f"#!/bin/sh\necho $$ >{tmp_path}/pid\nexec sleep 60"
    )
    tool.chmod(0o755)
    script = f"import dotfuse as df; df.compile(df.parse_text({TEXT!r}), 'cpu', cache=False)"
    environment = os.environ | {"IREE_TOOL_PATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as compiler:
        assert eventually(lambda: (tmp_path / "pid").read_text().endswith("\n"))
        compiler.kill()
    status = Path("/proc", (tmp_path / "pid").read_text().strip(), "stat")
    assert eventually(lambda: not status.exists() or ") Z " in status.read_text(), 20)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if condition():
                return True
        except FileNotFoundError:
            pass
        time.sleep(0.05)
    return False

"""Each bad input gets one message and its exit code, and changes no file."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.tools.support import BIAS, embedding_model

PINNED = "model.onnx --dim batch=2 --dim length=3"


@pytest.fixture
def refuses(dotfuse, vmfb):
    model = Path("model.onnx").read_bytes()
    cyclic, external = embedding_model(), embedding_model()
    cyclic.graph.node[1].input[0] = "y"
    onnx.external_data_helper.set_external_data(external.graph.initializer[0], "../table.bin")
    external.graph.initializer[0].ClearField("raw_data")
    for name, content in {
        "empty.onnx": b"",
        "half.onnx": model[: len(model) // 2],
        "pointer.onnx": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
        "page.onnx": b"<!DOCTYPE html><html></html>",
        "cycle.onnx": cyclic.SerializeToString(),
        "outside.onnx": external.SerializeToString(),
        "noise": bytes(range(128, 256)),
        "empty.dfir": b"# nothing\n",
        "idle.dfir": b"module main\n",
        "typo.dfir": b"x = @param:x -> f32[2]\ny = rleu(x)",
        "half.dfp": b"\x93DOTFUSE\1\0\0\0" + bytes(40),
        "model.vmfb": vmfb.read_bytes(),
        "half.vmfb": vmfb.read_bytes()[:2000],
        "kept.vmfb": b"what was there",
        **dict.fromkeys(["text.npy", "text.npz", "text.pb", "text.safetensors", "x.csv"], b"1,2\n"),
    }.items():
        Path(name).write_bytes(content)
    np.save("floats.npy", np.ones((2, 3), np.float32))
    np.save("far.npy", np.full((2, 3), 10))
    np.save("long.npy", np.ones((2, 7), int))
    np.save("words.npy", np.array(["a"]))
    np.save("objects.npy", np.array([{}]))
    np.savez("two.npz", a=1, b=2)

    def check(line, message, code=2):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        outcome = dotfuse(line, "--quiet", code=code)
        error = outcome.err[outcome.err.index("error: ") :]
        assert message in error
        assert error.count("error: ") == 1 and "Traceback" not in error and not outcome.out
        assert {path: path.read_bytes() for path in Path().iterdir()} == before

    return check


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile missing.onnx", "cannot read missing.onnx: No such file"),
        ("compile .", ". is a folder, and dotfuse needs an ONNX file. Give one of these:\n  half"),
        ("compile /", "cannot read /: Is a directory"),
        ("compile ''", "the path is empty"),
        ("compile empty.onnx -o kept.vmfb", "empty.onnx is empty"),
        ("compile half.onnx -o kept.vmfb", "truncated"),
        ("compile pointer.onnx", "pointer.onnx is a Git LFS pointer"),
        ("compile page.onnx", "page.onnx is a web page"),
        ("compile cycle.onnx --input-dim @ids 1 1", "cycle"),
        ("compile outside.onnx --input-dim @ids 1 1", "leaves the model's folder"),
        ("compile noise", "noise is not an ONNX model, a saved program or a text program"),
        ("compile empty.dfir", "empty.dfir is empty"),
        ("verify idle.dfir", "idle.dfir has no results"),
        ("compile /dev/null", "/dev/null is a pipe or a device"),
        ("compile typo.dfir", "typo.dfir, line 2, column 5: unknown operator 'rleu'"),
        ("compile half.dfp", "half.dfp is truncated or damaged"),
        ("info missing.vmfb", "cannot read missing.vmfb: No such file"),
        ("info half.vmfb", "cannot load half.vmfb: it is cut short"),
        ("info pointer.onnx", "pointer.onnx is a Git LFS pointer"),
        ("run model.vmfb --threads 0", "--threads takes a number from 1 to 64, not 0"),
        ("run layers.dfir --ref --threads 2", "--threads is for the CPU, and this runs on ref"),
        ("perf layers.dfir --arch sm_90 --threads 2", "this runs on cuda"),
        ("perf model.vmfb --against onnxruntime", "give the ONNX model that it is from"),
        ("perf layers.dfir --against onnxruntime", "give the ONNX model that it is from"),
        ("perf model.onnx --against onnxruntime -t 1", "leave out --state and --trim"),
        ("perf model.onnx --against torch", "invalid choice: 'torch'"),
        ("compile model.vmfb", "model.vmfb is compiled already"),
        ("compile model.onnx --dim batch", "'batch' is not NAME=N"),
        ("compile model.onnx --dim batch=-1", "'-1' is not a whole number"),
        ("compile model.onnx --dim batch=1-8", "write NAME=N, NAME=N,N... or NAME=MIN..MAX"),
        ("compile model.onnx --dim batch=1...8", "'1...8' is not a range; write MIN..MAX"),
        ("compile model.onnx --dim batch=1..8,16", "'1..8,16' is not a range"),
        ("compile model.onnx --dim batch=8@4", "'8@4' is not a range"),
        ("compile model.onnx --dim batch=8..1", "is empty; write 1..8"),
        ("compile model.onnx --dim batch=1..8@9", "the typical size in '1..8@9' is outside"),
        ("compile model.onnx --dim batch=1..9999999999", "for no limit, leave out the MAX"),
        ("compile model.onnx --dim batch=1..8 --dim batch=2", "--dim gives batch twice"),
        ("compile model.onnx --dim size=1..8", "its dimensions are batch, length"),
        ("run model.onnx --ref --dim length=..5 --input ids=long.npy", "makes length 7, but it"),
        ("run model.vmfb --dim length=3", "is compiled already, with no open dimension"),
        ("compile model.onnx --dim size=1", "its dimensions are batch, length"),
        ("compile model.onnx --input-dim 2 3", "--input-dim takes @NAME and then lengths"),
        ("compile layers.dfir --dim batch=1", "the shapes in layers.dfir are fixed"),
        ("compile layers.dfir --target metal", "unknown target 'metal'; use one of ref, cpu"),
        ("compile layers.dfir --arch gfx1", "unknown --arch 'gfx1'"),
        ("compile layers.dfir --cpu --gpu", "not allowed with argument --cpu"),
        ("compile layers.dfir --ref", "makes no MLIR and no .vmfb"),
        ("compile layers.dfir --fp61", "unrecognized arguments: --fp61"),
        ("compile layers.dfir --fp16 --bf16", "bf16"),
        ("compile layers.dfir --keep-float up", "--keep-float needs --fp16"),
        ("compile layers.dfir --int8 --calibration two.npz", "two.npz: Parameter not found: x"),
        ("compile layers.dfir -o nowhere/m.vmfb", "there is no folder nowhere"),
        ("compile layers.dfir -o layers.dfir", "layers.dfir is the model itself"),
        ("frobnicate", "invalid choice: 'frobnicate'"),
        ("read layers.dfir --stage final", "unknown stage 'final'; use one of imported"),
        ("read layers.dfir --stage mlir --graphviz", "that form is for a graph"),
        ("read layers.dfir --op nothing", "no mlir_op is named 'nothing'"),
        ("read layers.dfir --trim 12", "cannot trim 12 of the program's 12 instructions"),
        ("read layers.dfir -p tidy", "unknown pass 'tidy'; use one of dead_code_elimination"),
        ("read model.onnx --dim batch=1 --dim length=1,2", "read takes one size for each --dim"),
        ("run half.vmfb", "cannot load half.vmfb: it is cut short"),
        ("run model.vmfb --fp16", "--fp16 is for compiling, and model.vmfb is compiled already"),
        ("run model.vmfb --target vulkan", "model.vmfb is for cpu"),
        (
            "run model.vmfb --input ids=long.npy",
            "ids i64[2,3], the 'bias'=é f32[4]; or ids i64[2,5]",
        ),
        ("run model.vmfb --input idz=far.npy", "There is no parameter named idz"),
        (
            "run model.vmfb --input ids=floats.npy",
            "element type f32 for parameter: ids should be: i64",
        ),
        ("run model.vmfb --input ids=far.npy", "ids"),
        ("run model.vmfb --input far.npy", f"write --input NAME=FILE, with one of: ids, {BIAS}"),
        ("run model.vmfb --input ids=far.npy --input ids=far.npy", "--input gives ids twice"),
        ("run model.vmfb --fill0 idz", "--fill0 cannot set idz"),
        ("run model.vmfb -o out.txt", "name a .npz file"),
        ("run model.onnx --input idz=far.npy", "there is no input 'idz'"),
        (f"run {PINNED} --input ids=long.npy", "has 7 for 'length', which is pinned to 3"),
        ("run model.onnx --ref --input ids=far.npy", "(from lookup): index 10 is out of bounds"),
        ("run layers.dfir --input x=missing.npy", "cannot read missing.npy"),
        ("run layers.dfir --input x=x.csv", "x.csv is not a tensor file; give one of .npy"),
        ("run layers.dfir --input x=two.npz", "two.npz has no tensor x; it has: a, b"),
        ("run layers.dfir --input x=words.npy", "parameter x needs an array of f32[4,8]"),
        ("run layers.dfir --input x=objects.npy", "holds Python objects"),
        *(
            (f"run layers.dfir --input x=text.{suffix}", f"text.{suffix} is not a")
            for suffix in ("npy", "npz", "pb", "safetensors")
        ),
        ("verify layers.dfir --rel-tol 0,1", "'0,1' is not a number from 0 up"),
        ("verify layers.dfir --bisect --compiled model.vmfb", "not allowed with"),
        ("verify layers.dfir --compiled model.vmfb", "was not compiled from this model"),
    ],
    ids=lambda value: value[:60],
)
def test_bad_input_exits_with_2(refuses, line, message):
    refuses(line, message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile apart.onnx --batch 1 --dim length=1 -o apart.irpa", "the weights of apart.onnx"),
        ("compile apart.onnx --batch 1 --dim length=1 --cpu", "apart.irpa is the weights of"),
        ("read apart.onnx --batch 1 --dim length=1 -o link", "link is the weights of apart.onnx"),
        ("report apart.onnx -o ./apart.irpa", "the weights of apart.onnx"),
        ("run layers.dfir --input x=inputs.npz -o inputs.npz", "inputs.npz is read by --input"),
        ("compile layers.dfir --int8 --calibration . -o inputs.npz", "is read by --calibration"),
        ("compile layers.dfir --tuning kept.vmfb -o kept.vmfb", "is read by --tuning"),
        ("verify layers.dfir --input inputs.npz --reproducer .", "inputs.npz is read by --input"),
        ("verify layers.dfir --against inputs.npz --reproducer .", "is read by --against"),
        ("compile 01-imported.dfir --dump .", "01-imported.dfir is the model itself"),
    ],
)
def test_no_output_replaces_an_input(refuses, line, message):
    apart = {"save_as_external_data": True, "location": "apart.irpa", "size_threshold": 0}
    onnx.save(embedding_model(), "apart.onnx", **apart)
    Path("link").symlink_to("apart.irpa")
    np.savez("inputs.npz", x=np.ones((4, 8), np.float32))
    Path("01-imported.dfir").write_text(Path("layers.dfir").read_text())
    Path(".dotfuse-dump").write_text("01-imported.dfir\n")
    refuses(line, message)


def test_a_missing_device_exits_with_3(dotfuse, refuses):
    for target in list(dotfuse("devices --json").json["absent"])[:1]:
        refuses(f"run layers.dfir --target {target}", f"no {target} device", code=3)


def test_a_time_out_exits_with_3_and_keeps_the_old_file(refuses, monkeypatch, tmp_path_factory):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("scratch")))
    line = "compile layers.dfir --cpu --no-cache --time-limit 0.001 -o kept.vmfb"
    refuses(line, "holds a reproducer", code=3)

"""The code in the README and the manual runs as it is written.

A page's Python blocks and commands run in order, in one folder and with shared variables. Commands
of other programs than dotfuse and IREE, such as pip and pytest, are left out.
"""

import ast
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import dotfuse as df
from dotfuse.tools.cli import main
from dotfuse.tools.cli.flags import build_parser
from tests.docs import stand_ins
from tests.docs.pages import PAGES, ROOT, blocks, steps
from tests.support import require, slow

# The other pages compile more than the default suite has time for.
QUICK = {
    *("README.md", "guide-shapes.md", "guide-wrong-result.md", "walkthrough.md", "python-api.md"),
    *("extending.md", "ir.md", "passes.md", "state.md"),
}
PROGRAMS = ("dotfuse", "iree-run-module", "iree-benchmark-module")

# A block that is an excerpt of one of these files is compared with it, and not run.
QUOTED = (
    "examples/extend.py",
    "dialects/onnx/ops/activations.py",
    "dialects/ops/elementwise.py",
    "lowering/scalar.py",
    "pipelines/passes/simplify_views.py",
)
# A step that holds one of these texts skips, with the reason.
NOT_RUN = {
    "ids_on_gpu": "it needs torch on a CUDA card, and runs there in tests/runtime/test_cuda.py",
    'sys.modules["onnxruntime"]': "it needs a process of its own: tests/tools/test_libraries.py",
    "--check": "it takes a minute for each device: tests/tools/test_checks.py",
}


def runnable(page, programs=PROGRAMS):
    return [x for x in steps(page) if x.is_python or (x.words and x.words[0] in programs)]


@cache
def statements(code):
    return {ast.dump(statement) for statement in ast.parse(code).body}


def is_quoted(code):
    sources = ((ROOT / file).read_text("utf-8") for file in QUOTED)
    return any(statements(code) <= statements(source) for source in sources)


def skip_unless_possible(step):
    for text, reason in NOT_RUN.items():
        if text in step.code:
            pytest.skip(reason)
    for target in re.findall(r'(?:--target[ =]|")(vulkan|cuda|rocm)\b', step.code):
        require(target)
    if "from tokenizers import" in step.code:
        pytest.importorskip("tokenizers", minversion="1")


def missing_lines(shown, output):
    """Those that are not in the output, in order. `...` is any text, and numbers may differ."""
    number, lines, missing = r"-?\d[\d.]*(?:e[-+]\d+)?", output.splitlines(), []
    for line in (line for line in shown if line.strip() not in ("", "...")):
        parts = (map(re.escape, re.split(number, part)) for part in line.split("..."))
        pattern = ".*".join(map(number.join, parts))
        found = next((n for n, x in enumerate(lines) if re.fullmatch(pattern, x)), None)
        if found is None:
            missing.append(line)
        else:
            del lines[: found + 1]
    return missing


def run_command(step, capsys):
    """Gives what it prints. It must succeed, unless the page shows a failed verification."""
    program, *words = (re.sub(r"^\$\(.*hub\.py .*\)$", "hub", word) for word in step.words)
    if program == "dotfuse":
        briefly = ["--seconds", "0.05"] * (words[0] in ("perf", "report", "tune"))
        capsys.readouterr()
        code = main([*words, *briefly])
        output = "".join(reversed(capsys.readouterr()))
    else:
        command = [Path(sys.executable).with_name(program), *words]
        done = subprocess.run(command, capture_output=True, text=True)
        code, output = done.returncode, done.stderr + done.stdout
    assert code == any(line.startswith("FAILED on") for line in step.shown), output
    return output


@pytest.fixture
def run_page(tmp_path, monkeypatch, capsys, subtests):
    monkeypatch.chdir(tmp_path)

    def run(page, names, programs=PROGRAMS, compares=lambda step: True):
        for step in runnable(page, programs):
            if step.is_python and is_quoted(step.code):
                continue
            with subtests.test(f"{page}:{step.line}"):
                skip_unless_possible(step)
                if step.is_python:
                    placed = "\n" * (step.line - 1) + step.code
                    exec(compile(placed, PAGES[page], "exec"), names)
                else:
                    output = run_command(step, capsys)
                    assert not (compares(step) and missing_lines(step.shown, output)), output
        return names

    return run


@pytest.mark.parametrize("page", PAGES)
def test_every_block_parses_and_every_flag_exists(page):
    for step in runnable(page, ["dotfuse"]):
        if step.is_python:
            ast.parse(step.code, page)
        else:
            build_parser().parse_args(step.words[1:])


@pytest.mark.parametrize("page", [x if x in QUICK else slow(x) for x in PAGES if runnable(x)])
def test_a_page_runs_on_stand_ins(page, run_page):
    # What a page shows for MiniLM, or for the devices of one machine, does not hold here.
    run_page(
        page,
        stand_ins.prepare(page),
        compares=lambda step: not re.search("minilm|devices", step.code),
    )


@pytest.mark.slow
def test_the_tutorial_runs_on_the_real_model(run_page):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers", minversion="1")
    names = run_page("tutorial.md", {}, ["dotfuse", "hf"], lambda step: " info " in step.code)
    (printed,) = (x.shown for x in steps("tutorial.md") if x.code.endswith("embed.py"))
    for score, sentence in (line.split(maxsplit=1) for line in printed):
        assert names["query"] @ names["embed"](sentence) == pytest.approx(float(score), abs=0.006)


def test_the_programs_of_the_ir_page_mean_what_it_says(run_page):
    assert run_page("ir.md", {})["p"].eval({"x": [1.0, 5.0]})[0].tolist() == [1, 3]
    measured, whole = map(df.parse_text, blocks("ir.md", "text"))
    assert measured.eval({"x": range(8), "k": [2]})[0].tolist() == [0, 1]
    assert whole.get_output_names() == ["scores"]


def test_output_that_differs_from_the_page_is_noticed():
    output = "took 1.5e-03 s\nfirst of all\nsecond"
    assert missing_lines(["took 2 s", "...", "first ...", "second"], output) == []
    assert missing_lines(["second", "first of all", "took"], output) == ["first of all", "took"]

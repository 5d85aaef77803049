"""The package as it is installed: what it loads, what its wheel holds, and how it stops."""

import ast
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import psutil
import pytest

import dotfuse as df
from tests.tools.support import LAYERS

ROOT = Path(__file__).parents[2]
FOLDERS = ("dialects", "lowering", "pipelines", "runtime", "tools")
UNPACKED = (".pyc", ".pth", ".toml")


def run(*command, cwd=None, code=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def loaded_by(statement):
    script = f"import sys\ntry:\n {statement}\nfinally:\n print(*sys.modules)"
    return set(run(sys.executable, "-c", script).splitlines()[-1].split())


def test_help_loads_nothing_heavy():
    loaded = loaded_by("from dotfuse.tools.cli import main; main(['compile', '--help'])")
    assert not loaded & {"numpy", "onnx", "iree"}


def test_running_a_vmfb_needs_only_the_runtime(vmfb):
    loaded = loaded_by(
        f"from dotfuse.tools.cli import main; assert not main(['run', {str(vmfb)!r}])"
    )
    assert "iree.runtime" in loaded
    assert not loaded & {"iree.compiler", "onnx", "platformdirs", "safetensors"}


def test_type_checkers_see_the_names_that_are_loaded_lazily():
    nodes = ast.walk(ast.parse(Path(df.__file__).read_text()))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    declared = {alias.asname: node.module for node in imports for alias in node.names}
    del declared[None]  # What is imported for the module's own use.
    assert declared == {name: f"dotfuse.{module}" for name, module in df._LAZY.items()}
    assert all(callable(getattr(df, name)) for name in df.__all__)


def wheel_of(project, folder):
    """The names in the project's wheel."""
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=project)
    with zipfile.ZipFile(*folder.glob("*.whl")) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def packaged_sources():
    sources = [path.relative_to(ROOT) for name in FOLDERS for path in (ROOT / name).rglob("*.*")]
    adapters = (
        path
        for name in ("onnxruntime", "torch_backend")
        for path in (ROOT / "dotfuse" / name).rglob("*.*")
    )
    sources += [
        path.relative_to(ROOT / "dotfuse") for path in (*ROOT.glob("dotfuse/*.*"), *adapters)
    ]
    return {f"dotfuse/{path.as_posix()}" for path in sources if path.suffix not in UNPACKED}


def test_the_wheel_holds_the_real_folders_under_one_name(tmp_path):
    assert wheel_of(ROOT, tmp_path) == packaged_sources()


def test_the_runtime_wheel_shares_no_file_and_agrees_on_versions(tmp_path):
    parts = ("dialects", "runtime", "tools", "__init__.py", "__main__.py", "py.typed")
    kept = (name for name in packaged_sources() if name.split("/")[1] in parts)
    expected = {f"dotfuse_runtime/{name}" for name in kept}
    assert {x for x in wheel_of(ROOT / "runtime", tmp_path) if not x.endswith(UNPACKED)} == expected
    full, small = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "runtime")
    )
    assert set(small["dependencies"]) < set(full["dependencies"])
    assert small["requires-python"] == full["requires-python"]
    assert small["scripts"].keys().isdisjoint(full["scripts"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_file_and_no_process(number, tmp_path):
    (tmp_path / "layers.dfir").write_text(LAYERS)
    (tmp_path / "layers.vmfb").write_text("old")
    process = psutil.Popen(
        [sys.executable, "-m", "dotfuse", "compile", "layers.dfir", "--cpu", "--no-cache", "-q"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    children = []
    while not children or process.status() != psutil.STATUS_SLEEPING:  # It waits for IREE.
        assert process.poll() is None
        time.sleep(0.01)
        children = process.children()
    process.send_signal(number)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert not psutil.wait_procs(children, timeout=10)[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layers.dfir", "layers.vmfb"]
    assert (tmp_path / "layers.vmfb").read_text() == "old"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The sources in a repository of their own."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in (*FOLDERS, "dotfuse"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Sources")):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def clone_without_links(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--config", "core.symlinks=false", checkout, folder)
    assert (folder / "dotfuse" / "dialects").is_file()
    return folder


def test_a_clone_without_links_imports_and_builds(clone_without_links, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(clone_without_links))  # As an editable install adds it.
    imports = "; ".join(f"import dotfuse.{name} as x; print(x.__file__)" for name in FOLDERS)
    found = run(sys.executable, "-c", imports, cwd=tmp_path).splitlines()
    assert found == [str(clone_without_links / name / "__init__.py") for name in FOLDERS]
    assert wheel_of(clone_without_links, tmp_path) == packaged_sources()


def environment(folder, requirement, dependencies, *flags):
    """A new environment with dotfuse, and links to just these of the packages installed here."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *flags, requirement
    )
    [site] = folder.glob("lib/*/site-packages")
    assert all("dotfuse" in path.name for path in site.iterdir())
    for name in dependencies:
        installed = distribution(name)
        for file in (file for file in installed.files if file.parts[0] != ".."):
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            if not (site / file).is_symlink():
                (site / file).symlink_to(installed.locate_file(file))
    return folder / "bin"


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_and_work_outside_the_checkout(checkout, vmfb, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, checkout)  # By way of an sdist.
    [wheel] = tmp_path.glob("*.whl")
    runtime = ("numpy", "ml_dtypes", "iree-base-runtime")
    compiler = ("iree-base-compiler", "platformdirs", "onnx", "protobuf", "typing_extensions")
    full = environment(tmp_path / "full", f"git+{checkout.as_uri()}", runtime + compiler)
    model = vmfb.with_suffix(".onnx"), "--cpu", "--input-dim", "@ids", 1, 2
    run(full / "compile-to-vmfb", *model, cwd=tmp_path)
    assert "PASSED" in run(full / "dotfuse", "verify", *model, "-c", "model.vmfb", cwd=tmp_path)
    run(full / "dotfuse", "report", *model, "--seconds", 0, cwd=tmp_path)

    bare = environment(tmp_path / "bare", wheel, runtime)
    outputs = [run(each / "dotfuse", "run", "model.vmfb", cwd=tmp_path) for each in (bare, full)]
    assert outputs[0] == outputs[1] and outputs[0].startswith("y f32[1,2,4]")
    run(bare / "dotfuse", "compile", *model, cwd=tmp_path, code=3)


@pytest.mark.slow
def test_the_runtime_installs_alone_and_beside_the_whole(checkout, vmfb, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    venv.create("env", symlinks=True)
    scripts = tmp_path / "env" / "bin"
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python")
    line = f"dotfuse-runtime @ git+file://localhost{checkout}#subdirectory=runtime"
    Path("requirements.txt").write_text(line)

    def home():
        script = "import dotfuse; print(dotfuse.__path__[0])"
        return Path(run(scripts / "python", "-c", script).strip()).parent.name

    run(*pip, "install", "--no-compile", "-r", "requirements.txt")
    run(*pip, "check")
    assert "compiler" not in run(*pip, "list")
    for command in (["info"], ["perf", "--seconds", 0], ["run", "--threads", 1]):
        printed = run(scripts / "dotfuse-runtime", *command, vmfb)
    assert printed.startswith("y f32[2,3,4]")
    run(scripts / "dotfuse-runtime", "compile", vmfb.with_suffix(".onnx"), code=3)
    refusal = subprocess.run(
        [scripts / "python", "-c", "import dotfuse; dotfuse.parse_onnx"],
        capture_output=True,
    )
    assert b"parse_onnx needs onnx, which is not installed. dotfuse-runtime only" in refusal.stderr

    run(*pip, "install", "--no-deps", "--no-compile", checkout)
    assert home() == "site-packages"
    run(*pip, "uninstall", "--yes", "dotfuse")
    assert home() == "dotfuse_runtime"
    assert run(scripts / "dotfuse-runtime", "run", vmfb) == printed
    run(*pip, "install", "--no-deps", "--no-compile", checkout)
    run(*pip, "uninstall", "--yes", "dotfuse-runtime")
    assert run(scripts / "dotfuse", "run", vmfb) == printed


@pytest.mark.slow
def test_an_editable_install_of_a_clone_without_links(clone_without_links, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    needed = ("numpy", "ml_dtypes", "iree-base-runtime", "iree-base-compiler", "platformdirs")
    scripts = environment(tmp_path / "editable", clone_without_links, needed, "--editable")
    (tmp_path / "layers.dfir").write_text(LAYERS)
    assert "PASSED" in run(scripts / "dotfuse", "verify", "layers.dfir", "--cpu", cwd=tmp_path)


@pytest.mark.slow
def test_mypy_reads_every_folder(checkout, tmp_path):
    pytest.importorskip("mypy")
    copy = shutil.copytree(checkout, tmp_path / "copy", symlinks=True)
    for name in FOLDERS:
        (copy / name / "planted.py").write_text("number: int = 'text'\n")
    found = run(sys.executable, "-m", "mypy", "-p", "dotfuse", cwd=copy, code=1)
    assert [name for name in FOLDERS if f"{name}/planted.py:1: error" not in found] == []

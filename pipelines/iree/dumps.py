"""Every stage of a build as text: in numbered files, or one at a time."""

from __future__ import annotations

import re
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from iree.compiler import ir

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike, scratch_folder, write_atomically
from dotfuse.dialects.ir.module import Remark
from dotfuse.dialects.ir.protocols import Pass
from dotfuse.dialects.program import Program, format_program
from dotfuse.lowering.assembly import symbol_for
from dotfuse.lowering.context import new_context
from dotfuse.pipelines.iree import embedding
from dotfuse.pipelines.iree.build import WEIGHTLESS, Build, Snapshot
from dotfuse.pipelines.iree.process import IreeError
from dotfuse.pipelines.lowered import Lowered, as_text
from dotfuse.pipelines.planning.file import FilePlan
from dotfuse.pipelines.planning.text import format_plan

IREE_STAGES = ("flow", "stream", "plan", "hal", "asm")
ASSEMBLY_FLAGS = (
    "--iree-hal-dump-executable-intermediates-to=asm",
    "--iree-hal-dump-executable-binaries-to=asm",
)
_INDEX = ".dotfuse-dump"


def iree_stage(lowered: Lowered, stage: str) -> str:
    """One of IREE_STAGES."""
    with scratch_folder() as folder:
        build = Build(lowered, folder)
        if stage in ("flow", "stream"):
            build.form_dispatches()
            assert build.flow is not None
            return (
                _read_bytecode(build.flow.path) if stage == "flow" else _stream(build, build.flow)
            )
        if stage == "plan":
            build.plan()
            assert build.planned is not None
            return _plans(build.planned)
        code = build.generate_code(*ASSEMBLY_FLAGS)
        if stage == "hal":
            return _read_bytecode(code.path)
        files = sorted(folder.glob(f"asm/*{lowered.settings.backend.assembly_suffixes[0]}"))
        return "\n".join(f"// {file.name}\n{file.read_text()}" for file in files)


def earlier_dump(folder: Path) -> list[Path]:
    """The files that a dump into this folder would remove."""
    index = folder / _INDEX
    names = index.read_text().splitlines() if index.exists() else []
    return [folder / name for name in names if re.fullmatch(r"\d+-[\w.-]+(/\w[\w.-]*)?", name)]


class Dump:
    """A folder of numbered files. Those of an earlier dump are replaced, and no others."""

    def __init__(self, folder: PathLike) -> None:
        self._folder = Path(folder)
        self._written: list[str] = []
        self._stages = 0
        self._graph = ""
        self._said: set[Remark] = set()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for file in earlier_dump(self._folder):
                file.unlink(missing_ok=True)
                if file.parent != self._folder:
                    with suppress(OSError):
                        file.parent.rmdir()
        except OSError as error:
            raise InputError(f"cannot dump into {self._folder}: {error.strerror}") from error

    def graph(self, name: str, program: Program) -> None:
        """Writes the program if it has changed, or if a pass has said why it did not change it."""
        text = format_program(program, origins=True)
        remarks = [x for module in program.modules for x in module.remarks if x not in self._said]
        if text != self._graph or remarks:
            self._graph = text
            self._said.update(remarks)
            notes = "".join(f"# {line}\n" for x in remarks for line in _describe(x).splitlines())
            self._write(self._next(f"{symbol_for(name)}.dfir"), notes + text)

    def after_pass(self, applied: Pass, program: Program) -> None:
        self.graph(applied.name, program)

    def mlir(self, lowered: Lowered) -> None:
        folder = self._next("mlir_ops")
        for position, (name, text) in enumerate(lowered.modules.items()):
            self._write(f"{folder}/{position:03}-{symbol_for(name)}.mlir", text)
        self._write(self._next("module.mlir"), lowered.mlir)

    def iree(self, build: Build) -> None:
        """Keeps IREE's phases, as far as it came, and each of its inputs with its command."""
        commands = dict(build.commands)
        if build.flow:
            self._write(self._next("flow.mlir"), _read_bytecode(build.flow.path))
            with suppress(IreeError):
                self._write(self._next("stream.mlir"), _stream(build, build.flow))
        if build.planned:
            self._write(self._next("plan.txt"), _plans(build.planned))
        if build.code:
            self._write(self._next("hal.mlir"), _read_bytecode(build.code.path))
        folder = self._next("asm")
        for suffix in build.lowered.settings.backend.assembly_suffixes:
            for found in sorted(build.folder.glob(f"asm/*{suffix}")):
                shutil.move(found, self._path(f"{folder}/{found.name}"))
        folder = self._next("iree")
        for source in commands:
            shutil.move(build.folder / source, self._path(f"{folder}/{source}"))
        lines = ["set -e", 'cd "$(dirname "$0")"', *commands.values()]
        if build.planned and (build.folder / WEIGHTLESS).exists():
            pieces = embedding.member_pieces(build.lowered.assembly.weights, build.planned.weights)
            with self._path(f"{folder}/{embedding.MEMBER}").open("wb") as file:
                file.writelines(pieces)
            script = [sys.executable, "-m", embedding.__name__]
            lines.append(shlex.join([*script, WEIGHTLESS, embedding.MEMBER, "model.vmfb"]))
        self._write(f"{folder}/reproduce.sh", "\n".join(lines) + "\n")

    def _next(self, name: str) -> str:
        self._stages += 1
        return f"{self._stages:02}-{name}"

    def _path(self, name: str) -> Path:
        """Lists a file in the index before it exists, so that the next dump can remove it."""
        self._written.append(name)
        with (self._folder / _INDEX).open("a" if len(self._written) > 1 else "w") as index:
            index.write(f"{name}\n")
        (self._folder / name).parent.mkdir(exist_ok=True)
        return self._folder / name

    def _write(self, name: str, text: str) -> None:
        write_atomically(self._path(name), text)


def _describe(remark: Remark) -> str:
    source = f" (from {', '.join(remark.origin)})" if remark.origin else ""
    return f"{'made' if remark.applied else 'refused'} {remark.pass_name}: {remark.message}{source}"


def _stream(build: Build, flow: Snapshot) -> str:
    flags = "--compile-to=stream", "--mlir-elide-elementsattrs-if-larger=64"
    return build.run(flow, "stream.mlir", *flags).read_text()


def _plans(planned: FilePlan) -> str:
    """The plans of the first architecture, as text."""
    entries = planned.signature.specializations
    return "\n".join(format_plan(planned.plans[entry.function][0], entry) for entry in entries)


def _read_bytecode(path: Path) -> str:
    return as_text(ir.Module.parseFile(str(path), context=new_context()))

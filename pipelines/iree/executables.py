"""Building a lowered program into files, and opening them."""

from __future__ import annotations

from pathlib import Path

from dotfuse.dialects.files import scratch_folder
from dotfuse.pipelines.iree.build import Build
from dotfuse.pipelines.iree.dumps import ASSEMBLY_FLAGS, Dump
from dotfuse.pipelines.iree.failures import explain
from dotfuse.pipelines.iree.process import IreeError
from dotfuse.pipelines.lowered import Lowered
from dotfuse.pipelines.settings import Progress, open_executable, silently
from dotfuse.runtime.executable import Executable


def build_file(
    lowered: Lowered, path: Path, dump: Dump | None = None, progress: Progress = silently
) -> None:
    """Writes the `.vmfb`, and large weights beside it, in a folder that only the caller reads."""
    with scratch_folder() as folder:
        build = Build(lowered, folder, progress)
        try:
            if dump:
                build.write_inspected_file(path, *ASSEMBLY_FLAGS)
            else:
                build.write_file(path)
        except IreeError as error:
            progress("looking for the cause of a failure")
            raise explain(lowered, error) from error
        finally:
            if dump:
                dump.iree(build)


def build_executable(
    lowered: Lowered, dump: Dump | None = None, progress: Progress = silently
) -> Executable:
    with scratch_folder() as folder:
        build_file(lowered, folder / "model.vmfb", dump, progress)
        return open_executable(folder / "model.vmfb", lowered.settings)

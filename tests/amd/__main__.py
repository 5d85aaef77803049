"""Runs a command on emulated cards: `python -m tests.amd CHIP[,CHIP...] COMMAND...`.

`all` stands for gfx942, gfx1100 and gfx1201. The command fails if a kernel had a fault.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.amd import CHIPS, FAULTS
from tests.amd.decoding import find_llvm

HERE = Path(__file__).resolve().parent


def environment(chips, folder):
    """Builds the stand-in in a folder, and gives the variables with which a process finds it."""
    library = Path(folder, "libamdhip64.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "hip.c"], check=True)
    (faults := Path(folder, "faults")).mkdir()

    def before(name, first, separator=os.pathsep):
        return {name: separator.join(filter(None, [str(first), os.environ.get(name)]))}

    return {
        **os.environ,
        **before("LD_LIBRARY_PATH", folder),
        **before("PYTHONPATH", HERE.parents[1]),
        **before("DOTFUSE_REQUIRE", "rocm", ","),
        "DOTFUSE_AMD_CHIPS": ",".join(CHIPS) if chips == "all" else chips,
        "DOTFUSE_AMD_PYTHON": sys.executable,
        "DOTFUSE_LLVM": str(find_llvm()),
        FAULTS: str(faults),
    }


def main(chips="", *command):
    if not command or not chips.startswith(("gfx", "all")):
        sys.exit(__doc__)
    if not find_llvm():
        sys.exit("LLVM was not found; set DOTFUSE_LLVM to the library of conda-forge's libllvm23")
    with tempfile.TemporaryDirectory() as folder:
        variables = environment(chips, folder)
        status = subprocess.run(command, env=variables).returncode
        faults = "".join(path.read_text() for path in Path(variables[FAULTS]).iterdir())
    sys.exit(status or faults or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])

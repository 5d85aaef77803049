"""What dotfuse itself does to IREE's executables and to its file."""

import zipfile

import numpy as np
import pytest

import dotfuse as df
from dotfuse.runtime.archive import Archive


@pytest.fixture(scope="module")
def chain():
    """Ten distinct kernels, whose weights have odd sizes."""
    lines = ["x3 = @param:x -> f32[2,3]"]
    for n in range(3, 13):
        lines += [f"w{n} = @literal{{seed={n}}} -> f32[{n},{n + 1}]", f"x{n + 1} = dot(x{n}, w{n})"]
    program = df.parse_text("\n".join(lines))
    return program, df.compile(program, "cpu", cache=False)


def test_cpu_kernels_share_executables_and_keep_their_results(chain, tmp_path):
    program, executable = chain
    executable.save(tmp_path / "m.vmfb")
    launches = Archive(tmp_path / "m.vmfb").plan("main").commands
    assert (len({x.kernel for x in launches}), len({x.file for x in launches})) == (10, 2)
    inputs = df.generate_inputs(program)
    np.testing.assert_allclose(executable.run(inputs)[0], program.eval(inputs)[0], 1e-4, 1e-6)


def test_the_weights_are_a_whole_and_aligned_member(chain, tmp_path):
    chain[1].save(path := tmp_path / "m.vmfb")
    (constant,) = Archive(path).plan("main").constants
    with zipfile.ZipFile(path) as archive:
        weights = archive.read(constant.name)
    assert len(weights) == constant.size and path.read_bytes().index(weights) % 64 == 0

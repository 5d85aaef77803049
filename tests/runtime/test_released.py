"""Files that the release wrote: with plans of version 1, or with none if they have a branch."""

from pathlib import Path

import numpy as np
import pytest

import dotfuse as df
from dotfuse.runtime import devices, timing
from tests.runtime.programs import assert_layers_right, layer_inputs, layers

RELEASED = Path(__file__).with_name("released")


def loaded(path):
    executable = df.Executable(path)
    try:
        devices.choose(executable.signature.devices)
    except df.DotfuseError as error:
        pytest.skip(str(error))
    return executable


@pytest.mark.parametrize("path", sorted(RELEASED.glob("layers-*")), ids=lambda path: path.stem)
def test_a_plan_of_version_1_is_followed(path):
    executable, inputs = loaded(path), layer_inputs()
    assert executable.get_parameter_shapes() == layers().get_parameter_shapes()
    assert executable.get_output_names() == ["y", "picked", "x", "k"]
    assert_layers_right(executable.run(inputs), inputs)
    names = timing.dispatches(executable)
    timed = timing.kernel_times(executable, inputs, 0.01, only=names.__contains__)
    assert [kernel.name for kernel in timed] == names and len(names) == 3


@pytest.mark.parametrize("path", sorted(RELEASED.glob("branch-*")), ids=lambda path: path.stem)
def test_a_file_with_no_plan_is_called_through_iree(path):
    executable, x = loaded(path), np.arange(5, dtype=np.float32)
    kept = executable.submit({"flag": False, "x": x})
    np.testing.assert_array_equal(executable.run({"flag": True, "x": kept[0]})[0], 2 * x)
    np.testing.assert_array_equal(kept[0].numpy(), x)


def test_a_file_for_gfx942_and_gfx1100_has_no_plan_either():
    executable = loaded(RELEASED / "shared-gfx942-gfx1100.vmfb")
    for inputs in (layer_inputs(rows=4), layer_inputs(rows=2)):
        assert_layers_right(executable.run(inputs), inputs)

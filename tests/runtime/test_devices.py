"""Probing, and matching a file's needs to a device."""

from dataclasses import replace

import pytest

from dotfuse import DType, InputError
from dotfuse.dialects.device import Device, MatrixShape
from dotfuse.pipelines.targets import get_target
from dotfuse.runtime import devices
from dotfuse.runtime.found import Found, Kind
from dotfuse.runtime.opening import open_queue
from tests.support import require

TYPES = frozenset({DType.F16, DType.F32})
MATRIX = MatrixShape(16, 16, 16, DType.F16, DType.F32)
VULKAN = Device("vulkan", "card", "", TYPES, 8, 32, (MATRIX,), 32768, 1024)
CUDA = replace(VULKAN, api="cuda", arch="sm_86")
HOPPER = replace(CUDA, arch="sm_90")
ROCM = replace(VULKAN, api="rocm", arch="gfx942")
SSE = Device("cpu", "old", "x86-64", TYPES, 2, features=frozenset({"sse2"}))


def test_a_gpu_describes_itself(target):
    device = devices.best(target)
    assert device.name
    assert {DType.F32, DType.I32} <= device.types
    if target != "cpu":
        assert device.subgroup_size in (4, 8, 16, 32, 64, 128)
        assert device.workgroup_memory >= 16384
        assert 128 <= device.max_workgroup_threads <= 4096


def test_software_vulkan_ranks_below_the_cpu():
    require("vulkan")
    found = devices.probe()
    cpu = found.index(devices.best("cpu"))
    assert all(("llvmpipe" in device.name) == (i > cpu) for i, device in enumerate(found))


@pytest.mark.parametrize(
    ("device", "need", "lack"),
    [
        (VULKAN, replace(VULKAN, name="other", compute_units=99, matrix_shapes=()), None),
        (replace(VULKAN, subgroup_size=64), VULKAN, "subgroups of 32"),
        (replace(VULKAN, types=frozenset({DType.F32})), VULKAN, "the type f16"),
        (replace(VULKAN, matrix_shapes=()), VULKAN, "16x16x16 f16 matrices"),
        (replace(VULKAN, workgroup_memory=16384), VULKAN, "32768 bytes"),
        (VULKAN, replace(VULKAN, features=frozenset({"subgroup_shuffle"})), "subgroup_shuffle"),
        (HOPPER, CUDA, None),
        (HOPPER, replace(HOPPER, arch="sm_90a"), None),
        (CUDA, HOPPER, "it is sm_86"),
        (replace(CUDA, arch="sm_100"), HOPPER, "it is sm_100"),
        (ROCM, replace(ROCM, arch="gfx1100"), "it is gfx942"),
        (SSE, replace(SSE, arch="x86-64-v4"), "avx512f"),
        (SSE, replace(SSE, arch="generic", features=frozenset({"neon"})), "neon"),
        (CUDA, VULKAN, "the vulkan interface"),
    ],
)
def test_a_device_must_have_what_the_code_assumes(device, need, lack):
    if lack is None:
        assert devices.choose([need], device) is device
    else:
        with pytest.raises(InputError, match=f"{device.name} lacks .*{lack}"):
            devices.choose([need], device)


def test_one_of_several_architectures_is_enough():
    assert devices.choose([replace(ROCM, arch="gfx1100"), ROCM], ROCM) is ROCM


def test_single_threaded_owners_run_side_by_side():
    class Owner:
        pass

    cpu, first, second = devices.best("cpu"), Owner(), Owner()
    queue = open_queue(cpu, 1, first)
    assert open_queue(cpu, 1, second) is not queue
    del first
    assert open_queue(cpu, 1, Owner()) is queue
    with pytest.raises(InputError, match="threads must be between 1 and 64, not 0"):
        open_queue(cpu, 0)


def test_a_target_keeps_the_one_of_two_equal_cards_that_it_was_given(monkeypatch):
    cards = [Found(replace(HOPPER), Kind.DISCRETE_GPU, ordinal) for ordinal in range(2)]
    monkeypatch.setattr(devices, "_search", lambda api: (cards, ""))
    assert devices.locate(get_target(device=cards[1].device).present()) is cards[1]

"""Probing, and matching a file's needs to a device."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from dotfuse import DType, InputError
from dotfuse.dialects.device import Device, MatrixShape
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.targets import get_target
from dotfuse.runtime import devices
from dotfuse.runtime.cpu import probe as cpu_probe
from dotfuse.runtime.found import Found, Kind
from dotfuse.runtime.opening import open_queue
from tests.runtime.test_released import RELEASED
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


@pytest.mark.parametrize(
    ("arch", "cards"),
    [
        ("sm_75", "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120"),
        ("sm_80", "sm_80 sm_86 sm_89 sm_90 sm_100 sm_120"),
        ("sm_90", "sm_90"),
        ("sm_100", "sm_100"),
    ],
)
def test_ptx_runs_on_later_cards(arch, cards):
    need = ARCHITECTURES[arch]
    fitting = [name for name, x in ARCHITECTURES.items() if not devices.shortcomings(x, need)]
    assert fitting == cards.split()


def test_an_unknown_amd_chip_is_passed_over(monkeypatch):
    unknown = replace(ROCM, name="new", arch="gfx9999")
    present = {"rocm": [unknown], "vulkan": [VULKAN]}

    def search(api):
        return [Found(x, Kind.DISCRETE_GPU) for x in present.get(api, [])], ""

    monkeypatch.setattr(devices, "_search", search)
    with pytest.warns(UserWarning, match=r"does not know new \(gfx9999\), so this is for card"):
        assert get_target().name == "vulkan"
    assert get_target("rocm").device.arch == "gfx9999"
    present["rocm"].append(ROCM)
    with pytest.warns(UserWarning, match="does not know new"):
        assert get_target("rocm").device.arch == "gfx942"


TWO_CARDS = """
#include <stdlib.h>
#include <string.h>
int hipGetDeviceCount(int *count) { *count = 2; return 0; }
int hipDeviceGetAttribute(int *to, int code, int card) { *to = code != 16 || !card; return 0; }
int hipGetDeviceProperties(char *properties, int card) {
    strcpy(properties, card ? "discrete" : "integrated");
    strcpy(properties + 300, "gfx1100");
    return 0;
}
#define SUCCEEDS(name) int name(void) { return 0; }
#define ALLOCATES(name) int name(void **to, size_t size) { *to = malloc(size); return 0; }
SUCCEEDS(hipGetDevice) SUCCEEDS(hipSetDevice) SUCCEEDS(hipMemcpyAsync) SUCCEEDS(hipEventRecord)
SUCCEEDS(hipEventCreateWithFlags) SUCCEEDS(hipEventSynchronize) SUCCEEDS(hipStreamSynchronize)
SUCCEEDS(hipStreamWaitEvent)
ALLOCATES(hipMalloc) ALLOCATES(hipHostMalloc) SUCCEEDS(hipFree) SUCCEEDS(hipHostFree)
"""
OPEN_THE_BEST = """
import sys
import dotfuse as df
from dotfuse.runtime import devices
print(devices.best("rocm").name)
df.load(sys.argv[1]).run({"flag": True, "x": [0.0] * 5})
"""


def test_a_discrete_card_comes_first_and_iree_gets_the_library_that_was_found(tmp_path):
    if not shutil.which("cc") or sys.platform != "linux":
        pytest.skip("it needs cc on Linux")
    command = ["cc", "-xc", "-", "-shared", "-fPIC", "-o", tmp_path / "libamdhip64.so.7"]
    subprocess.run(command, input=TWO_CARDS, text=True, check=True)
    command = ["env", f"LD_LIBRARY_PATH={tmp_path}", sys.executable, "-c", OPEN_THE_BEST]
    without_plan = RELEASED / "branch-gfx942-gfx1100-gfx1201.vmfb"
    done = subprocess.run([*command, without_plan], capture_output=True, text=True)
    if done.stdout not in ("discrete\n", "integrated\n") and done.returncode == 0:
        pytest.skip("ROCm is installed")
    assert done.stdout == "discrete\n"
    assert "symbol 'hip" in done.stderr  # IREE opened this library, which has too few.


def test_the_cpu_has_its_features_where_linux_does_not_list_them(monkeypatch):
    listed = devices.best("cpu")
    monkeypatch.setattr(cpu_probe, "_cpuinfo", dict)
    (found,) = cpu_probe.find()
    assert found.device.arch == listed.arch
    assert listed.features - {"avxvnni", "i8mm", "bf16"} <= found.device.features <= listed.features

"""Khronos's validation layer, on lavapipe and on Mesa's drivers for real cards.

Those drivers run on Mesa's shims, with no card: they have their own limits and compile the shaders,
but execute nothing. DOTFUSE_DRIVERS names a folder that `install.sh` has filled.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import require, slow


@dataclass(frozen=True)
class Card:
    driver: str
    shim: str
    variables: dict
    """They choose the chip, and have the driver print each shader's code and statistics."""
    spills: str
    """Finds a count in each shader's statistics, or an instruction that spills."""
    products: dict
    """The instruction that must multiply in each of these checks."""


def radv(chip, products):
    variables = {"AMDGPU_GPU_ID": chip, "RADV_DEBUG": "shaderstats,asm,cs"}
    return Card("radeon", "amdgpu", variables, r"(?:Spilled .GPRs|Scratch size): (\d+)", products)


WMMA = {"dot i8": "v_wmma_i32", "attention f16": "v_wmma_f32"}
CARDS = {
    "rdna2": radv("navi21", {"dot i8": "v_dot4"}),
    "rdna3": radv("navi31", WMMA),
    "rdna4": radv("gfx1201", WMMA),
    "nvk": Card(
        "nouveau",
        "nouveau",
        {"NOUVEAU_CHIPSET": "172", "NAK_DEBUG": "print"},
        r"Spills to mem: (\d+)",
        {"dot i8": "imma", "attention f16": "hmma"},
    ),
    "turnip": Card(
        "freedreno",
        "freedreno",
        {"FD_GPU_ID": "740", "IR3_SHADER_DEBUG": "cs"},
        r"max_waves|\bstp\.u(\d+)",
        {},
    ),
}
SOME = ["dot i8", "attention f16", "softmax"]
SAMPLES = [
    pytest.param(SOME, id="some"),
    pytest.param([], id="all", marks=pytest.mark.slow),
    pytest.param(["--arch=vulkan1.3"], id="all for any", marks=pytest.mark.slow),
]


@pytest.fixture
def folder():
    if "DOTFUSE_DRIVERS" not in os.environ:
        pytest.skip("DOTFUSE_DRIVERS names no folder from tests/vulkan/install.sh")
    return Path(os.environ["DOTFUSE_DRIVERS"])


def run_sample(folder, launcher, variables, arguments):
    """All that it prints, with the validation layer on."""
    layer = {
        "VK_LAYER_PATH": str(folder / "layer/share/vulkan/explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "true",
        "VK_LOADER_DEBUG": "layer",
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    return subprocess.run(
        [*launcher, sys.executable, "-m", "tests.vulkan.sample", *arguments],
        env=os.environ | layer | variables,
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


def run_on(card, folder, arguments):
    libraries = folder / "mesa/usr/lib/x86_64-linux-gnu"
    launcher = [
        libraries / "ld-linux-x86-64.so.2",
        *("--library-path", f"{libraries}:{folder / 'layer/lib'}"),
        *("--preload", libraries / f"lib{card.shim}_noop_drm_shim.so"),
    ]
    manifest = folder / f"mesa/usr/share/vulkan/icd.d/{card.driver}_icd.json"
    variables = card.variables | {"VK_DRIVER_FILES": str(manifest)}
    return run_sample(folder, launcher, variables, arguments)


def assert_no_message(printed):
    assert "finished on" in printed, printed[-3000:]
    assert 'Inserted device layer "VK_LAYER_KHRONOS_validation"' in printed
    assert re.findall(r"(?:Validation (?:Error|Warning)|SPIR-V WARNING).*\n.*", printed) == []


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_layer_finds_nothing_on_the_device_that_is_here(folder, sample):
    require("vulkan")
    search = os.pathsep.join([os.environ.get("LD_LIBRARY_PATH", ""), str(folder / "layer/lib")])
    variables = {"LD_LIBRARY_PATH": search.lstrip(os.pathsep)}
    assert_no_message(run_sample(folder, [], variables, sample))


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("name", [slow("rdna2"), "rdna3", slow("rdna4"), "nvk", "turnip"])
def test_real_drivers_take_the_kernels_with_no_message_and_no_spill(folder, name, sample):
    card = CARDS[name]
    assert_no_message(printed := run_on(card, folder, sample))
    by_check = dict(part.split("\n", 1) for part in printed.split("\ncheck: ")[1:])
    for check, code in by_check.items():
        assert (counts := re.findall(card.spills, code)), f"{check} has no statistics"
        assert set(counts) <= {"", "0"}, f"{check} spills"
        assert card.products.get(check, "") in code, f"{check} is not on the quickest instruction"

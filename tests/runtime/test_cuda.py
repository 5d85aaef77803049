"""What can be checked of CUDA without a card, and sharing tensors with torch on one."""

import gc
import re
import weakref

import numpy as np
import pytest

import dotfuse as df
from dotfuse import InputError, Shape
from dotfuse.pipelines.compiler import read_stage
from dotfuse.runtime.cuda import dlpack
from dotfuse.runtime.cuda.kernels import read_exports
from dotfuse.runtime.plan import Launch
from tests.runtime.programs import assert_layers_right, compiled_layers, layer_inputs, layers
from tests.support import require


@pytest.fixture(scope="module")
def kernels():
    """For each launch of `layers`: itself, its export, and the PTX of its parameters and body."""
    archive, found = df.compile(layers(), "cuda", arch="sm_90")._archive, []
    for launch in (c for c in archive.plan("main").commands if isinstance(c, Launch)):
        export = read_exports(archive.read_member(launch.file))[launch.kernel]
        entry = export.ptx.decode().partition(f".entry {launch.kernel}(")[2].partition(".entry")[0]
        found.append((launch, export, *entry.split(")", 1)))
    return found


def test_the_plan_fits_the_kernels_in_the_file(kernels):
    assert len(kernels) == 3
    for launch, export, parameters, body in kernels:
        assert parameters.count(".param") == len(launch.buffers) + len(launch.constants)
        assert ".maxntid {}, {}, {}".format(*export.block) in body
        assert export.waits_for_itself == ("griddepcontrol.wait" in body)


def test_only_a_kernel_that_prepares_nothing_lets_the_next_start_before_its_own_wait(kernels):
    first = {
        launch.kernel.split("_")[1]: re.search(r"griddepcontrol\.(\w+)", body)[1]
        for launch, _, _, body in kernels
    }
    assert first == {"dot": "wait", "pointwise": "launch_dependents"}


def test_no_kernel_starts_beside_the_splits_of_attention():
    program = df.parse_text("""
        q = @param:q -> f16[8,4,64]
        k = @param:k -> f16[8,2048,64]
        y = attention(q, k, k)
    """)
    ptx = read_stage(program, "asm", arch="sm_90")
    merge = re.search(r"(?s)\.entry \w+_merge\(.*?griddepcontrol\.(\w+)", ptx)
    assert merge[1] == "wait"


@pytest.mark.parametrize("shape", [Shape("bf16", (2, 3)), Shape("bool"), Shape("i64", (4, 1))])
def test_a_capsule_describes_memory_and_keeps_its_owner(shape):
    owner = np.empty(0)
    alive = weakref.ref(owner)
    capsule = dlpack.make(0x7000, shape, 0, owner)
    del owner
    assert dlpack.read(capsule) == (0x7000, shape)
    assert alive() is not None
    del capsule
    gc.collect()
    assert alive() is None


def test_a_strided_tensor_is_refused():
    with pytest.raises(InputError, match="must be contiguous"):
        dlpack.read(np.ones((2, 3)).T.__dlpack__())


@pytest.fixture
def torch():
    require("cuda")
    return pytest.importorskip("torch")


def test_torch_tensors_go_in_and_out_on_any_stream(torch):
    executable, inputs = compiled_layers("cuda"), layer_inputs()
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            tensors = {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
            results = [torch.from_dlpack(output) for output in executable.submit(tensors)]
            executable.submit(layer_inputs(seed=1))
            assert_layers_right([result.cpu() for result in results], inputs)


def test_torch_tensors_may_be_unaligned_or_receive_outputs(torch):
    executable, inputs = compiled_layers("cuda"), layer_inputs()
    unaligned = torch.empty(33, device="cuda")[1:].view(4, 8).copy_(torch.from_numpy(inputs["x"]))
    outputs = [torch.empty(shape.lens, device="cuda") for shape in executable.get_output_shapes()]
    executable.submit({**inputs, "x": unaligned}, outputs)
    assert_layers_right([output.cpu() for output in outputs], inputs)


def test_a_product_of_one_wave_takes_over_half_of_a_multiprocessors_memory():
    text = "x = @param:x -> f16[512,128]\nw = @literal{seed=1} -> f16[128,512]\ny = dot(x, w)"
    archive = df.compile(df.parse_text(text), "cuda", arch="sm_90")._archive
    (launch,) = archive.plan("main").commands
    export = read_exports(archive.read_member(launch.file))[launch.kernel]
    assert export.memory_for([133, 1, 1], units=132) == export.shared_memory < 100_000
    assert export.memory_for([132, 1, 1], units=132) > 228 * 1024 // 2

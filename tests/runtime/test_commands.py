"""Fills and copies, which CUDA, ROCm and Vulkan record by themselves."""

import numpy as np
import pytest

from dotfuse.dialects.dims import Sizes
from dotfuse.runtime.arrays import download, upload
from dotfuse.runtime.cuda.graph import Graph
from dotfuse.runtime.cuda.kernels import CudaKernels
from dotfuse.runtime.opening import open_queue
from dotfuse.runtime.plan import Copy, Fill, Place, Stage
from dotfuse.runtime.rocm.kernels import HipKernels
from dotfuse.runtime.rocm.runner import Calls
from dotfuse.runtime.vulkan.kernels import VulkanKernels
from dotfuse.runtime.vulkan.recording import Recorder
from tests.support import require


@pytest.mark.parametrize("api", ["vulkan", "cuda", "rocm"])
def test_fills_and_copies_touch_exactly_their_bytes(api):
    queue = open_queue(require(api))
    shapes = [(1, 0, 8), (1, 1, 1), (1, 1, 2), (1, 3, 10), (2, 2, 2), (2, 2, 8), (4, 4, 12)]
    fills = [
        Fill(Place(0, 16 * row + start), size, 0xA1B2C3D4 % 256**width, width)
        for row, (width, start, size) in enumerate(shapes)
    ]
    copies = [Copy(Place(0, 16 * row), Place(1, 17 * row + 1), 16) for row in range(len(shapes))]
    arrays = [np.arange(128, dtype=np.uint8), np.zeros(128, np.uint8)]
    filled, expected = (array.copy() for array in arrays)
    for fill in fills:
        filled[fill.target.offset :][: fill.size].view(f"<u{fill.pattern_size}")[:] = fill.pattern
    for copy in copies:
        expected[copy.target.offset :][:16] = filled[copy.source.offset :][:16]

    stages = [Stage.of(fills), Stage.of(copies)]
    with queue:
        slots = upload(queue, arrays)
        if api == "cuda":
            recorded = Graph(CudaKernels(queue, bytes), stages, slots, [], Sizes())
        elif api == "rocm":
            recorded = Calls(HipKernels(queue, bytes), fills + copies, [], Sizes())
        else:
            recorded = Recorder(VulkanKernels(queue, bytes), stages).record(slots, Sizes())
        recorded.launch(slots)
        download(queue, slots, arrays)
    np.testing.assert_array_equal(arrays, [filled, expected])

"""Times every CUDA kernel of this process, whoever launched it, through torch's profiler."""

import statistics
import warnings
from collections.abc import Callable

import torch
import torch._inductor.config  # The profiler would import it, for seconds, while others wait.
from torch.profiler import ProfilerActivity

from benchmarks.results import Kernel

_CALLS = 20


def profile_kernels(call: Callable[[], object]) -> list[Kernel]:
    """One call's kernels in order, each with its median time. The call must wait for them."""
    torch.cuda.init()
    with warnings.catch_warnings(action="ignore"):
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(_CALLS):
                call()
        events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    launches = [
        Kernel(event.name, event.time_range.elapsed_us() * 1e-6)
        for event in events
        if event.device_type == torch.autograd.DeviceType.CUDA
        and not event.name.startswith(("Memcpy", "Memset"))
    ]
    if not launches:
        raise RuntimeError("the profiler saw no kernel")
    # The profiler can miss the first launches, so calls are counted back from the last.
    count = -(-len(launches) // _CALLS)
    kernels = []
    for position in range(-count, 0):
        name = launches[position].name
        repeats = [kernel.seconds for kernel in launches[position::-count] if kernel.name == name]
        kernels.append(Kernel(name, statistics.median(repeats)))
    return kernels

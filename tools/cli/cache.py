"""`dotfuse cache`."""

from argparse import Namespace

from dotfuse.pipelines.cache import Cache
from dotfuse.tools.cli.console import Console


def run(options: Namespace, console: Console) -> None:
    cache = Cache.default()
    if options.clear:
        cache.clear()
    size = cache.size()
    console.result(
        f"{cache.folder} holds {size / 1e6:.1f} MB, of at most {cache.limit / 1e6:.0f} MB",
        {"folder": str(cache.folder), "bytes": size, "limit": cache.limit},
    )

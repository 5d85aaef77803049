"""dotfuse beside its peers, in one run, with every output checked: `python -m benchmarks`."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # That peer would report its use to its maker.

"""Contestants that misbehave in each way that the contest must survive."""

import os
import signal
import time
from pathlib import Path

import numpy as np

EXPECTED = np.arange(4, dtype=np.float32)


def write_reference(path: Path) -> None:
    np.save(path, EXPECTED)


class Fake:
    def __init__(self, fault: str, seconds: float) -> None:
        if fault == "raises":
            raise ValueError("no such kernel")
        self.fault, self.seconds, self.timed = fault, seconds, False

    def checked(self) -> np.ndarray:
        return EXPECTED * np.nan if self.fault == "decays" and self.timed else EXPECTED

    def measure(self, measures: tuple[str], seconds: float) -> dict[str, float]:
        if self.fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hangs":
            time.sleep(600)
        self.timed = True
        return {"host": self.seconds}

    def facts(self) -> tuple[str, int, int]:
        return "fake", 1, 0

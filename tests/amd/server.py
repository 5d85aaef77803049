"""Answers the requests of hip.c, one at a time, until its process ends."""

import os
import signal
import socket
import struct
import sys
import traceback
from pathlib import Path

import numpy as np

from tests.amd import FAULTS, Fault
from tests.amd.memory import Arena
from tests.amd.objects import CodeObject
from tests.amd.waves import launch

_HEAD = struct.Struct("10Q")


class Server:
    """Each request gives the words of its reply. A module is known by its address."""

    def __init__(self, arena):
        self.arena, self.modules, self.kernels = arena, {}, [None]

    def load(self, chip, address, file, size, *_):
        elf = self.arena.at(file, size).tobytes()
        self.modules[address] = CodeObject(elf, chip, self.arena, address)
        return [address]

    def find(self, name, module, *_):
        self.kernels.append(kernel := self.modules[module].kernel(name))
        places = [word for place in kernel.explicit_arguments for word in place]
        return [len(self.kernels) - 1, len(places) // 2, *places]

    def launch(self, _, kernel, arguments, *sizes):
        """A fault does not fail the call, since IREE would give up the card for later tests."""
        try:
            launch(self.kernels[kernel], self.arena, arguments, sizes[:3], sizes[3:6], sizes[6])
        except Exception as error:
            _report(error)
        return [kernel]

    def answer(self, request):
        kind, *words = _HEAD.unpack_from(request)
        try:
            reply = (self.load, self.find, self.launch)[kind](
                request[_HEAD.size :].decode(), *words
            )
        except Exception as error:
            _report(error)
            reply = [0]
        return struct.pack(f"{len(reply)}Q", *reply)


def _report(error):
    describe = (
        traceback.format_exception_only if type(error) is Fault else traceback.format_exception
    )
    text = "".join(describe(error))
    sys.stderr.write(text)
    with Path(os.environ[FAULTS], str(os.getppid())).open("a") as faults:
        faults.write(text)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    np.seterr(all="ignore")
    channel, server = socket.socket(fileno=0), Server(Arena(descriptor=3))
    while request := channel.recv(4096):
        channel.send(server.answer(request))

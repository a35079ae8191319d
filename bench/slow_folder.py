"""A folder that stands in for a file server, in a process that has preloaded `slow_folder.c`."""

import ctypes
import os
import subprocess
from pathlib import Path

BeforeRead = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
_COUNTS = ["calls", "bytes_read", "in_flight", "most_in_flight", "round_trips"]


class Server(ctypes.Structure):
    _fields_ = (
        ("folder", ctypes.c_char * 4096),
        ("delay_ns", ctypes.c_long),
        ("before_read", BeforeRead),
        *((name, ctypes.c_long) for name in _COUNTS),
    )

    def count_anew(self):
        self.calls = self.bytes_read = self.most_in_flight = self.round_trips = 0


def build(folder):
    """Returns the library for LD_PRELOAD."""
    library, source = Path(folder, "slow_folder.so"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return str(library)


def serve(folder, delay=0.001):
    """From now on, each call for a path that starts with `folder` takes `delay` seconds."""
    server = Server.in_dll(ctypes.CDLL(None), "slow_folder")
    server.folder, server.delay_ns = os.fsencode(os.path.realpath(folder)), round(delay * 1e9)
    server.count_anew()
    return server

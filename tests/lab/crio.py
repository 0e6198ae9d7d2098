"""Stands in for a CRI-O that is serving the kubelet, and notes its reload in /run/reloaded."""

import signal
import socket
from pathlib import Path

SOCKET = Path("/run/crio/crio.sock")

Path("/proc/self/comm").write_text("crio")
signal.signal(signal.SIGHUP, lambda *_: Path("/run/reloaded").touch())
SOCKET.parent.mkdir(exist_ok=True)
with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as kubelet:
    server.bind(str(SOCKET))
    server.listen()
    kubelet.connect(str(SOCKET))
    with server.accept()[0]:
        Path("/run/started").touch()
        while True:
            signal.pause()

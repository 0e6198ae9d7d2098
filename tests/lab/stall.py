"""Run on node 1: makes the open registry hang on one blob until /run/stalled is removed, or for 45 s at most.

It takes a lease on the blob's file, and the kernel then holds up whoever opens it.
"""

import fcntl
import os
import signal
import sys
import time
from pathlib import Path


def main(digest: str) -> None:
    blob = f"/var/lib/registry/docker/registry/v2/blobs/sha256/{digest[:2]}/{digest}/data"
    marker = Path("/run/stalled") / digest
    marker.parent.mkdir(exist_ok=True)
    marker.touch()
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    fcntl.fcntl(os.open(blob, os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_WRLCK)
    if os.fork() == 0:
        os.closerange(0, 3)
        while marker.exists():
            time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])

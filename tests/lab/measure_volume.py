"""Times a pod whose image volume is the model: `tests/lab/run.sh measure_volume`, after the benchmark `huge-model`."""

import os
import re
import time
from pathlib import Path

from harness import BUSYBOX, NAMESPACE, PREFIX, REGISTRY, wait_for
from measure_start import ROUNDS, WITH, WITHOUT
from results import publish, spread
from test_unpacking import CTR, UnpackingNode, with_volume

IMAGE = f"{REGISTRY}/lab/model:1"
MIB = 1 << 20
# What is left for the page cache and for the programs that a pull starts.
MEMORY = 1536 * MIB


def take_memory() -> bytes:
    """Keeps all but MEMORY from every other use, for as long as the result lives."""
    available = int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024
    return b"\1" * max(0, available - MEMORY)


class ImageVolume(UnpackingNode):
    def written_and_stored(self) -> tuple[int, int]:
        """In bytes. All of the lab writes to the node's disk, but little beside a pull."""
        os.sync()
        device = self.lab.on(1, "stat", "--format=%Hd:%Ld", "/var/lib").strip()
        sectors = Path(f"/sys/dev/block/{device}/stat").read_text().split()[6]
        return int(sectors) * 512, int(self.lab.on(1, "sh", "-c", "du -sxB1 /var/lib || true").split()[0])

    def once(self, setup: str, name: str) -> list[float]:
        lab = self.lab
        lab.kubectl("-n", NAMESPACE, "delete", "configmap", "nearpull-bypass", "--ignore-not-found")
        if setup == WITH:
            lab.wait_mirrored()
            wait_for("unpacking to be active", lambda: self.status().get("active"))
        else:
            lab.kubectl("-n", NAMESPACE, "create", "configmap", "nearpull-bypass")
            wait_for(
                "the mirror to go", lambda: "7439" not in lab.on(1, "sh", "-c", "cat /etc/containerd/certs.d/*/*.toml")
            )
        before = self.written_and_stored()
        began = time.monotonic()
        lab.start_pod(name, BUSYBOX, spec=with_volume(IMAGE))
        lab.wait_running(name)
        seconds = time.monotonic() - began
        wait_for("its files", lambda: lab.kubectl("exec", name, "--", "ls", "/volume/models/openai-community"))
        lab.kubectl("delete", "pod", name, "--grace-period=1")
        wait_for("a whole image", lambda: "incomplete" not in lab.on(1, *CTR, "images", "check"))
        grown = [(now - then) / MIB for now, then in zip(self.written_and_stored(), before, strict=True)]
        lab.forget(1, "lab/model")
        lab.on(1, "sh", "-c", f"{lab.binary} rm {IMAGE} || true")
        return [seconds, *grown]

    def test_model(self) -> None:
        layer = str(PREFIX / "images/layers/model-Gzip")
        self.lab.on(1, "crane", "--insecure", "append", "-b", BUSYBOX, "-f", layer, "-t", IMAGE)
        runs: dict[str, list[list[float]]] = {WITHOUT: [], WITH: []}
        taken = take_memory()
        for number in range(ROUNDS):
            for turn, setup in enumerate(sorted(runs, reverse=number % 2 == 1)):
                runs[setup].append(self.once(setup, f"model-{number}-{turn}"))
        del taken
        header = [
            f"The model as an image volume ({ROUNDS} rounds)",
            "Until its pod runs, s",
            "MiB written",
            "MiB stored",
        ]
        publish("pod-volume", header, [[setup, *map(spread, zip(*own, strict=True))] for setup, own in runs.items()])

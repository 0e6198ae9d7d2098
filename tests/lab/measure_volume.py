"""Times a pod whose image volume is the model: `tests/lab/run.sh measure_volume`, after the benchmark `huge-model`."""

import os
import time

from harness import BUSYBOX, NAMESPACE, PREFIX, REGISTRY, wait_for
from measure_start import ROUNDS, WITH, WITHOUT
from results import publish, spread
from test_unpacking import CTR, UnpackingNode, with_volume

IMAGE = f"{REGISTRY}/lab/model:1"


class ImageVolume(UnpackingNode):
    def once(self, setup: str, name: str) -> float:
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
        os.sync()
        began = time.monotonic()
        lab.start_pod(name, BUSYBOX, spec=with_volume(IMAGE))
        lab.wait_running(name)
        seconds = time.monotonic() - began
        wait_for("its files", lambda: lab.kubectl("exec", name, "--", "ls", "/volume/models/openai-community"))
        lab.kubectl("delete", "pod", name, "--grace-period=1")
        wait_for("a whole image", lambda: "incomplete" not in lab.on(1, *CTR, "images", "check"))
        lab.forget(1, "lab/model")
        lab.on(1, "sh", "-c", f"{lab.binary} rm {IMAGE} || true")
        return seconds

    def test_model(self) -> None:
        layer = str(PREFIX / "images/layers/model-Gzip")
        self.lab.on(1, "crane", "--insecure", "append", "-b", BUSYBOX, "-f", layer, "-t", IMAGE)
        times: dict[str, list[float]] = {WITHOUT: [], WITH: []}
        for number in range(ROUNDS):
            for turn, setup in enumerate(sorted(times, reverse=number % 2 == 1)):
                times[setup].append(self.once(setup, f"model-{number}-{turn}"))
        header = [f"The model as an image volume ({ROUNDS} rounds)", "Seconds until its pod runs"]
        publish("pod-volume", header, [[setup, spread(seconds)] for setup, seconds in times.items()])

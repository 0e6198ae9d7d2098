"""Times a DaemonSet's rollout over four nodes: `tests/lab/run.sh measure_rollout`. It runs as measure_start does."""

import os
import statistics
import time
from collections import defaultdict

import measure_start
from harness import BUSYBOX, NAMESPACE, wait_for
from measure_start import ROUNDS, WITH, WITHOUT
from results import publish, spread
from warming import wait_peers_ready, workload

NODES = range(1, 5)
PRESENT = "The image already present"
FIELDS = (
    "{.spec.nodeName},{.spec.containers[0].image},{.metadata.deletionTimestamp},{.status.containerStatuses[0].ready}"
)
WATCH = f"""kubectl get pods -l app=real --watch -o jsonpath='{FIELDS}{{"\\n"}}' |
    while read -r line; do echo "$(date +%s.%N),$line"; done >/run/pods.csv"""


class Rollout(measure_start.NewNodes):
    nodes = len(NODES)

    def roll(self, image: str) -> list[float]:
        """Returns the whole time, and then each pod's downtime in the order of their turns."""
        lab, log = self.lab, "/run/pods.csv"
        os.sync()
        began = time.time()
        containers = [{"name": "main", "image": image, "command": ["/pause"]}]
        lab.apply(workload("DaemonSet", "real", {"containers": containers}))
        lab.kubectl("rollout", "status", "daemonset/real", "--timeout=380s")
        stopped: dict[str, float] = {}
        ready: dict[str, float] = {}
        for at, node, of, deleted, is_ready in (line.split(",") for line in lab.on(1, "cat", log).splitlines()):
            if float(at) > began and (deleted or (of == image and is_ready == "true")):
                (stopped if deleted else ready).setdefault(node, float(at))
        return [max(ready.values()) - began, *(ready[node] - at for node, at in stopped.items() if node in ready)]

    def prepare(self, setup: str, image: str) -> None:
        lab = self.lab
        lab.kubectl("-n", NAMESPACE, "delete", "configmap", "nearpull-bypass", "--ignore-not-found")
        if setup != WITH:
            lab.kubectl("-n", NAMESPACE, "create", "configmap", "nearpull-bypass")
        self.roll(BUSYBOX)
        for node in NODES if setup != PRESENT else []:
            lab.forget(node, "lab/real")
            lab.on(node, "sh", "-c", f"{lab.binary} rm {image} || true")
        for node in NODES if setup == WITH else []:
            lab.wait_mirrored(node)
        # Until the Nodes' lists of images have caught up.
        time.sleep(12 if setup == WITH else 0)

    def test_rollout(self) -> None:
        lab, image = self.lab, self.push_real_image()
        for node in NODES:
            self.route(node)
            lab.kubectl("label", "--overwrite", "node", f"node{node}", "cache=True")
        wait_for("the peers", lambda: len(lab.nearpull_pods()) == len(NODES))
        wait_peers_ready(lab, *NODES)
        lab.write(1, "/run/watch.sh", WATCH)
        lab.on(1, "sh", "-c", "sh /run/watch.sh >/dev/null 2>&1 </dev/null &")
        self.roll(BUSYBOX)
        self.roll(image)

        times: dict[str, list[list[float]]] = defaultdict(list)
        for number in range(ROUNDS):
            for setup in [PRESENT, *([WITH, WITHOUT] if number % 2 else [WITHOUT, WITH])]:
                self.prepare(setup, image)
                times[setup].append(self.roll(image))
                print(f"{setup}: {[round(it, 1) for it in times[setup][-1]]}", flush=True)

        def row(setup: str) -> list[str]:
            cells = [(whole, first, statistics.mean(later), max(later)) for whole, first, *later in times[setup]]
            return [setup, *map(spread, zip(*cells, strict=True))]

        header = [
            f"A rollout over four nodes ({ROUNDS} rounds)",
            "In all, s",
            "First pod down, s",
            "Later pods, s",
            "The worst of those, s",
        ]
        publish("rollout", header, [row(it) for it in (WITHOUT, WITH, PRESENT)])

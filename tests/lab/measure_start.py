"""Times pods' starts on new nodes, with and without nearpull: `tests/lab/run.sh measure_start`. CI does not run it.

docs/benchmarks.md has the method. Run benches/packages.sh first, and set LAB_BINARY to a release build.

    LAB_ROUNDS    how often each case is run (default 3)
    LAB_PUBLISH   if set, the results replace those in docs/benchmarks.md
"""

import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from harness import BUSYBOX, PREFIX, REGISTRY, ROOT, Json, Scenario
from results import publish, spread
from warming import TAINT, start_pod, wait_peers_ready

NODE = 2
ROUNDS = int(os.environ.get("LAB_ROUNDS", 3))
NOT_READY_FOR = 20

SLOW_REGISTRY = "198.51.100.1:5001"
NGINX = f"""
user root; pid /run/nginx.pid; events {{}}
http {{
  access_log off; proxy_max_temp_file_size 0; limit_rate 20m;
  server {{ listen {SLOW_REGISTRY}; location / {{ proxy_pass http://{REGISTRY}; }} }}
}}"""

WITHOUT, WITH = "Without nearpull", "With nearpull"
PARALLEL, TAINTED = "With it and parallel pulls", "With it and the startup taint"

Times = dict[str, list[float]]


def in_rounds(*setups: str) -> Iterator[str]:
    """Each round starts with another setup, so that drift hits all alike."""
    for number in range(ROUNDS):
        yield from setups[number % len(setups) :] + setups[: number % len(setups)]


def report(name: str, title: str, times: Times) -> None:
    def row(setup: str) -> list[str]:
        return [setup, spread(times[setup]), f"{statistics.median(times[WITHOUT]) / statistics.median(times[setup]):.2f}"]

    publish(name, [f"{title} ({ROUNDS} rounds)", "Seconds", "Times sooner"], [row(setup) for setup in times])


class NewNodes(Scenario):
    containerd = os.environ.get("LAB_CONTAINERD", "2")
    nginx = NGINX
    registries: Sequence[str] = [SLOW_REGISTRY]

    @classmethod
    def more_values(cls) -> Json:
        return {}

    @classmethod
    def route(cls, node: int) -> None:
        for it in cls.registries:
            cls.lab.write(node, f"/etc/containerd/certs.d/{it}/hosts.toml", f'server = "http://{it}"\n[host."http://{it}"]\n')

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        lab = cls.lab
        lab.write(1, "/run/nginx.conf", cls.nginx)
        lab.on(1, "sh", "-c", "mkdir -p /var/lib/nginx && nginx -c /run/nginx.conf -e /run/nginx.log >/dev/null 2>&1")
        cls.route(1)
        lab.kubectl("label", "node", "node1", "cache=True")
        # The lab's disk is the whole machine's.
        room = {"minFree": "1GiB"}
        values: Json = {"nodeSelector": {"cache": "True"}, "cache": room, "unpack": room, "prefetch": room}
        values["guard"] = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}
        lab.install(values | cls.more_values(), files=[ROOT / "config/helm/recommended.yaml"])
        wait_peers_ready(lab, 1)

    def tearDown(self) -> None:
        self.assertEqual(self.lab.pull_failures(), [])

    def boot(self, setup: str) -> None:
        """Boots a node as far as containerd."""
        flags = [f"--serialize-image-pulls={setup != PARALLEL}", f"--node-labels=cache={setup != WITHOUT}"]
        self.lab.add(NODE, *flags, taint=f"{TAINT}:NoSchedule" if setup == TAINTED else None)
        self.route(NODE)
        os.sync()

    def when_ready(self, name: str) -> float:
        self.lab.kubectl("wait", name, "--for=create", "--for=condition=Ready", "--timeout=300s")
        return time.time()

    def join(self, pod: str, not_ready_for: float = 0) -> tuple[float, float]:
        """Starts the kubelet. Returns that time, or with a delay the time of the node's being Ready, and the pod's."""
        with ThreadPoolExecutor() as pool:
            pod_ready = pool.submit(self.when_ready, f"pod/{pod}")
            # The kubelet should not share the processor with kubectl's own start.
            time.sleep(0.5)
            began = time.time()
            self.lab.start(NODE, "kubelet")
            if not_ready_for:
                time.sleep(not_ready_for)
                node_ready = pool.submit(self.when_ready, f"node/node{NODE}")
                self.lab.set_pod_network(NODE, True)
                began = node_ready.result()
            return began, pod_ready.result()

    def run_five(self, name: str, images: list[str], spec: Json | None = None) -> float:
        def container(index: int, command: str) -> Json:
            return {"name": f"c{index}", "image": images[index], "command": [command]}

        inits, others = [container(it, "true") for it in (0, 1)], [container(it, "/pause") for it in (2, 3, 4)]
        self.lab.start_pod(name, "", NODE, {"initContainers": inits, "containers": others} | (spec or {}))
        began = time.time()
        return self.when_ready(f"pod/{name}") - began

    def push_real_image(self) -> str:
        image, layers = f"{REGISTRY}/lab/real:1", []
        for group in ("documentation", "compiler", "python", "database"):
            layer = PREFIX / f"images/{group}.tar.gz"
            if not layer.exists():
                command = ["tar", "--sort=name", "-C", f"{PREFIX}/images/files/{group}", "-czf", f"{layer}.part", "."]
                subprocess.run(command, check=True, timeout=600)
                os.rename(f"{layer}.part", layer)
            layers += ["-f", str(layer)]
        self.lab.on(1, "crane", "--insecure", "append", "-b", BUSYBOX, *layers, "-t", image)
        return image.replace(REGISTRY, SLOW_REGISTRY)


class Start(NewNodes):
    def test_1_tiny_pod_and_then_five_images(self) -> None:
        lab = self.lab
        image = lab.push_image("tiny:1", megabytes=0.1)
        five = [lab.push_image(f"five:{it}", megabytes=60).replace(REGISTRY, SLOW_REGISTRY) for it in range(5)]
        tiny: Times = defaultdict(list)
        cold: Times = defaultdict(list)
        for setup in in_rounds(WITHOUT, WITH, TAINTED):
            self.boot(setup)
            start_pod(lab, "tiny", image, NODE)
            began, ready = self.join("tiny")
            tiny[setup].append(ready - began)
            if setup == WITH:
                lab.wait_mirrored(NODE)
            if setup != TAINTED:
                cold[setup].append(self.run_five("five", five))
            lab.remove(NODE)
        report("pod-tiny", "A tiny pod on a new node that is Ready at once", tiny)
        report("pod-five", "A pod of five images on a running node", cold)

    def join_for_real_image(self, setups: list[str], not_ready_for: float) -> Times:
        lab, image = self.lab, self.push_real_image()
        times: Times = defaultdict(list)
        for setup in in_rounds(*setups):
            self.boot(setup)
            lab.set_pod_network(NODE, not not_ready_for)
            start_pod(lab, "real", image, NODE)
            began, ready = self.join("real", not_ready_for)
            times[setup].append(ready - began)
            print(f"{setup}: {ready - began:.1f} s", flush=True)
            lab.remove(NODE)
        return times

    def test_2_real_image(self) -> None:
        # With serial pulls, chance decides whether nearpull's own image goes first. So that setup runs twice a round.
        times = self.join_for_real_image([WITHOUT, WITH, WITH, PARALLEL, TAINTED], 0)
        report("pod-real", "A new node that is Ready at once", times)

    def test_3_real_image_on_a_node_that_is_not_ready_at_first(self) -> None:
        times = self.join_for_real_image([WITHOUT, WITH], NOT_READY_FOR)
        report("pod-not-ready", f"A new node that is NotReady for {NOT_READY_FOR} s, from Ready", times)

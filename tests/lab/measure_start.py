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
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from harness import BUSYBOX, PREFIX, REGISTRY, ROOT, Json, Scenario, wait_for
from results import publish, spread
from start_steps import STEPS, read_steps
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

WITHOUT, WITH, WITH_PEER = "Without nearpull", "With nearpull", "With nearpull and a warm peer"


@dataclass(frozen=True)
class Case:
    setup: str
    is_serial: bool


Times = dict[Case, list[float]]


def in_rounds(*setups: str) -> Iterator[Case]:
    """Each round starts with another case, so that drift hits all alike."""
    cases = [Case(setup, is_serial) for is_serial in (True, False) for setup in setups]
    for number in range(ROUNDS):
        yield from cases[number % len(cases) :] + cases[: number % len(cases)]


def rows_of(times: Times) -> list[list[str]]:
    setups = [setup for setup in (WITHOUT, WITH, WITH_PEER) if Case(setup, True) in times]
    return [[setup, *(spread(times[Case(setup, is_serial)]) for is_serial in (True, False))] for setup in setups]


def median(times: Times, setup: str, is_serial: bool) -> float:
    return statistics.median(times[Case(setup, is_serial)])


def report(name: str, title: str, times: Times, derived: dict[str, Callable[[bool], str]]) -> None:
    rows = rows_of(times) + [[label, cell(True), cell(False)] for label, cell in derived.items()]
    publish(name, [f"{title} ({ROUNDS} rounds)", "Serial pulls, s", "Parallel pulls, s"], rows)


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

    def boot(self, case: Case) -> None:
        """Boots a node as far as containerd."""
        has_nearpull = case.setup != WITHOUT
        flags = [f"--serialize-image-pulls={case.is_serial}", f"--node-labels=cache={has_nearpull}"]
        self.lab.add(NODE, *flags, taint=f"{TAINT}:NoSchedule" if has_nearpull else None)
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
        present: Times = defaultdict(list)
        steps: dict[Case, list[dict[str, float]]] = defaultdict(list)
        for case in in_rounds(WITHOUT, WITH):
            self.boot(case)
            start_pod(lab, "tiny", image, NODE)
            began, ready = self.join("tiny")
            tiny[case].append(ready - began)
            steps[case].append(read_steps(lab, NODE, began))
            cold[case].append(self.run_five("five", five))
            present[case].append(self.run_five("five-again", five))
            lab.remove(NODE)

        def later(is_serial: bool) -> str:
            return f"**{median(tiny, WITH, is_serial) - median(tiny, WITHOUT, is_serial):.1f}**"

        def floor(is_serial: bool) -> list[float]:
            return present[Case(WITHOUT, is_serial)] + present[Case(WITH, is_serial)]

        def gone(is_serial: bool) -> str:
            least = statistics.median(floor(is_serial))
            without, with_it = (median(cold, setup, is_serial) - least for setup in (WITHOUT, WITH))
            return f"**{1 - with_it / without:.0%}**"

        def step_cell(setup: str, step: str) -> str:
            seconds = [each[step] for each in steps[Case(setup, True)] if step in each]
            return f"{statistics.median(seconds):.2f}" if seconds else ""

        report("pod-tiny", "A tiny pod, from the start of a new node's kubelet", tiny, {"Later by": later})
        derived = {"Its images present": lambda it: spread(floor(it)), "Share of the wait that is gone": gone}
        report("pod-five", "A pod of five images, on a running node", cold, derived)
        rows = [[step, step_cell(WITHOUT, step), step_cell(WITH, step)] for step in STEPS]
        publish("node-start", ["Seconds from the kubelet's start", WITHOUT, WITH], rows)
        self.assertEqual([step for step in STEPS if step not in steps[Case(WITH, True)][0]], [], "not in the logs")

    def join_for_real_image(self, setups: list[str], not_ready_for: float) -> Times:
        lab, image = self.lab, self.push_real_image()
        times: Times = defaultdict(list)
        for case in in_rounds(*setups):
            if case.setup == WITH_PEER:
                lab.on(1, lab.binary, "warm", image)
            self.boot(case)
            lab.set_pod_network(NODE, not not_ready_for)
            start_pod(lab, "real", image, NODE)
            began, ready = self.join("real", not_ready_for)
            times[case].append(ready - began)
            print(f"{case}: {ready - began:.1f} s", flush=True)
            lab.remove(NODE)
            if case.setup == WITH_PEER:
                wait_for("the peer to be cold", lambda: lab.on(1, lab.binary, "rm", image))
        return times

    def test_2_real_image(self) -> None:
        times = self.join_for_real_image([WITHOUT, WITH, WITH_PEER], 0)

        def sooner(setup: str) -> Callable[[bool], str]:
            return lambda is_serial: f"**{median(times, WITHOUT, is_serial) / median(times, setup, is_serial):.2f}**"

        derived = {"Times sooner": sooner(WITH), "Times sooner with the peer": sooner(WITH_PEER)}
        report("pod-real", "A real image, from the start of a new node's kubelet", times, derived)

    def test_3_real_image_on_a_node_that_is_not_ready_at_first(self) -> None:
        times = self.join_for_real_image([WITHOUT, WITH], NOT_READY_FOR)
        report("pod-not-ready", f"The same, from Ready, on a node that takes {NOT_READY_FOR} s to get there", times, {})

"""Times each step from a new node's kubelet to a ready pod: `tests/lab/run.sh measure_start`. CI does not run it.

One cluster serves every round. A node joins it with a tiny pod waiting, in turn with and without nearpull, and is
then deleted. Set LAB_BINARY to a release build. LAB_ROUNDS is the number of joins for each column (default 5).
"""

import os
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime

from harness import ROOT, Lab, Scenario
from warming import TAINT, start_pod, wait_peers_ready

NODE = 2
PAGE = ROOT / "docs/benchmarks.md"
READY = "The tiny pod is ready"

# What each step leaves in the log of the kubelet, of containerd, or of one of nearpull's containers.
STEPS = {
    "The node is registered": ("kubelet", r"Successfully registered node"),
    "The kubelet begins with nearpull's volumes": ("kubelet", r'pod="nearpull/nearpull-(?!guard)'),
    "They are mounted": ("containerd", r"RunPodSandbox for \S+?name:\W*nearpull-(?!guard)"),
    "Its sandbox runs": ("containerd", r"PullImage \S+/nearpull:"),
    "Its image is pulled": ("containerd", r"PullImage \S+/nearpull:\S+ returns"),
    "The mirror entry is written": ("agent", r"_default/hosts\.toml"),
    "The proxy listens": ("serve", r"listening"),
    "The taint is lifted": ("agent", r"Lifted the taint"),
    "The tiny pod's volumes are mounted": ("containerd", r"RunPodSandbox for \S+?name:\W*tiny"),
    "The tiny pod's image is pulled": ("containerd", r"PullImage \S+/tiny:\S+ returns"),
}


@dataclass(frozen=True)
class Case:
    has_nearpull: bool
    is_serial: bool

    def __str__(self) -> str:
        return f"{'With' if self.has_nearpull else 'Without'}, {'serial' if self.is_serial else 'parallel'} pulls"


CASES = [Case(has_nearpull, is_serial) for is_serial in (True, False) for has_nearpull in (False, True)]


def timestamp(line: str) -> float:
    if klog := re.match(r"[IWE](\d\d)(\d\d) (\S+)", line):
        return datetime.fromisoformat(f"{datetime.now().year}-{klog[1]}-{klog[2]}T{klog[3]}").timestamp()
    return datetime.fromisoformat(line.removeprefix('time="').split()[0].rstrip('"')).timestamp()


def read_log(lab: Lab, program: str) -> list[str]:
    if program in ("kubelet", "containerd"):
        return (lab.dir / f"logs/node{NODE}-{program}.log").read_text().splitlines()
    files = (lab.dir / f"state/node{NODE}/var-log/pods").glob(f"nearpull_*/{program}/0.log")
    return [line for file in files for line in file.read_text().splitlines()]


def join(lab: Lab, case: Case, image: str) -> dict[str, float]:
    """Returns the seconds from the kubelet's start to each step that the logs show."""
    flags = [f"--serialize-image-pulls={case.is_serial}", f"--node-labels=cache={case.has_nearpull}"]
    lab.add(NODE, *flags, taint=f"{TAINT}:NoSchedule" if case.has_nearpull else None)
    start_pod(lab, "tiny", image, NODE)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lab.kubectl, "wait", "pod/tiny", "--for=condition=Ready", "--timeout=120s")
        # The kubelet should not share the processor with kubectl's own start.
        time.sleep(0.5)
        started = time.time()
        lab.start(NODE, "kubelet")
        waiting.result()
    seconds = {READY: time.time() - started}
    for step, (program, pattern) in STEPS.items():
        if line := next((line for line in read_log(lab, program) if re.search(pattern, line, re.IGNORECASE)), None):
            seconds[step] = timestamp(line) - started
    lab.remove(NODE)
    return seconds


def table(rounds: dict[Case, list[dict[str, float]]]) -> str:
    def cell(case: Case, step: str) -> str:
        seconds = [each[step] for each in rounds[case] if step in each]
        spread = f" ({min(seconds):.1f} to {max(seconds):.1f})" if step == READY else ""
        return f"{statistics.median(seconds):.2f}{spread}" if seconds else ""

    def delay(case: Case) -> str:
        ready = [statistics.median(each[READY] for each in rounds[it]) for it in (case, Case(False, case.is_serial))]
        return f"**{ready[0] - ready[1]:.2f}**" if case.has_nearpull else ""

    rows = [["Seconds from the kubelet's start", *map(str, CASES)], ["---"] * (len(CASES) + 1)]
    rows += [[step, *(cell(case, step) for case in CASES)] for step in [*STEPS, READY]]
    rows += [["Later than without nearpull", *map(delay, CASES)]]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


class Start(Scenario):
    containerd = os.environ.get("LAB_CONTAINERD", "2")

    def test_join(self) -> None:
        lab = self.lab
        lab.kubectl("label", "node", "node1", "cache=True")
        lab.install({"nodeSelector": {"cache": "True"}}, files=[ROOT / "config/helm/recommended.yaml"])
        wait_peers_ready(lab, 1)
        rounds: dict[Case, list[dict[str, float]]] = {case: [] for case in CASES}
        for number in range(int(os.environ.get("LAB_ROUNDS", 5))):
            for index, case in enumerate(CASES):
                rounds[case].append(join(lab, case, lab.push_image(f"tiny:{number}.{index}", megabytes=0.1)))
        print(f"\n{table(rounds)}", flush=True)

        self.assertEqual(lab.pull_failures(), [])
        for case in CASES:
            if case.has_nearpull:
                self.assertEqual([step for step in STEPS if step not in rounds[case][0]], [], "not in the logs")
        if os.environ.get("LAB_PUBLISH"):
            block = r"(?s)(<!-- node-start -->\n).*?(<!-- end -->)"
            PAGE.write_text(re.sub(block, lambda found: f"{found[1]}{table(rounds)}\n{found[2]}", PAGE.read_text()))

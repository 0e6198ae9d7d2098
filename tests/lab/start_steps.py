"""Reads from a new node's logs when it took each step from its kubelet's start to a tiny pod."""

import re
from datetime import datetime

from harness import Lab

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


def timestamp(line: str) -> float:
    if klog := re.match(r"[IWE](\d\d)(\d\d) (\S+)", line):
        return datetime.fromisoformat(f"{datetime.now().year}-{klog[1]}-{klog[2]}T{klog[3]}").timestamp()
    return datetime.fromisoformat(line.removeprefix('time="').split()[0].rstrip('"')).timestamp()


def read_log(lab: Lab, node: int, program: str) -> list[str]:
    if program in ("kubelet", "containerd"):
        return (lab.dir / f"logs/node{node}-{program}.log").read_text().splitlines()
    files = (lab.dir / f"state/node{node}/var-log/pods").glob(f"nearpull_*/{program}/0.log")
    return [line for file in files for line in file.read_text().splitlines()]


def read_steps(lab: Lab, node: int, started: float) -> dict[str, float]:
    """The seconds from `started` to each step that the logs show."""
    seconds = {}
    for step, (program, pattern) in STEPS.items():
        lines = (line for line in read_log(lab, node, program) if re.search(pattern, line, re.IGNORECASE))
        if line := next(lines, None):
            seconds[step] = timestamp(line) - started
    return seconds

"""A lab cluster for scenarios, driven as a user would drive it: with helm, kubectl and a shell on each node."""

import base64
import gzip
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import unittest
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "config/helm/nearpull"
PREFIX = Path(os.environ.get("LAB_PREFIX", "/opt/lab"))
CONTAINERDS = {"1.6": [], "1.7": [PREFIX / "containerd/trixie/usr/bin"], "2": [PREFIX / "containerd/forky/usr/bin"]}

REGISTRY = "198.51.100.1:5000"
PRIVATE_REGISTRY = "198.51.100.1:5443"
BUSYBOX = f"{REGISTRY}/lab/busybox:1"
LOGIN = "lab:secret"
DOCKER_CONFIG = json.dumps({"auths": {PRIVATE_REGISTRY: {"auth": base64.b64encode(LOGIN.encode()).decode()}}})
NAMESPACE = "nearpull"


class CommandFailed(Exception):
    pass


def wait_for(what: str, condition: Callable[[], T | None], seconds: float = 120) -> T:
    """Returns the condition's first true value. A command that fails counts as "not yet"."""
    deadline = time.monotonic() + seconds
    while True:
        failure = None
        try:
            if value := condition():
                return value
        except CommandFailed as error:
            failure = error
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting for {what}") from failure
        time.sleep(0.25)


class Lab:
    def __init__(self, containerd: str) -> None:
        self.dir = Path(tempfile.mkdtemp(prefix="nearpull-lab-"))
        path = [*CONTAINERDS[containerd], PREFIX / "bin", os.environ["PATH"]]
        self._env = {**os.environ, "PATH": os.pathsep.join(map(str, path))}
        self.binary = f"{os.environ['LAB_BUILD']}/nearpull"
        # The digest and size of each pushed image's own layer.
        self.images: dict[str, tuple[str, int]] = {}

    def _cluster(self, command: str, *args: str, stdin: str = "") -> str:
        words = [str(ROOT / "tests/lab/cluster.sh"), command, str(self.dir), *args]
        done = subprocess.run(words, env=self._env, input=stdin, capture_output=True, text=True, timeout=400)
        if done.returncode != 0:
            raise CommandFailed(f"{command} {' '.join(args)}\n{done.stdout}{done.stderr}")
        return done.stdout

    # Nodes

    def up(self, nodes: int) -> None:
        self._cluster("up", str(nodes))
        self._cluster("image", "lab/nearpull:1", f"{os.environ['LAB_BUILD']}/layer.tar.gz", "/nearpull")

    def down(self) -> None:
        self._cluster("down")
        shutil.rmtree(self.dir)

    def join(self, node: int, *kubelet_flags: str, taint: str | None = None) -> None:
        """Starts another node, and returns before it registers."""
        self._cluster("join", str(node), *kubelet_flags, *([f"--register-with-taints={taint}"] if taint else []))

    def add(self, node: int, *kubelet_flags: str, taint: str | None = None) -> None:
        """Boots another node as far as containerd. `start(node, "kubelet")` then makes it join."""
        self._cluster("add", str(node), *kubelet_flags, *([f"--register-with-taints={taint}"] if taint else []))

    def set_pod_network(self, node: int, is_up: bool) -> None:
        """Without its CNI configuration a node is NotReady, as a cloud's is until the CNI's pod has started."""
        ours, aside = "/etc/cni/lab.d/10-lab.conflist", "/etc/cni/aside"
        source, target = (aside, ours) if is_up else (ours, aside)
        self.on(node, "sh", "-c", f"[ ! -e {source} ] || {{ cp {source} {target} && rm {source}; }}")

    def kill(self, node: int) -> None:
        self._cluster("kill", str(node))

    def remove(self, node: int) -> None:
        """Deletes a node with its disk, its logs, its Node and its pods. The number can then join again."""
        self._cluster("remove", str(node))

    def stop(self, node: int, program: str) -> None:
        self._cluster("stop", str(node), program)

    def start(self, node: int, program: str) -> None:
        self._cluster("start", str(node), program)

    def signal(self, node: int, program: str, signal: str) -> None:
        self.on(node, "kill", f"-{signal}", self.on(node, "cat", f"/run/{program}.pid").strip())

    def on(self, node: int, *command: str, stdin: str = "") -> str:
        return self._cluster("exec", str(node), *command, stdin=stdin)

    def write(self, node: int, path: str, text: str) -> None:
        """Only below /etc, /run, /var/lib and /var/log does a node have files of its own."""
        self.on(node, "install", "-D", "-m", "644", "/dev/stdin", path, stdin=text)

    # Kubernetes

    def kubectl(self, *args: str, stdin: str = "") -> str:
        return self.on(1, "kubectl", *args, stdin=stdin)

    def get(self, *args: str) -> Json:
        found: Json = json.loads(self.kubectl("get", *args, "-o", "json"))
        return found

    def apply(self, manifest: Json) -> None:
        self.kubectl("apply", "-f", "-", stdin=json.dumps(manifest))

    def create_pull_secret(self, namespace: str, name: str, docker_config: str) -> None:
        content = ["--type=kubernetes.io/dockerconfigjson", f"--from-literal=.dockerconfigjson={docker_config}"]
        self.kubectl("-n", namespace, "create", "secret", "generic", name, *content)

    def start_pod(self, name: str, image: str, node: int = 1, spec: Mapping[str, Any] | None = None) -> None:
        """The pod goes through the scheduler, so it waits for its node and heeds taints."""
        container = {"name": "main", "image": image, "command": ["/pause"], "imagePullPolicy": "Always"}
        usual = {"nodeSelector": {"kubernetes.io/hostname": f"node{node}"}, "containers": [container]}
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": usual | dict(spec or {})})

    def wait_running(self, name: str) -> None:
        wait_for(f"pod {name} to run", lambda: self.get("pod", name)["status"]["phase"] == "Running")

    def run_pod(self, name: str, image: str, spec: Mapping[str, Any] | None = None) -> None:
        """Starts a pod on node 1, waits until it runs, and deletes it."""
        self.start_pod(name, image, spec=spec)
        self.wait_running(name)
        self.kubectl("delete", "pod", name, "--wait=false")

    def pull_failures(self) -> list[str]:
        """Every failed pull that a kubelet has reported in the default namespace."""
        events = self.get("events", "--field-selector=type=Warning,involvedObject.kind=Pod")["items"]
        return [event["message"] for event in events if re.search(r"\bpull|Pull", event["message"])]

    # Images

    def push_image(self, name: str, megabytes: float = 1, private: bool = False, base: str = BUSYBOX) -> str:
        """Pushes the base image plus a layer that no other image has, and returns the image's full name."""
        image = f"{PRIVATE_REGISTRY if private else REGISTRY}/lab/{name}"
        with tempfile.NamedTemporaryFile(dir=self.dir) as layer:
            with gzip.open(layer, "wb", compresslevel=1) as packed, tarfile.open(fileobj=packed, mode="w|") as tar:
                entry = tarfile.TarInfo("data")
                entry.size = int(megabytes * 2**20)
                tar.addfile(entry, io.BytesIO(os.urandom(entry.size)))
            layer.flush()
            (self.dir / "config.json").write_text(DOCKER_CONFIG)
            crane = ["env", f"DOCKER_CONFIG={self.dir}", "crane", "--insecure"]
            self.on(1, *crane, "append", "-b", base, "-f", layer.name, "-t", image)
        top = json.loads(self.on(1, *crane, "manifest", image))["layers"][-1]
        self.images[image] = (top["digest"], top["size"])
        return image

    def forget(self, node: int, repository: str) -> None:
        """Deletes a repository's images from the node's containerd, so that the next pull fetches their layers."""
        ctr = ["ctr", "-n", "k8s.io"]
        rows = [row.split() for row in self.on(node, *ctr, "images", "list").splitlines()]
        digests = {row[2] for row in rows if repository in row[0]}
        names = [row[0] for row in rows if row[2] in digests]
        wait_for("its pods to go", lambda: repository not in self.on(node, *ctr, "containers", "list"))
        self.on(node, *ctr, "images", "remove", "--sync", *names)

    def downloads(self, image: str, by: str = "") -> int:
        """How many times over the registry has sent the image's own layer, to user agents starting with `by`."""
        digest, size = self.images[image]
        program = "private-registry" if image.startswith(PRIVATE_REGISTRY) else "registry"
        log = (self.dir / f"logs/node1-{program}.log").read_text()
        sent = re.findall(rf'"GET \S+/blobs/{digest}\S* HTTP/\S+" 20[06] (\d+) "" "{by}', log)
        return round(sum(map(int, sent)) / size)

    # nearpull

    def install(self, values: Mapping[str, Any] | None = None, wait: bool = True, files: Sequence[Path] = ()) -> None:
        """Installs or upgrades the chart, and waits until every node runs the new pod alone."""
        ours: Json = {"image": {"repository": f"{REGISTRY}/lab/nearpull", "tag": "1"}, "upgrade": {"minReadySeconds": 0}}
        # All nodes share this machine's disk, however full that is.
        ours["cache"] = {"minFree": "10MiB"}
        (self.dir / "values.json").write_text(json.dumps(ours))
        command = ["helm", "upgrade", "--install", "nearpull", str(CHART), "-n", NAMESPACE, "--create-namespace"]
        command += [f"--values={file}" for file in files]
        self.on(1, *command, "-f", str(self.dir / "values.json"), "-f", "-", stdin=json.dumps(values or {}))
        if wait:
            self.kubectl("-n", NAMESPACE, "rollout", "status", "daemonset/nearpull", "--timeout=150s")
            wait_for("the old pods to go", lambda: self._one_pod_a_node())

    def with_lab_image(self, manifest: str) -> str:
        return re.sub(r"registry\.example/nearpull:[\w.]+", f"{REGISTRY}/lab/nearpull:1", manifest)

    def _one_pod_a_node(self) -> bool:
        nodes = [pod["spec"].get("nodeName") for pod in self.nearpull_pods()]
        return len(nodes) == len(set(nodes))

    def uninstall(self) -> str:
        """Returns all that Helm prints."""
        return self.on(1, "sh", "-c", f"helm uninstall nearpull -n {NAMESPACE} 2>&1")

    def nearpull_pods(self, node: int | None = None) -> list[Json]:
        pods: list[Json] = self.get("pods", "-n", NAMESPACE, "-l", "app.kubernetes.io/component=node")["items"]
        return [pod for pod in pods if node is None or pod["spec"].get("nodeName") == f"node{node}"]

    def wait_mirrored(self, node: int = 1) -> None:
        """Waits until the node's containerd is told to use nearpull, and nearpull answers."""
        check = "cat /etc/containerd/certs.d/_default/hosts.toml && curl -fsS -m 5 http://127.0.0.1:7439/readyz"
        wait_for("the mirror config and the proxy", lambda: self.on(node, "sh", "-c", check))

    def kill_container(self, node: int, name: str) -> None:
        [pod] = self.nearpull_pods(node)
        [status] = [status for status in pod["status"]["containerStatuses"] if status["name"] == name]
        self.on(node, "ctr", "-n", "k8s.io", "task", "kill", "-s", "KILL", status["containerID"].split("/")[-1])

    def describe(self) -> str:
        script = f"""
            kubectl get pods -A -o wide; kubectl get events -A --sort-by=.lastTimestamp | tail -40
            tail -n 25 /var/log/pods/{NAMESPACE}_*/*/*.log; true"""
        return self.on(1, "timeout", "30", "sh", "-c", script)


class Scenario(unittest.TestCase):
    """The tests of one class share a fresh cluster, and run in the order of their names."""

    nodes: ClassVar[int] = 1
    containerd: ClassVar[str] = os.environ.get("LAB_CONTAINERD", "1.6")
    lab: ClassVar[Lab]

    @classmethod
    def setUpClass(cls) -> None:
        cls.lab = Lab(cls.containerd)
        cls.addClassCleanup(cls.lab.down)
        cls.lab.up(cls.nodes)

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        result = result or self.defaultTestResult()
        before = len(result.failures) + len(result.errors)
        started = time.monotonic()
        super().run(result)
        print(f"    {time.monotonic() - started:.0f} s", file=sys.stderr)
        if len(result.failures) + len(result.errors) > before:
            print(self.lab.describe(), file=sys.stderr)
        return result

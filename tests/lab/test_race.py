"""No pod fails because nearpull is starting, being upgraded, dead or going away."""

import itertools
import json
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness import NAMESPACE, REGISTRY, Json, Lab, Scenario, wait_for
from warming import condition

# renameat2(RENAME_EXCHANGE): with two moves, the agent could make a folder in between.
SWAP_FOLDERS = "import ctypes; assert ctypes.CDLL(None).renameat2(-100, b'fresh', -100, b'certs.d', 2) == 0"


def runtime_files(lab: Lab, node: int) -> str:
    """The name, mode and owner of everything in containerd's folder but one empty mount point, and each file's checksum."""
    find = "find /etc/containerd ! \\( -name certs.d: -empty \\) -printf '%p %m %u\\n' -type f -exec cksum {} +"
    return lab.on(node, "sh", "-c", f"{find} | sort")


def uids(pods: list[Json]) -> set[str]:
    return {pod["metadata"]["uid"] for pod in pods}


class JoiningNode(Scenario):
    def test_waiting_pods_run_whether_they_start_before_or_after_nearpull(self) -> None:
        lab = self.lab
        lab.install({"nodeSelector": {"cache": "on"}})

        # Before: the node's image already lists the mirror, and nearpull is not there.
        early = lab.push_image("early:1")
        lab.start_pod("early", early, node=2, spec={"schedulingGates": [{"name": "lab"}]})
        lab.join(2)
        lab.on(2, lab.binary, "install")
        lab.kubectl("patch", "pod", "early", "-p", '{"spec": {"schedulingGates": null}}')

        # At once: the pods and nearpull race for a new node.
        racing = [f"racing{number}" for number in range(3)]
        for name in racing:
            lab.start_pod(name, lab.push_image(f"{name}:1"), node=3)
        lab.join(3, "--node-labels=cache=on")
        for name in ["early", *racing]:
            lab.wait_running(name)

        # After.
        lab.wait_mirrored(3)
        late = lab.push_image("late:1")
        lab.start_pod("late", late, node=3)
        lab.wait_running("late")

        self.assertEqual(lab.pull_failures(), [])
        self.assertEqual(lab.downloads(early, by="containerd"), 1)
        self.assertEqual((lab.downloads(late), lab.downloads(late, by="nearpull")), (1, 1))


class Lifecycle(Scenario):
    files: str

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        cls.files = runtime_files(cls.lab, 1)
        cls.lab.install()
        cls.lab.wait_mirrored()

    @contextmanager
    def pods_starting(self, name: str) -> Iterator[None]:
        """Starts one pod after another, each with a new image, from before the block until after it."""
        first_ran, block_ended = threading.Event(), threading.Event()

        def loop() -> None:
            for number in itertools.count():
                is_last = block_ended.is_set()
                self.lab.run_pod(f"{name}{number}", self.lab.push_image(f"{name}:{number}", megabytes=4))
                first_ran.set()
                if is_last:
                    return

        with ThreadPoolExecutor() as pool:
            running = pool.submit(loop)
            try:
                wait_for("the first pod", lambda: first_ran.is_set() or running.done())
                yield
            finally:
                block_ended.set()
            running.result()
        self.assertEqual(self.lab.pull_failures(), [])

    def assert_in_the_path(self, name: str) -> None:
        image = self.lab.push_image(f"{name}:1")
        self.lab.run_pod(name, image)
        self.assertEqual((self.lab.downloads(image), self.lab.downloads(image, by="nearpull")), (1, 1))

    def test_1_the_agent_repairs_a_hosts_folder_that_is_deleted_and_made_anew(self) -> None:
        lab = self.lab
        lab.on(1, "cp", "-a", "/etc/containerd/certs.d", "/etc/containerd/fresh")
        lab.on(1, lab.binary, "uninstall", "--hosts-dir", "/etc/containerd/fresh")
        lab.on(1, "env", "-C", "/etc/containerd", "python3", "-c", SWAP_FOLDERS)
        lab.on(1, "rm", "-r", "/etc/containerd/fresh")
        lab.wait_mirrored()
        self.assert_in_the_path("repaired")

    def test_2_an_upgrade_hands_over_with_no_failed_pull(self) -> None:
        lab = self.lab
        old = uids(lab.nearpull_pods())
        with self.pods_starting("upgrade"):
            lab.install({"podAnnotations": {"revision": "2"}})
        self.assertTrue(uids(lab.nearpull_pods()).isdisjoint(old))
        # Had the port closed for an instant, containerd could have gone to the registry.
        self.assertEqual([image for image in lab.images if lab.downloads(image, by="containerd")], [])

    def test_3_the_old_pod_serves_on_when_the_new_one_cannot_start(self) -> None:
        lab = self.lab
        old = uids(lab.nearpull_pods())
        lab.install({"config": {"watchdog": "soon"}}, wait=False)

        def statuses() -> str:
            return str([pod["status"].get("containerStatuses") for pod in lab.nearpull_pods()])

        wait_for("the new pod's termination message", lambda: '"soon" is not a duration' in statuses())
        self.assert_in_the_path("carried-on")
        lab.install({"podAnnotations": {"revision": "2"}})
        self.assertEqual(uids(lab.nearpull_pods()), old)

    def test_4_a_killed_daemon_fails_no_pull(self) -> None:
        def is_back() -> bool:
            statuses = self.lab.nearpull_pods()[0]["status"]["containerStatuses"]
            return any(each["name"] == "serve" and each["restartCount"] and each["ready"] for each in statuses)

        with self.pods_starting("kill"):
            self.lab.kill_container(1, "serve")
            wait_for("the proxy to be back", is_back)
        self.assert_in_the_path("back")

    def test_4_the_kubelet_ends_a_frozen_daemon(self) -> None:
        lab = self.lab
        # A new pod, whose restart the kubelet does not delay.
        lab.install({"podAnnotations": {"revision": "frozen"}})
        pid = lab.on(1, "pgrep", "-f", "^/nearpull serve").strip()
        lab.on(1, "kill", "-STOP", pid)
        began = time.monotonic()
        wait_for("its end", lambda: lab.on(1, "sh", "-c", f"test ! -e /proc/{pid} && echo gone"))
        print(f"ended after {time.monotonic() - began:.0f} s", file=sys.stderr)
        lab.wait_mirrored()
        self.assert_in_the_path("thawed")

    def test_5_an_upgrade_evicts_no_pod_from_a_full_node(self) -> None:
        lab = self.lab
        lab.join(2, "--max-pods=2")
        lab.wait_mirrored(2)
        lab.start_pod("tenant", f"{REGISTRY}/lab/busybox:1", node=2)
        lab.wait_running("tenant")
        old = uids(lab.nearpull_pods())

        lab.install({"podAnnotations": {"revision": "3"}})

        self.assertTrue(uids(lab.nearpull_pods()).isdisjoint(old))
        self.assertNotIn("deletionTimestamp", lab.get("pod", "tenant")["metadata"])

    def test_6_uninstall_restores_the_files_and_names_a_dead_node(self) -> None:
        lab = self.lab
        # Being empty, this is the node that the scheduler would like best for the clean-up's Job.
        lab.join(3)
        wait_for("its agent to report", lambda: condition(lab, 3))
        lab.kill(3)
        # What the node controller would write after most of a minute.
        unknown = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        lab.kubectl("patch", "node", "node3", "--subresource=status", "-p", json.dumps(unknown))
        wait_for("the dead node's taint", lambda: "unreachable" in str(lab.get("node", "node3")["spec"]))

        with self.pods_starting("uninstall"):
            self.assertIn("node3 was not cleaned", lab.uninstall())
            self.assertEqual(runtime_files(lab, 1), self.files)
            self.assertEqual(lab.on(1, "ls", "-A", "/var/lib/nearpull"), "")
        self.assertNotIn("_default", runtime_files(lab, 2))
        self.assertEqual(condition(lab, 3)["reason"], "NotCleaned")
        self.assertNotIn("nearpull", lab.kubectl("get", "daemonsets,jobs,clusterroles", "-A", "-o", "name"))

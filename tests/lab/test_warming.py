"""Warm lists, the taint, the guard, `await` and the off switch, with the chart on a real cluster."""

import json

from harness import NAMESPACE, PRIVATE_REGISTRY, REGISTRY, ROOT, CommandFailed, Scenario, wait_for
from warming import TAINT, condition, container_ids, nearpull, start_pod, taints, wait_event, wait_lifted, warm_list

HOSTS = f"/etc/containerd/certs.d/{REGISTRY}/hosts.toml"


class Warming(Scenario):
    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        # The example's hook is an ordinary pod, and needs a route to the API server.
        cls.lab.on(1, "sed", "-i", "s/isGateway/isDefaultGateway/", "/etc/cni/lab.d/10-lab.conflist")
        cls.lab.kubectl("create", "namespace", "apps")
        cls.lab.install({"warm": {"runtime": True, "namespaces": ["apps"]}})

    def assert_starts_with_no_pull(self, pod: str) -> None:
        self.lab.wait_running(pod)
        self.assertIn("already present", wait_event(self.lab, pod, "Pulled")["message"])

    def test_1_an_upgrade_of_the_example_chart_waits_for_its_image(self) -> None:
        lab = self.lab

        def upgrade(image: str, timeout: str) -> None:
            values = {
                "image": image,
                "command": ["/pause"],
                "nearpull": {"image": f"{REGISTRY}/lab/nearpull:1", "timeout": timeout},
            }
            chart = str(ROOT / "config/helm/example")
            lab.on(1, "helm", "upgrade", "--install", "app", chart, "-n", "apps", "-f", "-", stdin=json.dumps(values))

        for version in ("1", "2"):
            image = lab.push_image(f"example:{version}")
            upgrade(image, "2m")
            self.assertEqual(lab.downloads(image, by="nearpull"), 1)
        with self.assertRaises(CommandFailed):
            upgrade(f"{REGISTRY}/lab/example:absent", "5s")
        self.assertRegex(lab.kubectl("-n", "apps", "logs", "job/app-next"), "node1 is behind on .*example:absent")
        deployment = lab.get("-n", "apps", "deployment", "app")
        self.assertEqual(deployment["spec"]["template"]["spec"]["containers"][0]["image"], image)
        lab.kubectl("-n", "apps", "delete", "configmaps,deployments", "--all", "--wait=false")

    def test_2_a_new_node_takes_its_pod_once_the_image_is_in_the_runtime(self) -> None:
        lab = self.lab
        image = lab.push_image("first:1", megabytes=16)
        warm_list(lab, "first", image, node=2)
        start_pod(lab, "first", image, node=2)
        lab.join(2, taint=f"{TAINT}:NoSchedule")
        self.assertEqual(wait_lifted(lab, 2)["reason"], "NearpullWarm")
        self.assert_starts_with_no_pull("first")
        self.assertEqual((lab.downloads(image), lab.downloads(image, by="nearpull")), (1, 1))
        self.assertEqual(nearpull(lab, "await", "--timeout=2m"), "1 of 1 nodes warm.\n")

        # As the kubelet's image garbage collection would.
        lab.kubectl("delete", "pod", "first")
        images = ["ctr", "-n", "k8s.io", "images"]
        [digest] = [row.split()[2] for row in lab.on(2, *images, "ls").splitlines() if row.startswith(image)]
        lab.on(2, *images, "rm", *lab.on(2, *images, "ls", "-q", f"target.digest=={digest}").split())
        wait_for("the image to be pulled again", lambda: image in lab.on(2, *images, "ls", "-q"))
        self.assertEqual(lab.downloads(image), 1)

    def test_3_an_agents_token_changes_only_its_own_taint_and_condition(self) -> None:
        lab = self.lab
        [pod] = lab.nearpull_pods(2)
        bound = ["--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"]
        token = lab.kubectl("-n", NAMESPACE, "create", "token", "nearpull", *bound).strip()

        def patch(path: str, change: object) -> str:
            headers = ["--oauth2-bearer", token, "-H", "Content-Type: application/strategic-merge-patch+json"]
            curl = ["curl", "-sS", "--cacert", f"{lab.dir}/state/ca.crt", "-X", "PATCH", "-d", json.dumps(change)]
            answer = json.loads(lab.on(1, *curl, *headers, f"https://198.51.100.1/api/v1/nodes/{path}"))
            return str(answer.get("message", "accepted"))

        def status(kind: str) -> object:
            return {"status": {"conditions": [{"type": kind, "status": "True", "reason": "Test"}]}}

        self.assertEqual(patch("node2/status", status("NearpullReady")), "accepted")
        self.assertIn("only the node that its pod runs on", patch("node1/status", status("NearpullReady")))
        self.assertIn("only the NearpullReady condition", patch("node2/status", status("Other")))
        for change, refusal in [
            ({"metadata": {"labels": {"a": "b"}}}, "metadata"),
            ({"spec": {"unschedulable": True}}, "nothing in a node's spec but taints"),
            ({"spec": {"taints": [{"key": "other", "effect": "NoSchedule"}]}}, "only its own taints"),
            ({"spec": {"taints": [{"key": TAINT, "effect": "NoExecute"}]}}, "only lift taints"),
        ]:
            self.assertIn(refusal, patch("node2", change))

    def test_4_the_off_switch_sends_pulls_direct_and_back_with_no_restart(self) -> None:
        lab = self.lab
        containers = container_ids(lab)

        def pull_through(mirrored: bool, pod: str) -> None:
            wait_for("the switch", lambda: ("7439" in lab.on(2, "cat", HOSTS)) == mirrored)
            image = lab.push_image(f"{pod}:1")
            start_pod(lab, pod, image, node=2)
            lab.wait_running(pod)
            self.assertEqual(lab.downloads(image, by="nearpull" if mirrored else "containerd"), 1)

        lab.kubectl("label", "node", "node2", "nearpull/bypass=true")
        pull_through(False, "labelled")
        self.assertIn("7439", lab.on(1, "cat", HOSTS))
        lab.kubectl("-n", NAMESPACE, "create", "configmap", "nearpull-bypass")
        lab.kubectl("label", "node", "node2", "nearpull/bypass-")
        wait_for("every node", lambda: [condition(lab, node)["reason"] for node in (1, 2)] == ["Bypassed"] * 2)
        lab.kubectl("-n", NAMESPACE, "delete", "configmap", "nearpull-bypass")
        pull_through(True, "restored")
        self.assertEqual(lab.pull_failures(), [])
        self.assertEqual(container_ids(lab), containers)

    def test_5_an_agent_killed_mid_warm_starts_with_the_api_server_down_and_finishes(self) -> None:
        lab = self.lab
        image = lab.push_image("second:1", megabytes=8)
        lab.signal(1, "registry", "STOP")
        warm_list(lab, "second", image, node=2)
        wait_for("the warm to begin", lambda: image in condition(lab, 2)["message"])
        lab.kubectl("taint", "node", "node2", f"{TAINT}:NoSchedule")
        start_pod(lab, "second", image, node=2)
        [pod] = lab.nearpull_pods(2)
        [agent] = [status for status in pod["status"]["containerStatuses"] if status["name"] == "agent"]

        lab.stop(1, "apiserver")
        lab.on(2, "ctr", "-n", "k8s.io", "task", "kill", "-s", "KILL", agent["containerID"].split("/")[-1])
        lab.on(2, "rm", "-r", "/etc/containerd/certs.d/_default")
        lab.wait_mirrored(2)
        lab.signal(1, "registry", "CONT")
        lab.start(1, "apiserver")

        wait_for("the taint to lift", lambda: not taints(lab, 2))
        self.assert_starts_with_no_pull("second")
        self.assertEqual(lab.downloads(image, by="containerd"), 0)

    def test_6_a_node_with_no_room_for_the_pod_is_opened_by_the_guard_and_skipped_by_await(self) -> None:
        lab = self.lab
        lab.install({"warm": {"runtime": True, "namespaces": ["apps"]}, "guard": {"agentWait": "3s"}})
        image = lab.push_image("third:1")
        warm_list(lab, "third", image, node=3)
        start_pod(lab, "third", image, node=3)
        cores = lab.get("node", "node1")["status"]["capacity"]["cpu"]
        lab.join(3, f"--system-reserved=cpu={int(cores) * 1000 - 1}m", taint=f"{TAINT}:NoSchedule")
        self.assertEqual(wait_lifted(lab, 3)["reason"], "NearpullOverdue")
        lab.wait_running("third")
        self.assertEqual(lab.nearpull_pods(3), [])

        self.assertIn("absent or bypassed there: node3", nearpull(lab, "await", "--scheduling-wait=1"))
        with self.assertRaisesRegex(CommandFailed, "timed out:\n  node3 is behind on nearpull/third .*third:1"):
            nearpull(lab, "await", "--scheduling-wait", "-1", "--timeout=5s", "--list=nearpull/third")

    def test_7_a_node_that_cannot_pull_nearpull_is_opened_by_the_guard(self) -> None:
        lab = self.lab
        digest = lab.on(1, "crane", "--insecure", "digest", f"{REGISTRY}/lab/nearpull:1").strip()
        lab.on(1, "crane", "--insecure", "delete", f"{REGISTRY}/lab/nearpull@{digest}")
        start_pod(lab, "fourth", lab.push_image("fourth:1"), node=4)
        lab.join(4, taint=f"{TAINT}:NoExecute")
        self.assertEqual(wait_lifted(lab, 4)["reason"], "NearpullOverdue")
        lab.wait_running("fourth")
        [pod] = lab.nearpull_pods(4)
        wait_event(lab, pod["metadata"]["name"], "Failed")


class BadImages(Scenario):
    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        cls.lab.install({"warm": {"runtime": True}, "taint": {"whileWarming": True}})

    def test_1_one_bad_image_holds_neither_the_node_nor_the_others(self) -> None:
        lab = self.lab
        good, bad = lab.push_image("good:1"), f"{REGISTRY}/lab/absent:1"
        warm_list(lab, "mixed", bad, good, node=2)
        start_pod(lab, "good", good, node=2)
        lab.join(2, taint=f"{TAINT}:NoSchedule")
        self.assertEqual(wait_lifted(lab, 2)["reason"], "NearpullIncomplete")
        self.assertIn("already present", wait_event(lab, "good", "Pulled")["message"])
        wait_for("the condition", lambda: f"1 of 2 images warm. Failing: {bad}" in condition(lab, 2).get("message", ""))

    def test_2_a_hung_registry_does_not_hold_the_node_until_the_deadline(self) -> None:
        lab = self.lab
        lab.signal(1, "private-registry", "STOP")
        warm_list(lab, "hung", f"{PRIVATE_REGISTRY}/lab/hung:1")
        start_pod(lab, "other", lab.push_image("other:1"), node=3)
        lab.join(3, taint=f"{TAINT}:NoSchedule")
        lifted = wait_lifted(lab, 3)
        self.assertEqual((lifted["reason"], lifted["type"]), ("NearpullIncomplete", "Warning"))
        self.assertIn("lab/hung:1", lifted["message"])
        lab.wait_running("other")

    def test_3_the_agents_own_taint_survives_no_uninstall(self) -> None:
        lab = self.lab
        lab.join(4)
        wait_event(lab, "node4", "NearpullWarming")
        # Neither this agent nor its deadline will lift it now.
        lab.kill(4)
        self.assertEqual([taints(lab, node) for node in (1, 2, 3, 4)], [[], [], [], [f"{TAINT}-warming"]])
        # The node controller would take most of a minute to notice.
        dead = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        lab.kubectl("patch", "node", "node4", "--subresource=status", "-p", json.dumps(dead))
        lab.uninstall()
        self.assertEqual([(taints(lab, node), condition(lab, node)) for node in (1, 2, 3, 4)], [([], {})] * 4)

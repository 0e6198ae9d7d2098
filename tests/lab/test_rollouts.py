"""A workload's new images are on the nodes of its old pods before those pods stop."""

import json

from harness import BUSYBOX, DOCKER_CONFIG, REGISTRY, Json, wait_for
from test_prefetch import PrefetchingNode, container
from test_unpacking import CTR
from warming import wait_peers_ready, workload

ON_DELETE = {"updateStrategy": {"type": "OnDelete"}}
NODE_1 = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}


class Rollouts(PrefetchingNode):
    nodes = 2

    @classmethod
    def install(cls, **values: object) -> None:
        super().install(peers={"enabled": True}, prefetch={"minFree": "10MiB", "pullSecrets": ["login"]}, **values)
        for node in (1, 2):
            cls.lab.wait_mirrored(node)
        wait_peers_ready(cls.lab, 1, 2)

    def tearDown(self) -> None:
        self.assertEqual(self.lab.pull_failures(), [])

    def wait_running(self, name: str, count: int, image: str) -> None:
        def running() -> list[Json]:
            pods = self.lab.get("pods", "-l", f"app={name}")["items"]
            return [
                it
                for it in pods
                if it["status"]["phase"] == "Running" and it["spec"]["containers"][0]["image"] == image
            ]

        wait_for(f"the pods of {name}", lambda: len(running()) == count)

    def test_1_a_daemon_sets_nodes_have_its_images_before_their_turn(self) -> None:
        lab = self.lab
        main, init = lab.push_image("main:2", megabytes=8), lab.push_image("init:2")
        private = lab.push_image("secret:2", private=True)
        lab.create_pull_secret("default", "login", DOCKER_CONFIG)
        lab.apply(workload("DaemonSet", "logs", {"containers": [container("main", BUSYBOX)]}, **ON_DELETE))
        self.wait_running("logs", 2, BUSYBOX)

        pod = {
            "initContainers": [container("init", init, command=["true"])],
            "containers": [container("main", main), container("private", private)],
            "imagePullSecrets": [{"name": "login"}],
        }
        lab.apply(workload("DaemonSet", "logs", pod, **ON_DELETE))
        for node in (1, 2):
            self.wait_outcomes({main: "unpacked", init: "unpacked", private: "staged"}, node)
        self.assertIn("rollout of DaemonSet default/logs", lab.on(2, lab.binary, "status"))

        lab.kubectl("delete", "pods", "-l", "app=logs")
        self.wait_running("logs", 2, main)
        self.assertEqual([lab.downloads(it) for it in (main, init, private)], [1, 1, 1])
        self.assertFalse(self.is_downloaded(main))
        self.assertIn("for the rollout of DaemonSet default/logs", lab.on(2, lab.binary, "pulls", main))

    def test_2_what_was_prepared_for_a_deployment_is_released_when_it_is_undone(self) -> None:
        lab, image = self.lab, self.lab.push_image("web:2")
        lab.apply(workload("Deployment", "web", NODE_1 | {"containers": [container("main", BUSYBOX)]}))
        self.wait_running("web", 1, BUSYBOX)

        # Its new pod fits no node, so the old one stays.
        nowhere = {"nodeSelector": {"pool": "absent"}}
        lab.apply(workload("Deployment", "web", nowhere | {"containers": [container("main", image)]}))
        self.wait_outcomes({image: "unpacked"})
        [record] = [it for it in self.prefetched()["recent"] if it["image"] == image]
        self.assertEqual((record["kind"], record["rollout"]), ("guess", "Deployment default/web"))
        self.assertIn("nearpull", lab.on(1, *CTR, "leases", "list"))

        lab.kubectl("rollout", "undo", "deployment/web")
        wait_for("the lease to go", lambda: "nearpull" not in lab.on(1, *CTR, "leases", "list"))

    def test_3_most_nodes_of_a_large_workload_ask_no_registry_until_a_peer_has_the_image(self) -> None:
        lab, image = self.lab, f"{REGISTRY}/lab/db:2"

        def apply(*images: str) -> None:
            # Its first pod is never ready, so no second one is made.
            never = {"exec": {"command": ["false"]}}
            containers = [container(f"c{index}", it, readinessProbe=never) for index, it in enumerate(images)]
            lab.apply(workload("StatefulSet", "db", NODE_1 | {"containers": containers}, replicas=4096, **ON_DELETE))

        apply(BUSYBOX)
        self.wait_running("db", 1, BUSYBOX)
        marker = lab.push_image("marker:1")
        lab.on(2, lab.binary, "warm", marker)
        apply(image, marker)
        self.wait_outcomes({marker: "unpacked"})
        self.assertNotIn("lab/db", (lab.dir / "logs/node1-registry.log").read_text())

        lab.on(2, lab.binary, "warm", lab.push_image("db:2"))
        self.wait_outcomes({image: "unpacked"})
        self.assertEqual(lab.downloads(image), 1)
        [announced] = json.loads(lab.get("-n", "nearpull", "configmap", "nearpull-rollouts")["data"]["rollouts.json"])[
            "rollouts"
        ]
        self.assertFalse(announced["isProven"])

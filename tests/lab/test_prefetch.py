"""Pods' images are ready before the kubelet asks, and nothing that a pod names harms another pod's pull."""

import json
import time
from typing import Any

from harness import BUSYBOX, DOCKER_CONFIG, REGISTRY, Json, wait_for
from test_unpacking import CTR, UnpackingNode
from warming import TAINT, start_pod

# A pod with this volume is bound, but the kubelet asks for none of its images.
NEVER_MOUNTED = {"volumes": [{"name": "absent", "configMap": {"name": "absent"}}]}


def container(name: str, image: str, **fields: Any) -> Json:
    return {"name": name, "image": image, "command": ["/pause"], **fields}


def stuck_pod(name: str, image: str) -> Json:
    mounted = container("main", image, volumeMounts=[{"name": "absent", "mountPath": "/absent"}])
    spec = NEVER_MOUNTED | {"nodeName": "node1", "containers": [mounted], "terminationGracePeriodSeconds": 0}
    metadata = {"name": name, "labels": {"lab/stuck": "true"}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


class PrefetchingNode(UnpackingNode):
    def prefetched(self, node: int = 1) -> Json:
        status: Json = json.loads(self.lab.on(node, self.lab.binary, "status", "--json"))["prefetch"] or {}
        return status

    def wait_outcomes(self, expected: dict[str, str], node: int = 1) -> None:
        def outcomes() -> dict[str, str]:
            return {it["image"]: it["outcome"] for it in self.prefetched(node).get("recent", [])}

        wait_for(f"the outcomes {expected}", lambda: expected.items() <= outcomes().items())


class Prefetch(PrefetchingNode):
    @classmethod
    def install(cls, **values: Any) -> None:
        cache = {"minFree": "10MiB", "maxSize": "32MiB"}
        super().install(cache=cache, prefetch={"minFree": "10MiB"}, **values)

    def run_other_pod(self, name: str) -> None:
        image = self.lab.push_image(f"{name}:1")
        self.lab.run_pod(name, image)
        self.assertGreaterEqual(self.lab.downloads(image, by="nearpull"), 1)
        self.assertEqual((self.lab.downloads(image, by="containerd"), self.lab.pull_failures()), (0, []))

    def delete_stuck_pods(self) -> None:
        self.lab.kubectl("delete", "--raw", "/api/v1/namespaces/default/pods?labelSelector=lab/stuck")
        self.assert_runs_and_nothing_is_left()

    def test_1_all_images_are_unpacked_while_the_first_init_container_runs(self) -> None:
        lab = self.lab
        init, sidecar, main = (lab.push_image(f"{name}:1") for name in ("init", "sidecar", "main"))
        private = lab.push_image("secret:1", private=True)
        lab.create_pull_secret("default", "login", DOCKER_CONFIG)
        first = container("first", BUSYBOX, command=["sh", "-c", "until [ -e /tmp/go ]; do sleep 0.1; done"])
        inits = [first, container("init", init, command=["true"]), container("side", sidecar, restartPolicy="Always")]
        containers = [container("main", main), container("private", private)]
        spec = {"initContainers": inits, "containers": containers, "imagePullSecrets": [{"name": "login"}]}
        lab.start_pod("five", main, spec=spec)

        self.wait_outcomes({init: "unpacked", sidecar: "unpacked", main: "unpacked", private: "denied"})
        self.assertNotIn(main, lab.on(1, *CTR, "images", "list"))
        wait_for("the init container", lambda: not lab.kubectl("exec", "five", "-c", "first", "--", "touch", "/tmp/go"))

        self.assert_runs_and_nothing_is_left("five")
        for image in (init, sidecar, main, private):
            self.assertEqual((lab.downloads(image), self.is_downloaded(image)), (1, False), image)

    def test_1_the_pull_that_a_pod_queued_behind_is_named(self) -> None:
        lab = self.lab
        small = lab.push_image("small:1")
        large = self.start_stalled_pod("large")
        lab.start_pod("small", small)
        wait_for("it to queue", lambda: "Pulling" in lab.kubectl("events", "--for=pod/small"))
        time.sleep(3)
        self.assert_runs_and_nothing_is_left("large", "small")

        account = self.nearpull("pulls", "--pod", "default/small")
        self.assertIn(f"in the kubelet's queue, behind {large} for default/large", account)
        self.assertIn("serializeImagePulls: false", account)
        self.assertNotIn("Advice", self.nearpull("pulls", "--pod", "default/large"))

    def test_2_missing_refused_huge_and_stalled_images_harm_no_other_pull(self) -> None:
        lab = self.lab
        missing, refused = f"{REGISTRY}/lab/missing:1", lab.push_image("refused:1", private=True)
        huge, stalled = lab.push_image("huge:1", megabytes=40), lab.push_image("stalled:1")
        self.stall_layer(stalled)
        for index, image in enumerate([missing, refused, huge, stalled]):
            lab.apply(stuck_pod(f"bad-{index}", image))
        self.wait_outcomes({missing: "not_found", refused: "denied", huge: "unpacked"})

        self.run_other_pod("beside-bad")

        # It is larger than the cache.
        self.assertEqual(lab.downloads(huge), 1)
        self.delete_stuck_pods()

    def test_3_a_hundred_pods_at_once_harm_no_other_pull(self) -> None:
        lab = self.lab
        push = f"""cd /run; for n in $(seq 100); do echo $n >data; tar -cf layer.tar data
            crane --insecure append -b {BUSYBOX} -f layer.tar -t {REGISTRY}/lab/crowd:$n; done"""
        lab.on(1, "sh", "-ec", push)
        before = self.prefetched()["bound"]["images"]["unpacked"]
        pods = [stuck_pod(f"crowd-{n}", f"{REGISTRY}/lab/crowd:{n}") for n in range(1, 101)]
        lab.kubectl("create", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": pods}))

        self.run_other_pod("beside-crowd")

        wait_for("all of their images", lambda: self.prefetched()["bound"]["images"]["unpacked"] >= before + 100)
        self.delete_stuck_pods()

    def test_4_a_node_that_is_not_ready_fetches_for_the_pods_that_it_will_admit(self) -> None:
        lab = self.lab
        wanted, foreign = lab.push_image("wanted:1"), lab.push_image("foreign:1")
        start_pod(lab, "wanted", wanted, 2)
        start_pod(lab, "foreign", foreign, 3)
        lab.add(2, taint=f"{TAINT}:NoSchedule")
        lab.set_pod_network(2, False)
        lab.start(2, "kubelet")

        self.wait_outcomes({wanted: "unpacked"}, node=2)
        self.assertNotIn("nodeName", lab.get("pod", "wanted")["spec"])
        lab.set_pod_network(2, True)

        lab.wait_running("wanted")
        self.assertEqual([lab.downloads(wanted), lab.downloads(foreign), lab.pull_failures()], [1, 0, []])
        lab.kill(2)

    def test_5_with_the_api_server_away_pulls_go_on_and_then_prefetch_does(self) -> None:
        lab = self.lab
        static, later = lab.push_image("static:1"), lab.push_image("later:1")
        lab.stop(1, "apiserver")
        pod = {"metadata": {"name": "static"}, "spec": {"containers": [container("main", static)]}}
        lab.write(1, "/etc/kubernetes/manifests/static.json", json.dumps({"apiVersion": "v1", "kind": "Pod"} | pod))

        wait_for("the static pod", lambda: static in lab.on(1, *CTR, "containers", "list"))
        self.assertEqual((lab.downloads(static, by="nearpull"), self.is_downloaded(static)), (1, False))

        lab.start(1, "apiserver")
        wait_for("the API server", lambda: lab.kubectl("get", "serviceaccount", "default"))
        lab.apply(stuck_pod("later", later))
        self.wait_outcomes({later: "unpacked"})

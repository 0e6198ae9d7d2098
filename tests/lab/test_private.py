"""Private images are fetched and extracted ahead, and only a pull that the registry allows gets any of it."""

import json

import test_prefetch
from harness import DOCKER_CONFIG, NAMESPACE, PRIVATE_REGISTRY, REGISTRY, Json, wait_for
from test_unpacking import CONTENT, CTR
from warming import wait_peers_ready

WRONG_CONFIG = json.dumps({"auths": {PRIVATE_REGISTRY: {"username": "lab", "password": "wrong"}}})


class Private(test_prefetch.PrefetchingNode):
    nodes = 2

    @classmethod
    def install(cls, **values: object) -> None:
        prefetch = {"minFree": "10MiB", "pullSecrets": ["regcred", "stale"]}
        super().install(peers={"enabled": True}, prefetch=prefetch, **values)

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        for name, config in [("regcred", DOCKER_CONFIG), ("unlisted", DOCKER_CONFIG), ("stale", WRONG_CONFIG)]:
            cls.lab.create_pull_secret("default", name, config)
        for node in (1, 2):
            cls.lab.wait_mirrored(node)
        wait_peers_ready(cls.lab, 1, 2)

    def start_waiting_pod(self, name: str, image: str, secret: str, node: int = 1) -> None:
        """The kubelet pulls nothing for it until `let_start`."""
        pod = test_prefetch.stuck_pod(name, image)
        volumes = [{"name": "absent", "configMap": {"name": name}}]
        pod["spec"] |= {"nodeName": f"node{node}", "volumes": volumes, "imagePullSecrets": [{"name": secret}]}
        self.lab.apply(pod)

    def let_start(self, name: str) -> None:
        self.lab.kubectl("create", "configmap", name)
        self.lab.wait_running(name)
        self.assert_has_data(name)

    def crane(self, *args: str) -> str:
        return self.lab.on(1, "env", f"DOCKER_CONFIG={self.lab.dir}", "crane", "--insecure", *args)

    def test_1_a_pod_that_knows_every_digest_gets_nothing_while_the_image_lies_staged(self) -> None:
        lab = self.lab
        image = lab.push_image("secret:1", private=True)
        layer = lab.images[image][0]
        # The attacker's own registry has the identical manifest and config, but not the layer.
        twin = f"{REGISTRY}/lab/secret:1"
        self.crane("copy", image, twin)
        lab.on(1, "curl", "-fsS", "-X", "DELETE", f"http://{REGISTRY}/v2/lab/secret/blobs/{layer}")
        self.start_waiting_pod("owner", image, "regcred")
        self.wait_outcomes({image: "staged"})

        names = {"by-name": image, "by-digest": f"{image}@{self.crane('digest', image).strip()}", "by-twin": twin}
        for pod, name in names.items():
            lab.start_pod(pod, name, spec={"terminationGracePeriodSeconds": 0})
        for pod in names:
            self.wait_for_failed_pull(pod)

        self.assertNotIn("data", lab.on(1, "sh", "-c", "ls /var/lib/containerd/*overlayfs/snapshots/*/fs").split())
        self.assertNotIn(layer.removeprefix("sha256:"), lab.on(1, "ls", CONTENT))
        self.assertNotIn("secret", lab.on(1, *CTR, "images", "list"))
        lab.kubectl("delete", "pod", *names)
        self.let_start("owner")
        self.assertEqual((lab.downloads(image, by="nearpull"), self.is_downloaded(image)), (1, False))
        self.assertNotIn("inflate", self.work_of_pulls(image))

    def wait_for_failed_pull(self, pod: str) -> None:
        def reasons() -> list[str]:
            statuses: list[Json] = self.lab.get("pod", pod)["status"].get("containerStatuses", [])
            return [it["state"].get("waiting", {}).get("reason") for it in statuses]

        wait_for(f"the pull of {pod} to fail", lambda: {"ErrImagePull", "ImagePullBackOff"} & set(reasons()))

    def work_of_pulls(self, image: str) -> str:
        """What the agent has logged of the image's pulls, as opposed to its prefetch."""
        [pod] = self.lab.nearpull_pods(1)
        log = self.lab.kubectl("-n", NAMESPACE, "logs", pod["metadata"]["name"], "-c", "agent").splitlines()
        lines = [line for line in log if image.rsplit(":", 1)[0] in line and "prefetched" not in line]
        self.assertTrue(lines)
        return "\n".join(lines)

    def test_2_another_node_stages_it_from_its_peer_with_no_login(self) -> None:
        image = f"{PRIVATE_REGISTRY}/lab/secret:1"
        self.start_waiting_pod("second", image, "unlisted", node=2)

        self.wait_outcomes({image: "staged"}, node=2)

        self.let_start("second")
        self.assertEqual([self.lab.downloads(image, by=it) for it in ("nearpull", "containerd")], [1, 0])

    def test_3_doctor_says_what_would_open_an_image_and_a_rotated_secret_is_noticed(self) -> None:
        lab = self.lab
        unlisted, stale = (lab.push_image(f"{name}:1", private=True) for name in ("unlisted", "stale"))
        self.start_waiting_pod("unlisted", unlisted, "unlisted")
        self.start_waiting_pod("stale", stale, "stale")
        self.wait_outcomes({unlisted: "denied", stale: "denied"})

        for command in ("doctor", "status"):
            said = lab.on(1, "sh", "-c", f"{lab.binary} {command}; true")
            for words in (
                "default/unlisted",
                'add "unlisted" to prefetch.pullSecrets',
                "mend the secret default/stale",
            ):
                self.assertIn(words, said)
        account = f"--as=system:serviceaccount:{NAMESPACE}:nearpull"
        asks = ["get secret/regcred", "get secret/unlisted", "list secrets"]
        answers = [lab.on(1, "sh", "-c", f"kubectl auth can-i {ask} {account}; true").strip() for ask in asks]
        self.assertEqual(answers, ["yes", "no", "no"])

        lab.kubectl("delete", "secret", "stale")
        lab.create_pull_secret("default", "stale", DOCKER_CONFIG)
        self.wait_outcomes({stale: "staged"})
        self.assertEqual([it["image"] for it in self.prefetched()["closed"]], [unlisted])

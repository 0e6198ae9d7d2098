"""The chart unpacks the kubelet's pulls, and whatever goes wrong meanwhile costs no pull and leaves nothing behind."""

import json
from typing import Any

from harness import BUSYBOX, DOCKER_CONFIG, NAMESPACE, REGISTRY, ROOT, Json, Scenario, wait_for

SNAPSHOTS = "/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots"
CONTENT = "/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256"
CTR = ["ctr", "-n", "k8s.io"]


def with_volume(image: str) -> Json:
    """The spec of a pod that has the image at /volume."""
    mounts = [{"name": "image", "mountPath": "/volume"}]
    container = {"name": "main", "image": BUSYBOX, "command": ["/pause"], "volumeMounts": mounts}
    return {"containers": [container], "volumes": [{"name": "image", "image": {"reference": image}}]}


class UnpackingNode(Scenario):
    containerd = "2"

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        cls.install()

    @classmethod
    def install(cls, **values: Any) -> None:
        ours = {
            "unpack": {"minFree": "10MiB"},
            "cache": {"minFree": "10MiB"},
            "peers": {"enabled": False},
            "config": {"upstream": {"answer_timeout": "2m", "stall_timeout": "2m"}},
        }
        cls.lab.install(ours | values, files=[ROOT / "config/helm/recommended.yaml"])
        cls.lab.wait_mirrored()
        wait_for("unpacking to start", lambda: cls.status().get("active"))

    @classmethod
    def nearpull(cls, *args: str) -> str:
        return cls.lab.kubectl("-n", NAMESPACE, "exec", "daemonset/nearpull", "--", "/nearpull", *args)

    @classmethod
    def status(cls) -> Json:
        status: Json = json.loads(cls.lab.on(1, cls.lab.binary, "status", "--json"))["unpacking"] or {}
        return status

    def record(self, image: str) -> Json:
        name = image.rsplit(":", 1)[0]
        own: list[Json] = wait_for("it", lambda: [it for it in self.status().get("recent", []) if it["image"] == name])
        return own[-1]

    def is_downloaded(self, image: str) -> bool:
        """Whether containerd has downloaded the image's own layer, and unpacked it itself."""
        layer, ctr = self.lab.images[image][0], " ".join(CTR)
        labels = f"for name in $({ctr} snapshots list | grep -o '^sha256:[^ ]*'); do {ctr} snapshots info $name; done; true"
        return layer in self.lab.on(1, *CTR, "content", "list", "--quiet") and layer not in self.lab.on(1, "sh", "-c", labels)

    def stall_layer(self, image: str) -> None:
        """Has the registry hang when it is asked for the image's own layer."""
        digest = self.lab.images[image][0].removeprefix("sha256:")
        self.lab.on(1, "python3", str(ROOT / "tests/lab/stall.py"), digest)
        self.addCleanup(self.resume_layers)

    def resume_layers(self) -> None:
        self.lab.on(1, "rm", "-rf", "/run/stalled")

    def start_stalled_pod(self, name: str) -> str:
        """Starts a pod, and returns its image once the agent is unpacking it and the registry hangs."""
        wait_for("unpacking to be active", lambda: self.status().get("active"))
        image = self.lab.push_image(f"{name}:1")
        self.stall_layer(image)
        self.lab.start_pod(name, image)
        wait_for("its staging snapshot", lambda: "-staging" in self.lab.on(1, *CTR, "snapshots", "list"))
        wait_for("its pull to be held", lambda: self.status().get("running"))
        return image

    def assert_has_data(self, pod: str) -> None:
        """For a moment after a pod has started, its kubelet may not find the container."""
        wait_for(f"the files of {pod}", lambda: self.lab.kubectl("exec", pod, "--", "ls", "/data"), seconds=20)
        self.lab.kubectl("exec", pod, "--", "test", "-s", "/data")

    def assert_runs_and_nothing_is_left(self, *pods: str, failures: int = 0) -> None:
        self.resume_layers()
        for pod in pods:
            self.lab.wait_running(pod)
            self.assert_has_data(pod)
            self.lab.kubectl("delete", "pod", pod, "--wait=false")
        failed = [message for message in self.lab.pull_failures() if message.startswith("Failed to pull")]
        self.assertLessEqual(len(failed), failures, failed)

        def is_clean() -> bool:
            listed = self.lab.on(1, *CTR, "snapshots", "list")
            folders = self.lab.on(1, "ls", SNAPSHOTS).split()
            leases = self.lab.on(1, *CTR, "leases", "list")
            return "nearpull" not in listed + leases and len(folders) == len(listed.splitlines()) - 1

        wait_for("the leases and staging folders to go", is_clean)

    def restart_kubelet(self, settings: str) -> None:
        self.lab.on(1, "tee", "-a", "/etc/kubernetes/kubelet.yaml", stdin=settings + "\n")
        self.lab.stop(1, "kubelet")
        self.lab.start(1, "kubelet")


class Unpacking(UnpackingNode):
    def test_1_public_and_private_images_are_unpacked_and_run(self) -> None:
        lab = self.lab
        public, private = lab.push_image("public:1", 8), lab.push_image("private:1", private=True)
        lab.create_pull_secret("default", "login", DOCKER_CONFIG)
        lab.start_pod("public", public)
        lab.start_pod("private", private, spec={"imagePullSecrets": [{"name": "login"}]})

        self.assert_runs_and_nothing_is_left("public", "private")

        for image in [public, private]:
            self.assertEqual((self.record(image)["declined"], self.is_downloaded(image)), (None, False))
        self.assertEqual(self.record(private)["layers"], 1)
        self.assertIn("pulls are unpacked as they download", self.nearpull("doctor"))
        # Whether or not prefetch was there first, the pull is charged with what came from the registry for it.
        for pod, image in [("public", public), ("private", private)]:
            [pull] = json.loads(self.nearpull("pulls", "--pod", f"default/{pod}", "--json"))
            self.assertEqual((f"{pull['image']}:{pull['tag']}", pull["layers_present"]), (image, 1))
            self.assertGreater(pull["bytes"]["registry"], lab.images[image][1])
            self.assert_is_stored_once(image)

    def test_1_an_image_volume_is_unpacked_and_mounted(self) -> None:
        image = self.lab.push_image("volume:1")
        self.lab.start_pod("volume", BUSYBOX, spec=with_volume(image))
        wait_for("its file", lambda: self.lab.kubectl("exec", "volume", "--", "ls", "/volume/data"))
        self.assertFalse(self.is_downloaded(image))
        self.lab.kubectl("delete", "pod", "volume", "--grace-period=1")

    def assert_is_stored_once(self, image: str) -> None:
        """Through the chart's mounts, the cache and containerd come to share the layer's file."""
        digest = self.lab.images[image][0].removeprefix("sha256:")
        files = f"/var/lib/nearpull/v1/blobs/*/sha256-{digest} {CONTENT}/{digest}"
        inodes = wait_for("containerd's blob", lambda: self.lab.on(1, "sh", "-c", f"stat -c %i {files}")).split()
        self.assertEqual(inodes, [inodes[0]] * 2)
        wait_for("a whole image", lambda: "incomplete" not in self.lab.on(1, *CTR, "images", "check", f"name=={image}"))

    def test_2_the_agent_is_killed(self) -> None:
        image = self.start_stalled_pod("agent-killed")
        self.lab.kill_container(1, "agent")
        self.assertEqual(self.record(image)["declined"]["reason"], "agent")
        self.assert_runs_and_nothing_is_left("agent-killed")

    def test_3_the_off_switch_is_turned_on(self) -> None:
        image = self.start_stalled_pod("switched-off")
        self.lab.kubectl("label", "node", "node1", "nearpull/bypass=true")
        self.assertEqual(self.record(image)["declined"]["reason"], "cancelled")
        self.assert_runs_and_nothing_is_left("switched-off")
        self.lab.kubectl("label", "node", "node1", "nearpull/bypass-")
        self.lab.wait_mirrored()

    def test_4_an_upgrade_comes_in_mid_pull_and_turns_on_warming_into_the_runtime(self) -> None:
        warm = self.lab.push_image("warm:1")
        self.start_stalled_pod("upgraded")
        self.install(warm={"runtime": True, "images": [warm]})
        self.assert_runs_and_nothing_is_left("upgraded")
        wait_for("the warm image", lambda: warm in self.lab.on(1, *CTR, "images", "list", "--quiet"))
        self.assertEqual((self.record(warm)["layers"], self.is_downloaded(warm)), (1, False))

    def test_5_the_disk_is_too_full(self) -> None:
        self.install(unpack={"minFree": "100%"})
        image = self.lab.push_image("full:1", 64)
        self.lab.start_pod("full", image)
        self.assert_runs_and_nothing_is_left("full")
        self.assertEqual(self.record(image)["declined"]["reason"], "disk")
        self.install()

    def test_6_parallel_pulls_share_layers_and_a_small_one_passes_four_held_ones(self) -> None:
        lab = self.lab
        self.restart_kubelet("serializeImagePulls: false")
        bases = [lab.push_image(f"base{index}:1") for index in range(3)]
        images = [lab.push_image(f"held{index}:1", base=base) for index, base in enumerate([*bases, bases[0]])]
        small = lab.push_image("small:1")
        for base in bases:
            self.stall_layer(base)
        for index, image in enumerate(images):
            lab.start_pod(f"held{index}", image)
        wait_for("four held pulls", lambda: len(self.status()["running"]) == 4)

        lab.run_pod("small", small)

        self.assertEqual(len(self.status()["running"]), 4)
        self.assert_runs_and_nothing_is_left("held0", "held1", "held2", "held3")
        # Prefetch and the held pulls have shared the work.
        for image in bases + images:
            self.assertEqual((lab.downloads(image), self.is_downloaded(image)), (1, False), image)

    def test_7_an_unpacked_image_runs_after_containerd_is_killed_in_another_pull(self) -> None:
        lab = self.lab
        self.start_stalled_pod("interrupted")

        lab.stop(1, "containerd")
        lab.start(1, "containerd")

        image = f"{REGISTRY}/lab/public:1"
        container = {"name": "main", "image": image, "command": ["/pause"], "imagePullPolicy": "Never"}
        lab.start_pod("survivor", image, spec={"containers": [container]})
        # The kubelet's call dies with containerd, as it does without nearpull. Its next attempt must succeed.
        self.assert_runs_and_nothing_is_left("interrupted", "survivor", failures=1)


class ImageCollection(UnpackingNode):
    """It has a cluster of its own, since a containerd that was killed in a pull keeps that image's layers for a day."""

    def test_the_kubelet_collects_images_in_mid_pull_and_frees_the_unpacked_ones(self) -> None:
        lab = self.lab
        wait_for("unpacking to be active", lambda: self.status().get("active"))
        base = lab.push_image("collected:1")
        lab.run_pod("collected", base)
        image = lab.push_image("successor:1", base=base)
        wait_for("the pods to go", lambda: not lab.get("pods")["items"])
        # A restart puts the kubelet under disk pressure. It would end a pull of the kubelet's own, so ctr pulls.
        self.stall_layer(image)
        pull = f"ctr -n k8s.io images pull --hosts-dir /etc/containerd/certs.d {image}"
        lab.on(1, "sh", "-c", f"({pull} && touch /run/pulled) >/dev/null 2>&1 &")
        wait_for("its pull to be held", lambda: self.status().get("running"))

        lab.on(1, "sed", "-i", "/evictionHard/d", "/etc/kubernetes/kubelet.yaml")
        self.restart_kubelet("evictionHard: {nodefs.available: 99.9%}\nimageMinimumGCAge: 1ns")
        wait_for("the kubelet to collect", lambda: base not in lab.on(1, *CTR, "images", "list", "--quiet"))
        self.resume_layers()

        wait_for("the pull", lambda: lab.on(1, "ls", "/run/pulled"))
        self.assertEqual([self.record(image)[key] for key in ["layers", "reused_layers", "declined"]], [1, 2, None])
        # Only the layers of nearpull and of the sandbox are in use.
        wait_for("the layers to be freed", lambda: lab.on(1, *CTR, "snapshots", "list").count("Committed") == 2)

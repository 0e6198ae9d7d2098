"""Images outlive their registry and their nodes."""

import json
import re
from typing import ClassVar

from harness import NAMESPACE, REGISTRY, Scenario, wait_for
from warming import TAINT, start_pod, wait_lifted, wait_peers_ready, warm_list

# Only nearpull knows where this registry is, so whatever starts came through it. The lab's own registry stays up,
# for nearpull's image and the sandbox's.
HOST = "registry.test"
ADDRESS = "198.51.100.1:5001"
ENDPOINT = "http://198.51.100.1:9000"
KEY_ID, SECRET = "lab-key", "lab-secret"


class Outage(Scenario):
    by_tag: ClassVar[str] = f"{HOST}/lab/app:1"

    def spawn(self, name: str, command: str) -> None:
        """Runs a server on node 1, which `lab.stop(1, name)` ends."""
        log = self.lab.dir / f"logs/node1-{name}.log"
        self.lab.on(1, "sh", "-c", f"setsid {command} </dev/null >>{log} 2>&1 & echo $! >/run/{name}.pid")

    def start_registry(self) -> None:
        """It serves the same images as the lab's own."""
        config = self.lab.dir / "state/registry.yml"
        self.spawn("upstream", f"env REGISTRY_HTTP_ADDR={ADDRESS} docker-registry serve {config}")
        wait_for("the registry", lambda: self.lab.on(1, "curl", "-fsS", f"http://{ADDRESS}/v2/"))

    def nearpull(self, node: int, *arguments: str) -> str:
        [pod] = self.lab.nearpull_pods(node)
        return self.lab.kubectl("-n", NAMESPACE, "exec", pod["metadata"]["name"], "--", "/nearpull", *arguments)

    def join(self, node: int) -> None:
        self.lab.join(node, "--node-labels=lab/worker=true", taint=f"{TAINT}:NoSchedule")

    def digest(self, name: str) -> str:
        return self.lab.on(1, "crane", "--insecure", "digest", f"{ADDRESS}/lab/{name}").strip()


class Peers(Outage):
    def test_1_with_the_registry_down_a_new_node_starts_what_its_peer_holds(self) -> None:
        lab = self.lab
        self.start_registry()
        config = {"registry": {HOST: {"url": f"http://{ADDRESS}"}}}
        lab.install({"peers": {"tagsInOutage": True}, "keep": {"images": [f"{HOST}/lab/kept"]}, "config": config})
        wait_peers_ready(lab, 1)
        for name in ("app", "other", "kept"):
            lab.push_image(f"{name}:1")
            lab.run_pod(name, f"{HOST}/lab/{name}:1")
        by_digest = f"{HOST}/lab/other@{self.digest('other:1')}"
        lab.stop(1, "upstream")
        warm_list(lab, "unavailable", f"{HOST}/lab/unseen:1", node=2)

        start_pod(lab, "by-tag", self.by_tag, 2)
        start_pod(lab, "by-digest", by_digest, 2)
        self.join(2)

        self.assertEqual(wait_lifted(lab, 2)["reason"], "NearpullIncomplete")
        lab.wait_running("by-tag")
        lab.wait_running("by-digest")
        self.assertEqual(lab.pull_failures(), [])

    def test_2_a_kept_image_starts_after_its_deletion_until_it_is_removed(self) -> None:
        lab, kept = self.lab, f"{HOST}/lab/kept:1"
        self.start_registry()
        lab.on(1, "crane", "--insecure", "delete", f"{ADDRESS}/lab/kept@{self.digest('kept:1')}")

        for node in (1, 2):
            lab.start_pod(f"kept-{node}", kept, node)
            lab.wait_running(f"kept-{node}")
        self.assertRegex(self.nearpull(1, "ls"), f"{kept} .* gone from its registry")

        self.assertIn("removed everywhere", self.nearpull(1, "rm", "--everywhere", kept))
        lab.start_pod("too-late", kept, 2)
        wait_for("its pull to fail", lambda: [it for it in lab.pull_failures() if "Failed to pull" in it])


class Bucket(Outage):
    """MinIO is the bucket, and nearpull runs only on the workers."""

    def s3(self, *arguments: str) -> str:
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY_ID}:{SECRET}"]
        return self.lab.on(1, "curl", "-fsSi", *signed, "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", *arguments)

    def keys(self, containing: str) -> list[str]:
        return [key for key in re.findall("<Key>(.*?)</Key>", self.s3(f"{ENDPOINT}/images")) if containing in key]

    def test_1_a_pulled_image_goes_into_the_bucket(self) -> None:
        lab = self.lab
        login = f"MINIO_ROOT_USER={KEY_ID} MINIO_ROOT_PASSWORD={SECRET} MINIO_UPDATE=off MINIO_BROWSER=off"
        self.spawn("minio", f"env {login} minio server --address :9000 /var/lib/minio")
        lab.push_image("app:1", megabytes=12)
        self.start_registry()
        wait_for("MinIO to make the bucket", lambda: self.s3("-X", "PUT", f"{ENDPOINT}/images"))
        lab.kubectl("create", "namespace", NAMESPACE)
        # As `echo` would leave it.
        keys = [f"--from-literal=AWS_ACCESS_KEY_ID={KEY_ID}\n", f"--from-literal=AWS_SECRET_ACCESS_KEY={SECRET}"]
        lab.kubectl("-n", NAMESPACE, "create", "secret", "generic", "bucket", *keys)
        bucket = {"url": "s3://images/lab", "endpoint": ENDPOINT, "secret": "bucket"}
        # A busy machine must not send a node past the bucket.
        config = {"bucket": {"timeout": "20s"}, "registry": {HOST: {"url": f"http://{ADDRESS}"}}}
        workers = {"lab/worker": "true"}
        lab.install({"bucket": bucket, "config": config, "nodeSelector": workers, "runtime": {"direct": [REGISTRY]}})

        start_pod(lab, "first", self.by_tag, 2)
        self.join(2)

        lab.wait_running("first")
        wait_for("the upload", lambda: self.keys("/lab/app/_tags/1/"))

    def test_2_with_every_worker_and_the_registry_gone_new_nodes_start_their_pods(self) -> None:
        lab = self.lab
        digest = self.digest("app:1")
        lab.remove(2)
        lab.stop(1, "upstream")

        for node, image in ((2, self.by_tag), (3, f"{HOST}/lab/app@{digest}")):
            start_pod(lab, f"on-{node}", image, node)
            self.join(node)

        for node in (2, 3):
            lab.wait_running(f"on-{node}")
        self.assertEqual(lab.pull_failures(), [])
        traffic = [json.loads(self.nearpull(node, "status", "--json"))["traffic"] for node in (2, 3)]
        self.assertGreater(sum(it["from_bucket"] for it in traffic), 12 * 2**20)

    def test_3_a_pod_can_prune_the_bucket(self) -> None:
        self.assertIn("Removed 0 images", self.nearpull(2, "bucket", "prune", "--unused-for=30d"))
        self.assertIn(self.by_tag, self.nearpull(2, "bucket", "prune", "--unused-for=0s", "--dry-run"))
        self.assertNotEqual(self.keys("/lab/app/_tags/1/"), [])

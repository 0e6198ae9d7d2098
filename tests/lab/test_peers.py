"""The chart's peers: membership from EndpointSlices, and certificates made and renewed in the cluster."""

import re

from harness import NAMESPACE, Scenario, wait_for
from warming import TAINT, container_ids, nearpull, peer_secret, start_pod, wait_lifted, wait_peers_ready, warm_list


class Peers(Scenario):
    def age_certificate(self, days: int) -> None:
        issued = self.lab.on(1, "date", "-u", f"--date={days} days ago", "+%FT%TZ").strip()
        annotation = f"nearpull/issued-at={issued}"
        self.lab.kubectl("-n", NAMESPACE, "annotate", "--overwrite", "secret/nearpull-peer", annotation)

    def count_peers(self, node: int, state: str) -> int:
        page = self.lab.on(node, "curl", "-fsS", "http://127.0.0.1:7439/metrics")
        return sum(map(int, re.findall(rf'nearpull_peers{{state="{state}"}} (\d+)', page)))

    def test_0_a_pod_that_starts_before_the_guard_gets_the_secret_as_soon_as_it_exists(self) -> None:
        lab = self.lab
        # A busy machine must neither send a node to the registry, nor have it fetch a range twice.
        config = {"peers": {"timeout": "8s"}, "upstream": {"connections_per_blob": 1}}
        lab.install({"config": config, "guard": {"nodeSelector": {"guard": "here"}}}, wait=False)
        lab.wait_mirrored()
        wait_for("the startup probe to say why", lambda: "peer certificate" in str(lab.get("-n", NAMESPACE, "events")))
        lab.kubectl("label", "node", "node1", "guard=here")
        # Left alone, the kubelet would look at the Secret again after a minute at the earliest.
        wait_for("the proxy to answer its own probe", lambda: self.count_peers(1, "up"), 45)

    def test_1_nodes_that_join_take_their_images_from_a_warm_one(self) -> None:
        lab = self.lab
        image = lab.push_image("shared:1", megabytes=16)
        warm_list(lab, "shared", image)
        nearpull(lab, "await", "--timeout=2m")
        for node, zone in ((2, "a"), (3, "b")):
            start_pod(lab, f"on-{node}", image, node)
            lab.join(node, f"--node-labels=topology.kubernetes.io/zone={zone}", taint=f"{TAINT}:NoSchedule")
        for node in (2, 3):
            self.assertEqual(wait_lifted(lab, node)["reason"], "NearpullWarm")
            lab.wait_running(f"on-{node}")
        self.assertEqual(lab.downloads(image), 1)

    def test_2_after_a_renewal_with_no_restart_three_cold_nodes_download_once(self) -> None:
        lab = self.lab
        containers = container_ids(lab)
        self.age_certificate(days=61)
        renewed = wait_for("the next certificate", lambda: peer_secret(lab, "next.crt"))
        self.age_certificate(days=1)
        wait_for("it to be put into use", lambda: peer_secret(lab, "tls.crt") == renewed)
        wait_peers_ready(lab, 1, 2, 3)
        # The hour between the two steps was skipped, so for a moment the nodes may have refused each other.
        wait_for("the peers", lambda: all(self.count_peers(node, "up") == 3 for node in (1, 2, 3)))

        image = lab.push_image("shared:2", megabytes=16)
        warm_list(lab, "shared", image)
        self.assertEqual(nearpull(lab, "await", "--timeout=2m"), "3 of 3 nodes warm.\n")
        self.assertEqual(lab.downloads(image), 1)
        self.assertEqual(container_ids(lab), containers)

    def test_3_in_a_large_cluster_nodes_outside_the_oldest_slice_download_once(self) -> None:
        lab = self.lab
        # Node 1 and 49 addresses that refuse connections fill a slice, which is the oldest once the real one is made anew.
        absent = [f"198.51.100.{100 + number}" for number in range(49)]
        lab.on(1, "ip", "-batch", "-", stdin="".join(f"address add {address}/32 dev lo\n" for address in absent))
        service = "kubernetes.io/service-name"
        [real] = lab.get("-n", NAMESPACE, "endpointslices", "-l", f"{service}=nearpull-peers")["items"]
        lab.apply(
            {
                "apiVersion": "discovery.k8s.io/v1",
                "kind": "EndpointSlice",
                "metadata": {"name": "first", "namespace": NAMESPACE, "labels": {service: "nearpull-peers"}},
                "addressType": "IPv4",
                "endpoints": [{"addresses": [address]} for address in ["198.51.100.1", *absent]],
            }
        )
        lab.kubectl("-n", NAMESPACE, "delete", "endpointslice", real["metadata"]["name"])
        for node in (2, 3):
            wait_for("the members", lambda: (self.count_peers(node, "up"), self.count_peers(node, "down")) == (1, 49))

        image = lab.push_image("shared:3", megabytes=16)
        for node in (2, 3):
            start_pod(lab, f"outside-{node}", image, node)
        for node in (2, 3):
            lab.wait_running(f"outside-{node}")
        self.assertEqual(lab.downloads(image), 1)

    def test_4_uninstall_deletes_the_secret(self) -> None:
        self.lab.uninstall()
        self.assertEqual(self.lab.get("-n", NAMESPACE, "secrets")["items"], [])

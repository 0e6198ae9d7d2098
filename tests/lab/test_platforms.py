"""The chart on nodes set up as managed clusters set them up."""

import json

from harness import CHART, DOCKER_CONFIG, NAMESPACE, PRIVATE_REGISTRY, REGISTRY, ROOT, CommandFailed, Json, Scenario, wait_for

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# The settings of EKS's Amazon Linux 2023 image that bear on pulls, and what the lab needs.
EKS = f"""version = 3
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.cri.v1.images"]
  discard_unpacked_layers = true
  pinned_images.sandbox = "{REGISTRY}/lab/pause:1"
  registry.config_path = "/etc/containerd/certs.d:/etc/docker/certs.d"
[plugins."io.containerd.cri.v1.runtime"]
  restrict_oom_score_adj = true
  disable_apparmor = true
  cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/lab.d" }}
"""


class Platforms(Scenario):
    containerd = "2"

    def configure_containerd(self, config: str) -> None:
        self.lab.write(1, "/etc/containerd/config.toml", config)
        self.lab.stop(1, "containerd")
        self.lab.start(1, "containerd")
        wait_for("containerd", lambda: self.lab.on(1, "ctr", "version"))

    def render(self, *flags: str) -> str:
        return self.lab.on(1, "helm", "template", "nearpull", str(CHART), "-n", NAMESPACE, *flags)

    def test_1_the_plain_manifests_serve_on_stock_eks_and_clean_up(self) -> None:
        lab = self.lab
        # A folder in the list's second half, which a new _default in the first must not hide.
        lab.on(1, "mkdir", "-p", "/etc/docker/certs.d")
        lab.on(1, "cp", "-a", f"/etc/containerd/certs.d/{REGISTRY}", "/etc/docker/certs.d/second.example")
        self.configure_containerd(EKS)
        self.assertNotIn("warning", lab.on(1, "sh", "-c", f"{lab.binary} install --dry-run 2>&1"))
        manifests, cleanup = (
            lab.with_lab_image((ROOT / f"config/manifests/{name}.yaml").read_text()) for name in ["nearpull", "cleanup"]
        )
        lab.kubectl("apply", "-f", "-", stdin=manifests)
        lab.wait_mirrored()

        for name, registry in {"first": REGISTRY, "second": "second.example"}.items():
            image = lab.push_image(f"{name}:1")
            lab.run_pod(name, f"{registry}/lab/{name}:1")
            self.assertEqual((lab.downloads(image), lab.downloads(image, by="nearpull")), (1, 1))

        lab.kubectl("-n", NAMESPACE, "delete", "daemonsets,deployments", "--all")
        lab.kubectl("apply", "-f", "-", stdin=cleanup)
        lab.kubectl("-n", NAMESPACE, "wait", "--for=condition=Complete", "job/nearpull-cleanup", "--timeout=120s")
        self.assertNotIn("_default", lab.on(1, "ls", "/etc/containerd/certs.d"))
        lab.kubectl("delete", "-f", "-", stdin=cleanup)
        lab.kubectl("delete", "-f", "-", "--ignore-not-found", "-l", "app.kubernetes.io/name=nearpull", stdin=manifests)

    def test_2_external_mode_mounts_and_writes_none_of_the_runtimes_files(self) -> None:
        lab = self.lab
        # The platform's part.
        lab.on(1, lab.binary, "install")
        files = ["find", "/etc/containerd", "-printf", "%p %T@\\n"]
        before = lab.on(1, *files)
        lab.kubectl("taint", "node", "node1", "startup-taint.cluster-autoscaler.kubernetes.io/nearpull:NoSchedule")
        # With no hosts folder to learn from, the registry's CA and login come from the values.
        listed = lab.push_image("listed:1", private=True)
        lab.kubectl("-n", NAMESPACE, "create", "configmap", "ca", f"--from-file={lab.dir}/state/ca.crt")
        lab.create_pull_secret(NAMESPACE, "login", DOCKER_CONFIG)
        lab.install(
            {
                "runtime": {"kind": "external"},
                "ca": {"configMap": "ca", "hostBundle": BUNDLE},
                "credentials": {"pullSecrets": ["login"]},
                "config": {"registry": {PRIVATE_REGISTRY: {"share_private": True}}},
                "warm": {"images": [listed]},
            }
        )

        wait_for("the list to be warm", lambda: lab.downloads(listed, by="nearpull"))
        lab.run_pod("listed", listed)

        self.assertEqual(lab.downloads(listed), 1)
        volumes = lab.nearpull_pods()[0]["spec"]["volumes"]
        mounted = [each["hostPath"]["path"] for each in volumes if "hostPath" in each]
        self.assertEqual(mounted, ["/var/lib/nearpull", BUNDLE])
        self.assertEqual(lab.on(1, *files), before)

    def test_3_on_cri_o_the_agent_writes_the_drop_in_sends_the_signal_and_unpacks(self) -> None:
        lab = self.lab
        lab.on(1, "sh", "-c", f"setsid python3 {ROOT}/tests/lab/crio.py >/dev/null 2>&1 &")
        wait_for("the stand-in", lambda: lab.on(1, "ls", "/run/started"))

        values = {"runtime": {"kind": "crio", "registries": ["quay.io"]}, "priority": {"preempt": False}}
        config = {"registry": {"quay.io": {"url": f"http://{REGISTRY}"}}}
        ahead = {"enabled": True, "minFree": "10MiB"}
        more = {"unpack": ahead | {"crio": True}, "prefetch": ahead, "cache": {"maxSize": "8MiB"}}
        lab.install({**values, **more, "config": config})

        wait_for("the signal", lambda: lab.on(1, "ls", "/run/reloaded"))
        self.assertIn("127.0.0.1:7439/quay.io", lab.on(1, "cat", "/etc/containers/registries.conf.d/zz-nearpull.conf"))
        self.assertEqual(lab.nearpull_pods()[0]["spec"]["preemptionPolicy"], "Never")

        def status(part: str) -> Json:
            return json.loads(lab.on(1, lab.binary, "status", "--json"))[part] or {}

        wait_for("unpacking to start", lambda: status("unpacking").get("active"))
        # Its layer is twice the cache's size. The pod never gets as far as the kubelet's own pull.
        image, name = lab.push_image("stored:1", megabytes=16), "quay.io/lab/stored:1"
        lab.start_pod("stored", name, spec={"volumes": [{"name": "absent", "secret": {"secretName": "absent"}}],
            "containers": [{"name": "main", "image": name, "volumeMounts": [{"name": "absent", "mountPath": "/absent"}]}]})
        wait_for("its staged files", lambda: lab.on(1, "find", "/var/lib/containers/storage", "-name", "data", "-size", "16M"))
        wait_for("its prefetch", lambda: [it for it in status("prefetch").get("recent", []) if it["image"] == name])

        lab.on(1, "curl", "-fsS", "--unix-socket", "/run/crio/crio.sock", f"http://crio/pull/{name}")

        lab.on(1, "sh", "-c", "ls /var/lib/containers/storage/overlay/*/diff/data")
        [record] = wait_for("its record", lambda: status("unpacking").get("recent"))
        self.assertEqual((record["declined"], lab.downloads(image)), (None, 1))

    def test_4_every_platforms_values_are_accepted_and_render_the_same_twice(self) -> None:
        for values in sorted((CHART.parent / "platforms").iterdir()):
            with self.subTest(values.name):
                rendered = self.render("-f", str(values))
                self.assertEqual(rendered, self.render("-f", str(values)))
                self.assertNotIn("\nkind: Secret", rendered)
                self.lab.kubectl("apply", "--dry-run=server", "-f", "-", stdin=rendered)

    def test_5_a_mistake_in_the_values_is_named(self) -> None:
        for setting in ["runtime.knid=crio", "cache.hostPath=relative", "proxy.https=http://me:secret@proxy"]:
            with self.assertRaisesRegex(CommandFailed, "schema"):
                self.render("--set", setting)

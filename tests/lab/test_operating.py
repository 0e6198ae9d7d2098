"""What an operator sees: commands by `kubectl exec` into an image with no shell, and Prometheus."""

import json
import re

from harness import NAMESPACE, REGISTRY, CommandFailed, Json, Scenario, wait_for

PROMETHEUS = "127.0.0.1:9090"


def operators_kind(kind: str) -> Json:
    """Stands in for one of the Prometheus Operator's definitions, and checks nothing."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def snake_case(keys: Json) -> Json:
    return {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in keys.items()}


class Operating(Scenario):
    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        for kind in ["PodMonitor", "PrometheusRule"]:
            cls.lab.apply(operators_kind(kind))
            wait_for(f"the kind {kind}", lambda: cls.lab.get(kind))
        cls.lab.install({"metrics": {part: {"enabled": True} for part in ["podMonitor", "alerts", "dashboard"]}})
        cls.lab.wait_mirrored()

    def nearpull(self, *args: str) -> str:
        return self.lab.kubectl("-n", NAMESPACE, "exec", "daemonset/nearpull", "--", "/nearpull", *args)

    def test_1_the_commands_need_no_flag(self) -> None:
        image = self.lab.push_image("seen:1")
        self.lab.run_pod("seen", image)

        report = wait_for("doctor to find nothing wrong", lambda: self.nearpull("doctor", image))

        for words in ["the agent keeps nearpull as its first mirror", "it last asked", "the same manifest"]:
            self.assertIn(words, report)
        self.assertIn(image, self.nearpull("ls", "--quiet").split())
        self.assertGreater(json.loads(self.nearpull("status", "--json"))["traffic"]["served"], 2**20)
        [pull] = json.loads(self.nearpull("pulls", image, "--json"))[:1]
        self.assertEqual((pull["result"], pull["tag"]), ("complete", "1"))
        self.assertGreater(pull["bytes"]["registry"], 2**20)

    def test_1_in_an_outage_the_pods_event_names_the_registry_and_the_cause(self) -> None:
        self.lab.stop(1, "registry")
        self.addCleanup(self.lab.start, 1, "registry")
        self.lab.start_pod("unlucky", f"{REGISTRY}/lab/unseen:1")
        self.addCleanup(self.lab.kubectl, "delete", "pod", "unlucky", "--wait=false")

        events = wait_for("the event", lambda: [it for it in self.lab.pull_failures() if "Failed to pull" in it])

        self.assertRegex(events[0], f"the registry {REGISTRY} is unavailable: .*refused")

    def test_2_the_pod_monitors_rules_lead_prometheus_to_the_daemon(self) -> None:
        lab = self.lab
        monitor = lab.get("-n", NAMESPACE, "podmonitor", "nearpull")["spec"]
        labels = ",".join(f"{key}={value}" for key, value in monitor["selector"]["matchLabels"].items())
        # Debian's Prometheus is built without Kubernetes discovery. This is what that finds for containers with no ports.
        targets = [
            {
                "targets": [pod["status"]["podIP"]],
                "labels": {
                    "__meta_kubernetes_pod_ip": pod["status"]["podIP"],
                    "__meta_kubernetes_pod_node_name": pod["spec"]["nodeName"],
                    "__meta_kubernetes_pod_container_name": container["name"],
                    "container": container["name"],
                },
            }
            for pod in lab.get("-n", NAMESPACE, "pods", "-l", labels)["items"]
            for container in pod["spec"]["containers"]
        ]
        scrape = {
            "job_name": "nearpull",
            "scrape_interval": "1s",
            "static_configs": targets,
            "relabel_configs": [snake_case(rule) for rule in monitor["podMetricsEndpoints"][0]["relabelings"]],
        }
        lab.write(1, "/run/rules.json", json.dumps(lab.get("-n", NAMESPACE, "prometheusrule", "nearpull")["spec"]))
        lab.write(1, "/run/scrape.json", json.dumps({"scrape_configs": [scrape], "rule_files": ["rules.json"]}))
        flags = f"--config.file=/run/scrape.json --storage.tsdb.path=/run/tsdb --web.listen-address={PROMETHEUS}"
        lab.on(1, "sh", "-c", f"prometheus {flags} >/dev/null 2>&1 & echo $! >/run/prometheus.pid")
        self.addCleanup(lab.signal, 1, "prometheus", "KILL")

        query = ["promtool", "query", "instant", f"http://{PROMETHEUS}", "up == 1"]
        [series] = wait_for("a scrape", lambda: lab.on(1, *query).strip(), 60).splitlines()

        self.assertIn('container="serve", instance="node1"', series)
        dashboard = lab.get("-n", NAMESPACE, "configmap", "nearpull-dashboard")["data"]["nearpull.json"]
        self.assertEqual(json.loads(dashboard)["uid"], "nearpull")

    def test_3_doctor_fails_when_the_runtime_would_ignore_the_mirror(self) -> None:
        self.lab.write(1, "/etc/containerd/config.toml", "version = 2\n")

        def complaint() -> str:
            try:
                self.nearpull("doctor")
            except CommandFailed as failure:
                return str(failure) if "ignores its mirrors" in str(failure) else ""
            return ""

        self.assertIn("set config_path", wait_for("doctor to fail", complaint))

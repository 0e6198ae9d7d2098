"""What keeps a fleet safe: narrow mounts, the off switch without an agent, denied patches, and nodes that lose their pod."""

from typing import Any

from harness import NAMESPACE, CommandFailed, Json, Scenario, wait_for
from warming import TAINT, condition, taints, wait_event

VALUES: dict[str, Any] = {"nodeSelector": {"cache": "on"}, "guard": {"agentLostAfter": "5s"}}
KEEP_TAINTS = "keep-pool-taints"


def admission_policy(kind: str, spec: Json) -> Json:
    return {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": KEEP_TAINTS}, "spec": spec}


class Fleet(Scenario):
    nodes = 2

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        cls.lab.kubectl("label", "node", "node1", "cache=on")
        cls.lab.install(VALUES)
        cls.lab.wait_mirrored()

    def test_1_the_agent_sees_only_the_runtimes_files_and_writes_only_the_hosts_folder(self) -> None:
        lab = self.lab
        host = f"/proc/{lab.on(1, 'pgrep', '-f', '^/nearpull agent --config').strip()}/root/host"

        self.assertEqual(lab.on(1, "ls", f"{host}/etc").split(), ["containerd", "docker"])
        lab.on(1, "touch", f"{host}/etc/containerd/certs.d/_default/hosts.toml")
        with self.assertRaisesRegex(CommandFailed, "Read-only file system"):
            lab.on(1, "touch", f"{host}/etc/containerd/config.toml")

    def test_2_the_off_switch_opens_a_node_whose_pod_cannot_start(self) -> None:
        lab = self.lab
        with self.assertRaisesRegex(CommandFailed, "min_fre"):
            lab.install(VALUES | {"config": {"cache": {"min_fre": "1GiB"}}}, wait=False)
        # The schema knows the keys, but only the program can judge a value.
        lab.install(VALUES | {"config": {"cache": {"min_free": "plenty"}}}, wait=False)
        lab.kubectl("taint", "node", "node2", f"{TAINT}:NoSchedule")
        lab.kubectl("label", "node", "node2", "cache=on")
        wait_for("the termination message", lambda: "cache.min_free: " in str([it["status"] for it in lab.nearpull_pods(2)]))
        self.assertEqual(taints(lab, 2), [TAINT])

        lab.kubectl("-n", NAMESPACE, "create", "configmap", "nearpull-bypass")

        self.assertIn("The guard lifted", wait_event(lab, "node2", "NearpullBypassed")["message"])
        self.assertEqual(taints(lab, 2), [])
        lab.kubectl("-n", NAMESPACE, "delete", "configmap", "nearpull-bypass")
        lab.install(VALUES)
        lab.wait_mirrored(2)

    def test_3_a_taint_that_the_platform_will_not_release_is_reported(self) -> None:
        lab = self.lab
        # As the admission webhook of AKS does for a node pool's taints.
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]}
        kept = "size(object.spec.?taints.orValue([])) >= size(oldObject.spec.?taints.orValue([]))"
        validation = {"expression": kept, "message": "taints are managed by the node pool"}
        policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}
        lab.kubectl("taint", "node", "node2", "probe:PreferNoSchedule")
        lab.apply(admission_policy("ValidatingAdmissionPolicy", policy))
        lab.apply(admission_policy("ValidatingAdmissionPolicyBinding", {"policyName": KEEP_TAINTS, "validationActions": ["Deny"]}))
        untaint = "kubectl taint node node2 probe- --dry-run=server 2>&1; true"
        wait_for("the policy", lambda: "managed by the node pool" in lab.on(1, "sh", "-c", untaint))

        lab.kubectl("taint", "node", "node2", f"{TAINT}:NoSchedule")

        self.assertRegex(wait_event(lab, "node2", "NearpullDenied")["message"], "managed by the node pool.*AKS")
        wait_for("the condition to say so", lambda: "managed by the node pool" in condition(lab, 2)["message"])
        lab.kubectl("delete", "validatingadmissionpolicybinding", KEEP_TAINTS)
        wait_for("the taint to lift", lambda: not taints(lab, 2))

    def test_4_a_node_that_loses_its_pod_turns_unknown_and_is_cleaned_by_the_uninstall(self) -> None:
        lab = self.lab
        lab.kubectl("label", "node", "node2", "cache-")
        wait_for("the condition to turn Unknown", lambda: condition(lab, 2)["status"] == "Unknown")
        self.assertEqual((condition(lab, 1)["status"], condition(lab, 2)["reason"]), ("True", "AgentGone"))
        self.assertIn("_default", lab.on(2, "ls", "/etc/containerd/certs.d"))

        self.assertNotIn("not cleaned", lab.uninstall())

        for node in (1, 2):
            self.assertNotIn("_default", lab.on(node, "ls", "/etc/containerd/certs.d"))
            self.assertEqual((lab.on(node, "ls", "-A", "/var/lib/nearpull"), condition(lab, node)), ("", {}))

"""The --cluster commands, for a user who has only the chart's viewer role, and for a pod that has nothing."""

import json

from harness import BUSYBOX, NAMESPACE, REGISTRY, CommandFailed, Json, Scenario, wait_for

# The guard stays on node 1, since node 2 is going to die.
VALUES = {
    "clusterView": {"keepTotals": True, "viewers": [{"kind": "Group", "name": "support"}]},
    "guard": {"nodeSelector": {"kubernetes.io/hostname": "node1"}},
}
IMAGE = f"{REGISTRY}/lab/confidential:1"


class View(Scenario):
    nodes = 2

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        lab, state = cls.lab, cls.lab.dir / "state"
        key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /run/sam.key -out /run/sam.crt"
        signer = f"-CA {state}/ca.crt -CAkey {state}/ca.key -addext basicConstraints=CA:FALSE"
        lab.on(1, "sh", "-c", f"openssl req -x509 {key} {signer} -subj /CN=sam/O=support")
        certificate, private_key = (lab.on(1, "cat", f"/run/sam.{kind}") for kind in ("crt", "key"))
        version = "client.authentication.k8s.io/v1"
        status = {"clientCertificateData": certificate, "clientKeyData": private_key}
        lab.write(1, "/run/sam.json", json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))
        plug_in = {"apiVersion": version, "command": "cat", "args": ["/run/sam.json"], "interactiveMode": "Never"}
        users = {
            "certificate": {"client-certificate": "/run/sam.crt", "client-key": "/run/sam.key"},
            "plug-in": {"exec": plug_in},
        }
        cluster = {"server": "https://198.51.100.1:443", "certificate-authority": f"{state}/ca.crt"}
        kubeconfig = {
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": name, "user": user} for name, user in users.items()],
            "contexts": [{"name": name, "context": {"cluster": "lab", "user": name}} for name in users],
            "current-context": "certificate",
        }
        lab.write(1, "/run/sam.kubeconfig", json.dumps(kubeconfig))
        lab.on(1, "sh", "-c", f"mkdir /run/plugins && ln -s {lab.binary} /run/plugins/kubectl-nearpull")

    def kubectl(self, *args: str) -> str:
        """As Sam from support, who has the plug-in."""
        script = 'PATH=/run/plugins:$PATH KUBECONFIG=/run/sam.kubeconfig kubectl "$@"'
        return self.lab.on(1, "sh", "-c", script, "sh", *args)

    def view(self, *args: str) -> Json:
        answer: Json = json.loads(self.kubectl("nearpull", *args, "--json"))
        return answer

    def reasons(self) -> dict[str, list[str]]:
        return {node["name"]: [it["reason"] for it in node["attention"]] for node in self.view("status")["nodes"]}

    def test_1_before_an_install_doctor_checks_the_prerequisites(self) -> None:
        report = self.lab.on(1, self.lab.binary, "doctor", "--cluster")

        self.assertIn("not installed in the namespace nearpull", report)
        self.assertRegex(report, r"ok +runtime +all 2 +containerd \d")
        with self.assertRaisesRegex(CommandFailed, "Ask for the chart's viewer role"):
            self.view("status")

    def test_2_the_role_answers_the_daily_questions(self) -> None:
        lab = self.lab
        lab.install(VALUES)
        lab.push_image("confidential:1", megabytes=4)
        wait_for("every node to work", lambda: self.reasons() == {"node1": [], "node2": []})
        lab.start_pod("web", IMAGE, node=2)
        lab.wait_running("web")

        [held] = self.view("ls", IMAGE, "--context=plug-in")["images"]
        self.assertEqual(held["nodes"] + held["partly"], ["node2"])
        self.assertEqual({pull["node"] for pull in self.view("pulls", IMAGE)["pulls"]}, {"node2"})
        doctor = self.kubectl("nearpull", "-n", NAMESPACE, "doctor", "--timeout=30s")
        self.assertRegex(doctor, r"ok +runtime +all 2 +the agent keeps nearpull as its first mirror")
        self.assertIn("2, all working", self.kubectl("nearpull", "status", "--timeout=30s"))

    def test_3_the_role_opens_nothing_else(self) -> None:
        for verb, resource, subresource in [
            *((verb, "pods", part) for verb in ("get", "create") for part in ("exec", "portforward", "proxy")),
            ("get", "nodes", "proxy"),
            ("get", "secrets/nearpull-peer", ""),
            ("get", "services/nearpull-peers:10250", "proxy"),
            ("create", "services/https:nearpull-view:view", "proxy"),
            ("create", "serviceaccounts/nearpull-guard", "token"),
        ]:
            with self.subTest(f"{verb} {resource} {subresource}"), self.assertRaisesRegex(CommandFailed, r"\nno\n"):
                self.kubectl("auth", "can-i", "-n", NAMESPACE, verb, resource, f"--subresource={subresource}")

    def test_4_an_ordinary_pod_learns_no_name(self) -> None:
        lab = self.lab
        lab.start_pod("ordinary", BUSYBOX)
        lab.wait_running("ordinary")
        container = lab.get("pod", "ordinary")["status"]["containerStatuses"][0]["containerID"].split("/")[-1]
        tasks = [row.split() for row in lab.on(1, "ctr", "-n", "k8s.io", "task", "list").splitlines()]
        [pid] = [task[1] for task in tasks if task[0] == container]
        curl = ["nsenter", "-t", pid, "-n", "curl", "-sS", "--insecure", "-m", "20", "-w", "%{http_code}"]

        for audience in ([], ["--audience=nearpull-view"]):
            token = lab.kubectl("create", "token", "default", "--duration=10m", *audience).strip()
            answer = lab.on(1, *curl, "-H", f"nearpull-token: {token}", "https://198.51.100.1:7443/v1/images")
            self.assertRegex(answer, r"^the token is not for the service account .*\n401$")
        with self.assertRaisesRegex(CommandFailed, r"curl: \((35|55|56)\)"):
            lab.on(1, *curl, "--data", "null", "https://198.51.100.1:7440/peer/v1/inspect/images")

    def test_5_a_node_that_dies_is_listed_and_then_stays_in_the_totals(self) -> None:
        lab = self.lab
        served = wait_for("its pull to count", lambda: self.view("status")["nodes"][1]["last_day"]["served"])
        lab.kubectl("label", "node", "node1", "nearpull/bypass=true")
        lab.kill(2)
        wait_for("both to show", lambda: self.reasons() == {"node1": ["bypassed"], "node2": ["no_answer"]})

        lab.kubectl("delete", "node", "node2")
        stored = ["-n", NAMESPACE, "configmap", "nearpull-totals"]
        wait_for("the totals to be stored", lambda: json.loads(lab.get(*stored)["data"]["gone.json"])["nodes"] == 1)
        lab.kubectl("-n", NAMESPACE, "delete", "pod", "-l", "app.kubernetes.io/component=guard")

        totals = wait_for("the next guard", lambda: (it := self.view("status")["totals"]) and it["persistent"] and it)
        self.assertEqual(totals["gone_nodes"], 1)
        self.assertGreaterEqual(totals["pulls"]["day"]["served"], served)

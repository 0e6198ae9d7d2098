"""Who pulls through the chart's nearpull, with which names and logins."""

import itertools
import json
from pathlib import Path

from harness import (
    CONTAINERDS,
    DOCKER_CONFIG,
    LOGIN,
    PREFIX,
    PRIVATE_REGISTRY,
    REGISTRY,
    CommandFailed,
    Scenario,
    wait_for,
)

DIRECT = "198.51.100.1:5001"
PROVIDERS = "/etc/credential-providers"
IDENTITY = "/etc/kubernetes/cloud.json"
ANSWER = {
    "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
    "kind": "CredentialProviderResponse",
    "cacheKeyType": "Registry",
    "auth": {PRIVATE_REGISTRY: dict(zip(["username", "password"], LOGIN.split(":")))},
}
PROVIDER_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1",
    "kind": "CredentialProviderConfig",
    "providers": [
        {
            "name": "cloud-login",
            "apiVersion": ANSWER["apiVersion"],
            "matchImages": [PRIVATE_REGISTRY],
            "defaultCacheDuration": "1h",
        }
    ],
}
PLUG_IN = f"""#include <stdio.h>
int main(void) {{
    FILE *identity = fopen("{IDENTITY}", "r");
    while (getchar() != EOF) {{}}
    for (int byte; (byte = fgetc(identity)) != EOF;) putchar(byte);
}}
"""


class Clients(Scenario):
    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        lab = cls.lab
        # A second name for the open registry.
        hosts = f'server = "http://{REGISTRY}"\n[host."http://{REGISTRY}"]\n'
        lab.write(1, f"/etc/containerd/certs.d/{DIRECT}/hosts.toml", hosts)
        hub = {"docker.io": {"url": f"http://{REGISTRY}"}}
        lab.install({"config": {"registry": hub}, "runtime": {"direct": [DIRECT]}})
        lab.wait_mirrored()

    def test_1_kube_image_keepers_names_run(self) -> None:
        for name, registry in {"port": "198.51.100.1-5000/", "hub": "docker.io/", "short": ""}.items():
            image = self.lab.push_image(f"{name}:1")
            self.lab.run_pod(name, f"localhost:7439/{registry}lab/{name}:1")
            self.assertEqual(self.lab.downloads(image, by="nearpull"), 1)

    def test_2_a_direct_registry_is_not_cached(self) -> None:
        image = self.lab.push_image("cni:1")
        self.lab.run_pod("cni", f"{DIRECT}/lab/cni:1")
        self.assertEqual((self.lab.downloads(image), self.lab.downloads(image, by="containerd")), (1, 1))

    def test_3_a_cached_private_image_needs_the_pull_secret(self) -> None:
        lab = self.lab
        image = lab.push_image("private:1", private=True)
        # The kubelet picks a login by the image's name, so the second spelling needs an entry of its own.
        prefix = "localhost:7439/198.51.100.1-5443"
        login = json.loads(DOCKER_CONFIG)["auths"][PRIVATE_REGISTRY]
        logins = json.dumps({"auths": {PRIVATE_REGISTRY: login, prefix: login}})
        lab.create_pull_secret("default", "login", logins)
        for name, spelling in {"cold": image, "warm": image, "prefixed": f"{prefix}/lab/private:1"}.items():
            lab.run_pod(name, spelling, {"imagePullSecrets": [{"name": "login"}]})
            lab.forget(1, "lab/private")
        self.assertEqual((lab.downloads(image), lab.downloads(image, by="nearpull")), (1, 1))

        lab.start_pod("stranger", image)
        refusal = wait_for("the refusal", lab.pull_failures)[0]
        self.assertRegex(refusal, "authorization failed|401 Unauthorized")
        lab.kubectl("delete", "pod", "stranger")

    def test_4_skopeo_pulls_through_the_generated_registries_conf(self) -> None:
        lab = self.lab
        image = lab.push_image("crio:1")
        operators = f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true\n'
        blocked = f'[[registry]]\nlocation = "{REGISTRY}/lab/pause"\nblocked = true\n'
        lab.write(1, "/etc/containers/registries.conf", operators + blocked)
        lab.write(1, "/run/crio.toml", f'runtime.registries = ["{REGISTRY}"]')
        lab.on(1, lab.binary, "install", "--runtime=crio", "--config=/run/crio.toml")

        for number, skopeo in enumerate([Path("/usr/bin/skopeo"), PREFIX / "containers/bin/skopeo"]):
            copy = [str(skopeo), "--insecure-policy", "copy"]
            lab.on(1, *copy, f"docker://{image}", f"dir:/run/copy{number}")
            with self.assertRaisesRegex(CommandFailed, "is blocked"):
                lab.on(1, *copy, f"docker://{REGISTRY}/lab/pause:1", "dir:/run/blocked")
        self.assertEqual((lab.downloads(image), lab.downloads(image, by="nearpull")), (1, 1))

    def test_5_every_containerd_takes_nearpull_first_and_falls_back(self) -> None:
        lab = self.lab
        server, host = f'server = "http://{REGISTRY}"', f'[host."http://{REGISTRY}"]'
        # containerd 1.x ignores a file with no [host] table, so nearpull stays out of such a file.
        shapes = [
            f"{server}\n[host]\n",
            f"{server}\r\n# Ours.\r\n{host}\r\n",
            f"{server}\n[host]\n{host}\n[header]\nx = 'y'\n",
        ]
        ctrs = [f"{folders[0]}/ctr" if folders else "/usr/bin/ctr" for folders in CONTAINERDS.values()]
        for number, (shape, ctr) in enumerate(itertools.product(shapes, ctrs)):
            with self.subTest(shape=shape, ctr=ctr):
                image, hosts = lab.push_image(f"shape:{number}", megabytes=0.1), f"/run/hosts{number}"
                lab.write(1, f"{hosts}/{REGISTRY}/hosts.toml", shape)
                for port, client in {"1": "containerd", "7439": "nearpull"}.items():
                    lab.on(1, "env", f"NEARPULL_LISTEN=127.0.0.1:{port}", lab.binary, "install", "--hosts-dir", hosts)
                    lab.on(1, ctr, "content", "fetch", "--hosts-dir", hosts, image)
                    lab.on(1, ctr, "images", "remove", "--sync", image)
                    self.assertEqual(lab.downloads(image, by=client), 1)

    def test_6_a_dynamically_linked_credential_plug_in_runs_from_the_node(self) -> None:
        lab = self.lab
        lab.write(1, f"{PROVIDERS}/config.json", json.dumps(PROVIDER_CONFIG))
        lab.on(1, "install", "-m", "600", "/dev/stdin", IDENTITY, stdin=json.dumps(ANSWER))
        lab.on(1, "cc", "-x", "c", "-", "-o", f"{PROVIDERS}/cloud-login", stdin=PLUG_IN)
        self.assertIn("libc.so", lab.on(1, "ldd", f"{PROVIDERS}/cloud-login"))
        libraries = [path for path in ["/usr", "/lib", "/lib64"] if Path(path).exists()]
        provider = {"config": f"{PROVIDERS}/config.json", "binDir": PROVIDERS, "rootFiles": [IDENTITY]}
        shared = {PRIVATE_REGISTRY: {"share_private": True}}
        lab.install({"credentials": {"provider": provider | {"hostPaths": libraries}}, "config": {"registry": shared}})

        image = lab.push_image("cloud:1", private=True)
        lab.run_pod("cloud", image)
        self.assertEqual(lab.downloads(image, by="nearpull"), 1)

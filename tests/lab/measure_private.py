"""Times private images beside public ones: `tests/lab/run.sh measure_private`. It runs as measure_start does."""

import base64
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass

import measure_start
from harness import LOGIN, NAMESPACE, REGISTRY, Json
from measure_start import NODE, NOT_READY_FOR, ROUNDS, SLOW_REGISTRY, TAINTED
from results import publish, spread

BASIC = base64.b64encode(LOGIN.encode()).decode()
PUBLIC, PEER, NODES, SECRET = "Public", "a warm peer", "the node's credentials", "the pod's secret"


@dataclass(frozen=True)
class Setup:
    """Each has a registry of its own, in front of the same images, so that nothing cached for one serves another."""

    port: int
    login: str | None
    way: str | None

    @property
    def registry(self) -> str:
        return f"198.51.100.1:{self.port}"

    @property
    def label(self) -> str:
        kind = f"Private ({self.login})" if self.login else PUBLIC
        return f"{kind}, {self.way}" if self.way else kind

    @property
    def authorization(self) -> str:
        return "Bearer allowed" if self.login == "token" else f"Basic {BASIC}"

    def server(self) -> str:
        challenge = f'Bearer realm="http://{self.registry}/token"' if self.login == "token" else 'Basic realm="lab"'
        check = f"""if ($http_authorization != "{self.authorization}") {{
            add_header WWW-Authenticate '{challenge}' always; return 401; }}"""
        return f"""server {{ listen {self.registry};
            location /token {{
                if ($request_method = POST) {{ return 405; }}
                if ($http_authorization = "Basic {BASIC}") {{ return 200 '{{"token": "allowed"}}'; }}
                return 200 '{{"token": "anonymous"}}'; }}
            location / {{ {check if self.login else ""} proxy_pass http://{REGISTRY}; }} }}"""


KINDS = [(None, None), *((login, way) for login in ("token", "Basic") for way in (PEER, NODES, SECRET))]
SETUPS = [Setup(5010 + index, login, way) for index, (login, way) in enumerate(KINDS)]
COLUMNS = ["Five images, s", "Real image, s", "The same from Ready, s"]


def docker_config(setups: list[Setup]) -> str:
    return json.dumps({"auths": {it.registry: {"auth": BASIC} for it in setups}})


class Private(measure_start.NewNodes):
    nginx = measure_start.NGINX.removesuffix("}") + "".join(it.server() for it in SETUPS) + "}"
    registries = tuple(it.registry for it in SETUPS)

    @classmethod
    def more_values(cls) -> Json:
        cls.lab.kubectl("create", "namespace", NAMESPACE)
        cls.lab.create_pull_secret(NAMESPACE, "node", docker_config([it for it in SETUPS if it.way == NODES]))
        for name in ("listed", "unlisted"):
            cls.lab.create_pull_secret("default", name, docker_config([it for it in SETUPS if it.login]))
        return {"credentials": {"pullSecrets": ["node"]}, "prefetch": {"minFree": "1GiB", "pullSecrets": ["listed"]}}

    def pull_on_peer(self, setup: Setup, image: str) -> None:
        repository, tag = image.removeprefix(f"{REGISTRY}/").split(":")
        login = ["-H", f"Authorization: {setup.authorization}"] if setup.login else []

        def get(path: str, *flags: str) -> str:
            url = f"http://127.0.0.1:7439/v2/{repository}/{path}?ns={setup.registry}"
            return self.lab.on(1, "curl", "-fsS", *login, *flags, url)

        manifest = json.loads(get(f"manifests/{tag}"))
        for blob in [manifest["config"], *manifest["layers"]]:
            get(f"blobs/{blob['digest']}", "-o", "/dev/null")

    def time_real_image(self, image: str, spec: Json, not_ready_for: float) -> float:
        self.boot(TAINTED)
        self.lab.set_pod_network(NODE, not not_ready_for)
        container = {"name": "main", "image": image, "command": ["/pause"]}
        self.lab.start_pod("real", image, NODE, spec | {"containers": [container]})
        began, ready = self.join("real", not_ready_for)
        return ready - began

    def measure(self, setup: Setup, real: str, five: list[str]) -> list[float]:
        real, *five = (image.replace(REGISTRY, setup.registry) for image in [real, *five])
        secrets = [{"name": "listed" if setup.way == SECRET else "unlisted"}] if setup.login else []
        spec = {"imagePullSecrets": secrets, "terminationGracePeriodSeconds": 0}
        from_ready = self.time_real_image(real, spec, NOT_READY_FOR)
        of_five = self.run_five("five", five, spec)
        self.lab.remove(NODE)
        from_start = self.time_real_image(real, spec, 0)
        self.lab.remove(NODE)
        return [of_five, from_start, from_ready]

    def test_private_images_beside_public_ones(self) -> None:
        real = self.push_real_image().replace(SLOW_REGISTRY, REGISTRY)
        five = [self.lab.push_image(f"five:{it}", megabytes=60) for it in range(5)]
        for setup in SETUPS:
            for image in [real, *five] if setup.way == PEER else []:
                self.pull_on_peer(setup, image)
        times: dict[Setup, list[list[float]]] = defaultdict(list)
        for number in range(ROUNDS):
            first = 3 * number % len(SETUPS)
            for setup in SETUPS[first:] + SETUPS[:first]:
                times[setup].append(self.measure(setup, real, five))
                print(f"{setup.label}: {[round(it, 1) for it in times[setup][-1]]}", flush=True)

        def cell(setup: Setup, column: int) -> str:
            """It is bold if it misses the goal: 1.15 times the public image's time, plus 1 s."""
            own, public = ([each[column] for each in times[it]] for it in (setup, SETUPS[0]))
            is_missed = statistics.median(own) > 1.15 * statistics.median(public) + 1
            return f"**{spread(own)}**" if is_missed else spread(own)

        rows = [[setup.label, *(cell(setup, column) for column in range(len(COLUMNS)))] for setup in SETUPS]
        publish("pod-private", [f"Private images, with nearpull ({ROUNDS} rounds)", *COLUMNS], rows)

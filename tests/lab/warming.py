"""What the scenarios about warm lists and taints share."""

import base64
import os
import time

from harness import NAMESPACE, Json, Lab, wait_for

TAINT = "startup-taint.cluster-autoscaler.kubernetes.io/nearpull"


def warm_list(lab: Lab, name: str, *images: str, node: int | None = None) -> None:
    data = {"images": "\n".join(images), "nodeSelector": f"kubernetes.io/hostname=node{node}" if node else ""}
    metadata = {"name": name, "namespace": NAMESPACE, "labels": {"nearpull/warm": "true"}}
    lab.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})


def start_pod(lab: Lab, name: str, image: str, node: int) -> None:
    """Starts a pod that takes the image from the runtime if it is there."""
    container = {"name": "main", "image": image, "command": ["/pause"], "imagePullPolicy": "IfNotPresent"}
    lab.start_pod(name, image, node, {"containers": [container], "terminationGracePeriodSeconds": 0})


def events(lab: Lab, name: str) -> list[Json]:
    found: list[Json] = lab.get("events", "-A", f"--field-selector=involvedObject.name={name}")["items"]
    return found


def wait_event(lab: Lab, name: str, *reasons: str) -> Json:
    """The first Event about a node or pod that has one of these reasons."""
    return wait_for(f"{reasons} on {name}", lambda: [it for it in events(lab, name) if it["reason"] in reasons])[0]


def wait_lifted(lab: Lab, node: int) -> Json:
    """The Event that says why the node's taint was lifted."""
    reasons = ["Warm", "Incomplete", "Stalled", "TimedOut", "Bypassed", "Overdue"]
    return wait_event(lab, f"node{node}", *(f"Nearpull{reason}" for reason in reasons))


def taints(lab: Lab, node: int) -> list[str]:
    """The keys of nearpull's taints on the node."""
    keys = [taint["key"] for taint in lab.get("node", f"node{node}")["spec"].get("taints", [])]
    return [key for key in keys if key.startswith(TAINT)]


def condition(lab: Lab, node: int) -> Json:
    conditions: list[Json] = lab.get("node", f"node{node}")["status"]["conditions"]
    return next((found for found in conditions if found["type"] == "NearpullReady"), {})


def container_ids(lab: Lab) -> list[str]:
    """These change when any of nearpull's containers on a node restarts."""
    return [status["containerID"] for pod in lab.nearpull_pods() for status in pod["status"]["containerStatuses"]]


def nearpull(lab: Lab, *args: str) -> str:
    """Runs the program as the cluster's administrator would, with a kubeconfig."""
    return lab.on(1, f"{os.environ['LAB_BUILD']}/nearpull", *args)


def peer_secret(lab: Lab, key: str) -> str:
    return base64.b64decode(lab.get("-n", NAMESPACE, "secret", "nearpull-peer")["data"].get(key, "")).decode()


def wait_peers_ready(lab: Lab, *nodes: int) -> None:
    """Waits until these nodes' daemons show callers the certificate that is now in the Secret."""
    certificate = wait_for("the guard's Secret", lambda: peer_secret(lab, "tls.crt")).strip()

    def presented() -> bool:
        # A kubelet looks at a mounted Secret about once a minute, or when the pod changes.
        lab.kubectl("-n", NAMESPACE, "annotate", "pods", "--all", "--overwrite", f"lab/refreshed={time.time()}")
        hellos = (f"openssl s_client -connect 198.51.100.{node}:7440; true" for node in nodes)
        return all(certificate in lab.on(1, "sh", "-c", hello) for hello in hellos)

    wait_for("the daemons to load the certificate", presented)


def workload(kind: str, name: str, pod: Json, **spec: object) -> Json:
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": {"terminationGracePeriodSeconds": 0} | pod}
    spec |= {"selector": {"matchLabels": labels}, "template": template}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}

"""Stands in for a CRI-O that is serving the kubelet. It notes its reload in /run/reloaded, and pulls with skopeo."""

import json
import signal
import socket
import subprocess
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

SOCKET = Path("/run/crio/crio.sock")
SAME = [{"container_id": 0, "host_id": 0}]
INFO = {
    "storage_driver": "overlay",
    "storage_root": "/var/lib/containers/storage",
    "default_id_mappings": {"uids": SAME, "gids": SAME},
}
STORE = "containers-storage:[overlay@/var/lib/containers/storage+/run/containers/storage]"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path.startswith("/pull/"):
            image = self.path.removeprefix("/pull/")
            subprocess.run(
                ["skopeo", "--insecure-policy", "copy", f"docker://{image}", STORE + image], check=True, timeout=90
            )
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + (json.dumps(INFO) if self.path == "/info" else "").encode())


Path("/proc/self/comm").write_text("crio")
signal.signal(signal.SIGHUP, lambda *_: Path("/run/reloaded").touch())
SOCKET.parent.mkdir(exist_ok=True)
# Looking for an image makes the store.
subprocess.run(["skopeo", "inspect", STORE + "absent"], check=False, timeout=90)
with ThreadingUnixStreamServer(str(SOCKET), Handler) as server, socket.socket(socket.AF_UNIX) as kubelet:
    kubelet.connect(str(SOCKET))
    server.handle_request()
    Path("/run/started").touch()
    server.serve_forever()

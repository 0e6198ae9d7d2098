"""nearpull as part of a node's image, without the chart."""

from harness import ROOT, Scenario, wait_for


class NodeImage(Scenario):
    def test_1_a_pull_waits_on_a_socket_that_is_held_before_the_daemon_starts(self) -> None:
        lab = self.lab
        image = lab.push_image("held:1")
        lab.on(1, lab.binary, "install")
        # systemd's own tool starts this at the first connection, and the script holds the proxy back further.
        serve = f"{lab.binary} serve --cache-dir /var/lib/activated"
        script = f"echo $$ >/run/activated.pid; until [ -e /run/go ]; do sleep 0.1; done; exec {serve}"
        lab.write(1, "/run/activate", script)
        lab.on(1, "sh", "-c", "setsid systemd-socket-activate -l 127.0.0.1:7439 sh /run/activate >/run/log 2>&1 &")
        wait_for("the socket", lambda: lab.on(1, "ss", "-Hltn", "sport = 7439"))

        lab.start_pod("held", "localhost:7439/198.51.100.1-5000/lab/held:1", spec={"hostNetwork": True})
        wait_for("a pull to connect", lambda: lab.on(1, "cat", "/run/activated.pid"))
        self.assertEqual(lab.get("pod", "held")["status"]["phase"], "Pending")
        lab.on(1, "touch", "/run/go")

        lab.wait_running("held")
        self.assertEqual(lab.pull_failures(), [])
        self.assertEqual(lab.downloads(image, by="nearpull"), 1)
        lab.signal(1, "activated", "TERM")
        wait_for("the port to close", lambda: not lab.on(1, "ss", "-Hltn", "sport = 7439"))
        lab.on(1, lab.binary, "uninstall")

    def test_2_the_static_pod_serves(self) -> None:
        lab = self.lab
        manifest = (ROOT / "config/static-pod/nearpull.yaml").read_text()
        lab.write(1, "/etc/kubernetes/manifests/.new", lab.with_lab_image(manifest))
        lab.on(1, "mv", "/etc/kubernetes/manifests/.new", "/etc/kubernetes/manifests/nearpull.yaml")
        lab.wait_mirrored()

        image = lab.push_image("static:1")
        lab.run_pod("static", image)
        self.assertEqual((lab.downloads(image), lab.downloads(image, by="nearpull")), (1, 1))

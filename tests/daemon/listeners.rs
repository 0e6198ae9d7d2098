//! Where the proxy listens.

use std::{
    net::{Ipv6Addr, TcpListener, ToSocketAddrs},
    os::{fd::OwnedFd, unix::net::UnixDatagram},
    process::Command,
};

use nearpull_testkit::{Call, Connection, KIB, PATIENCE, Process, eventually};

use crate::scene::*;

#[test]
fn each_loopback_that_the_machine_has_is_served() {
    let loopbacks = 1 + usize::from(TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok());
    let daemon = unconfigured().listen(&["127.0.0.1:0", "[::1]:0"]).start();
    eventually("it has announced each", || daemon.addresses().len() == loopbacks);

    let by_name = ("localhost", daemon.address().port()).to_socket_addrs().unwrap().filter(|at| at.is_ipv4());
    for address in daemon.addresses().into_iter().chain(by_name) {
        Call::new(address, "/v2/").header("host", "localhost:7439").get().assert_status(200);
    }
}

#[test]
fn a_port_held_by_a_stranger_is_a_clear_error() {
    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = stranger.local_addr().unwrap();
    let setup = unconfigured().listen(&[address]);

    let mut daemon = Process::spawn(&mut setup.command());

    assert!(!daemon.wait().success());
    assert!(
        daemon.log().contains(&address.to_string()) && daemon.log().contains("in use"),
        "{}",
        daemon.log()
    );
    assert!(!setup.cache_dir().join("v1").exists(), "nothing is changed");
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let (registry, blob) = registry_with_blob(KIB);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let setup = nearpull(&registry).set("listen", [&taken]).set("cache.dir", "from-the-file");

    let by_variables =
        setup.clone().env("NEARPULL_LISTEN", "127.0.0.1:0").env("NEARPULL_CACHE_DIR", setup.cache_dir());
    let daemon =
        setup.start_as(by_variables.program().arg("serve").env("NEARPULL_CONFIG", setup.config_file()));
    warm_blob(&daemon, &blob);
    drop(daemon);

    let elsewhere = setup.dir().join("from-a-variable");
    warm_blob(
        &setup.clone().env("NEARPULL_LISTEN", taken).env("NEARPULL_CACHE_DIR", &elsewhere).start(),
        &blob,
    );
    assert!(!elsewhere.exists() && !setup.dir().join("from-the-file").exists());
}

#[test]
fn a_socket_from_systemd_is_served_across_restarts_and_readiness_is_reported() {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let setup = unconfigured().listen(&[socket.local_addr().unwrap()]);
    let notify_path = setup.dir().join("notify");
    let notifications = UnixDatagram::bind(&notify_path).unwrap();
    notifications.set_read_timeout(Some(PATIENCE)).unwrap();

    for _ in 0..2 {
        let early = Connection::open(socket.local_addr().unwrap()).unwrap();
        let serve = setup.command();
        let mut activate = Command::new("/bin/sh");
        activate.args(["-c", r#"LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null"#, "sh"]);
        activate
            .arg(serve.get_program())
            .args(serve.get_args())
            .env_clear()
            .env("NOTIFY_SOCKET", &notify_path);
        let mut daemon = setup.start_as(activate.stdin(OwnedFd::from(socket.try_clone().unwrap())));

        assert_eq!(early.send("GET", &Call::new(daemon.address(), "/v2/")).unwrap().status, 200);
        eventually("it reports readiness", || {
            let mut message = [0; 256];
            let length = notifications.recv(&mut message).unwrap();
            String::from_utf8_lossy(&message[..length]).contains("READY=1")
        });
        assert!(daemon.stop().success());
    }
}

#[test]
fn nothing_that_is_read_at_start_delays_the_first_answer() {
    let (registry, image) = registry_with_image(&[KIB]);
    let setup = nearpull(&registry);
    let never_opens = setup.dir().join("fifo");
    assert!(Command::new("mkfifo").arg(&never_opens).status().unwrap().success());
    let mut warm = setup.start();
    warm_image(&warm, &image);
    warm.stop();

    let daemon =
        setup.env("SSL_CERT_FILE", &never_opens).set("credentials.docker_configs", [&never_opens]).start();

    app(&daemon).pull(image.digest(), &image).unwrap();
}

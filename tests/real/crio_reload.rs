//! A reload that the kernel denies. A process of root's stands in for CRI-O, and another user installs.

use std::{
    fs,
    os::unix::{
        net::{UnixListener, UnixStream},
        process::{CommandExt, ExitStatusExt},
    },
    process::Command,
};

use nearpull_testkit::{
    Finish, Process, Setup,
    real::{Sandbox, run},
};

const NOBODY: u32 = 65534;

#[test]
fn a_denied_reload_is_reported_until_a_later_run_succeeds() {
    let _sandbox = Sandbox::enter();
    // The test's own binary may lie in a directory that only root can enter.
    run(&format!("install {} /run/nearpull", env!("CARGO_BIN_EXE_nearpull")));
    let setup = Setup::new("/run/nearpull").set("runtime.kind", "crio").set("runtime.host_root", "node");
    let mut crio = Process::spawn(Command::new("env").args(["--default-signal=HUP", "sleep", "600"]));
    setup.write(&format!("node/proc/{}/comm", crio.id()), "crio\n");
    let sockets = format!("node/proc/{}/net/unix", crio.id());
    setup.write(&sockets, "0000: 00000003 00000000 00000000 0001 03 4711 /var/run/crio/crio.sock\n");
    let config = setup.config_file();
    run(&format!("chown -R {NOBODY} {}", setup.dir().display()));
    let output_of = |user: u32, command: &str| {
        let output = setup.program().uid(user).args([command, "--config"]).arg(&config).finish();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };

    for command in ["install", "install", "doctor"] {
        let output = output_of(NOBODY, command);
        assert!(output.contains("was denied") && output.contains("systemctl reload crio"), "{output}");
    }
    assert!(crio.is_running());

    assert!(!output_of(0, "install").contains("denied"));
    assert_eq!(crio.wait().signal(), Some(1));
}

#[test]
fn a_crio_that_has_yet_to_accept_a_connection_is_not_signalled() {
    let _sandbox = Sandbox::enter();
    let setup = Setup::new(env!("CARGO_BIN_EXE_nearpull"))
        .set("runtime.kind", "crio")
        .set("runtime.host_root", "node");
    let mut crio = Process::spawn(Command::new("env").args(["--default-signal=HUP", "sleep", "600"]));
    setup.write(&format!("node/proc/{}/comm", crio.id()), "crio\n");
    // The kernel's own table, with a socket that is bound and a kubelet that waits.
    let sockets = setup.write(&format!("node/proc/{}/net/unix", crio.id()), "");
    let listener = UnixListener::bind(setup.dir().join("crio.sock")).unwrap();
    let _kubelet = UnixStream::connect(setup.dir().join("crio.sock")).unwrap();
    let install = || {
        fs::write(&sockets, fs::read("/proc/thread-self/net/unix").unwrap()).unwrap();
        String::from_utf8(
            setup.program().args(["install", "--config"]).arg(setup.config_file()).finish().stderr,
        )
        .unwrap()
    };

    assert!(install().contains("is not serving yet") && crio.is_running());

    let _accepted = listener.accept().unwrap();
    assert!(!install().contains("is not serving yet"));
    assert_eq!(crio.wait().signal(), Some(1));
}

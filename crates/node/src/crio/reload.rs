//! Telling CRI-O to read `registries.conf` again. One that is not running reads it when it starts.
//!
//! The processes that have still to be told are listed in a file. So a signal that is denied, or lost in a crash, is
//! sent again by the next run, and `doctor` can report it meanwhile.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::net::UnixStream,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    process::{Pid, Signal, kill_process},
};

use crate::{Error, Finding, Host, change::replace};

/// The runtime reads only the names that end in `.conf`.
const PENDING: &str = "/etc/containers/registries.conf.d/.nearpull-reload";
const SOCKET: &str = "/run/crio/crio.sock";
const ACCEPTED_WITHIN: Duration = Duration::from_millis(500);

/// Notes that the running CRI-O will need a signal. It is called before the drop-in changes.
pub(crate) fn schedule(host: &Host) -> Result<(), Error> {
    let schedule = || {
        let names = host.list(Path::new("/proc"))?;
        record(host, &names.iter().filter_map(|name| crio_process(host, name)).collect::<Vec<_>>())
    };
    schedule().map_err(Error::io("write", Path::new(PENDING)))
}

/// Sends SIGHUP to the processes that still need it.
pub(crate) fn send(host: &Host) -> Option<Finding> {
    let (mut left, mut reason) = (Vec::new(), None);
    for pid in pending(host) {
        if !is_serving(host, pid) {
            left.push(pid);
            reason = Some(format!("process {pid} is not serving yet, and a signal would end it"));
            continue;
        }
        match kill_process(pid, Signal::HUP) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => {
                left.push(pid);
                reason = Some(format!("the signal to process {pid} was denied: {error}"));
            }
        }
    }
    let recorded = record(host, &left).err().map(|error| format!("cannot write {PENDING}: {error}"));
    reason.or(recorded).map(|reason| Finding::NotReloaded { reason })
}

/// CRI-O handles the signal from some time before it accepts its first connection. The kubelet keeps one open, which
/// shows without any access to the socket. Where there is no kubelet, this makes one.
fn is_serving(host: &Host, pid: Pid) -> bool {
    let has_accepted = || {
        fs::read_to_string(host.locate(format!("/proc/{pid}/net/unix")))
            .is_ok_and(|table| lists_accepted(&table))
    };
    if has_accepted() {
        return true;
    }
    let (connection, started) = (UnixStream::connect(host.locate(SOCKET)), Instant::now());
    while connection.is_ok() && started.elapsed() < ACCEPTED_WITHIN {
        if has_accepted() {
            return true;
        }
        thread::sleep(Duration::from_millis(10));
    }
    false
}

/// A connection that still waits to be accepted has the state 02, and no inode.
fn lists_accepted(sockets: &str) -> bool {
    sockets.lines().any(|line| {
        matches!(Vec::from_iter(line.split_whitespace())[..], [.., "03", inode, path] if inode != "0" && path.ends_with("/crio.sock"))
    })
}

/// Reports a signal that an earlier run could not send.
pub(crate) fn outstanding(host: &Host) -> Option<Finding> {
    let reason =
        format!("the signal to process {} was denied, or has not been sent yet", pending(host).first()?);
    Some(Finding::NotReloaded { reason })
}

fn pending(host: &Host) -> Vec<Pid> {
    let text = host.read(Path::new(PENDING)).ok().flatten().unwrap_or_default();
    text.lines().filter_map(|line| crio_process(host, line)).collect()
}

fn record(host: &Host, pids: &[Pid]) -> io::Result<()> {
    let (path, text) = (host.locate(PENDING), pids.iter().map(|pid| format!("{pid}\n")).collect::<String>());
    match fs::read_to_string(&path) {
        Ok(known) if known == text => Ok(()),
        Ok(_) if pids.is_empty() => fs::remove_file(path),
        Err(error) if pids.is_empty() && error.kind() == ErrorKind::NotFound => Ok(()),
        _ => replace(&path, text.as_bytes(), None),
    }
}

fn crio_process(host: &Host, id: &str) -> Option<Pid> {
    let pid = id.parse().ok().filter(|pid| *pid > 0).and_then(Pid::from_raw)?;
    fs::read(host.locate(format!("/proc/{pid}/comm"))).is_ok_and(|name| name == b"crio\n").then_some(pid)
}

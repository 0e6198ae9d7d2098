//! The child's life: progress, stalls, and both sides' deaths.

use std::{
    fs,
    io::{ErrorKind, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use nearpull_layer::{Declined, Extracted, Reason, Settings};
use nearpull_testkit::{KIB, Process, TarEntry, tar};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::task::JoinHandle;

use crate::{Node, read, settings};

/// An extraction that has had the first part of its stream.
struct Halfway {
    task: JoinHandle<Result<Extracted, Declined>>,
    stream: UnixStream,
    rest: Vec<u8>,
}

async fn halfway(node: &Node) -> Halfway {
    let archive = tar(&[TarEntry::file("file", vec![1; 8 * KIB as usize])]);
    let (mut stream, theirs) = UnixStream::pair().unwrap();
    theirs.set_nonblocking(true).unwrap();
    let extraction =
        node.extractor.permit(u64::MAX).await.start(node.job(&archive, &archive), theirs).unwrap();
    let mut progress = extraction.progress();
    let task = tokio::spawn(extraction.wait());
    stream.write_all(&archive[..4096]).unwrap();
    progress.wait_for(|progress| progress.read == 4096).await.unwrap();
    Halfway { task, stream, rest: archive[4096..].into() }
}

/// This thread's only child.
fn child() -> i32 {
    fs::read_to_string("/proc/thread-self/children").unwrap().trim().parse().unwrap()
}

#[tokio::test]
async fn a_layer_is_extracted_as_it_arrives_on_a_socket_that_stays_open() {
    let node = Node::new();
    let Halfway { task, mut stream, rest } = halfway(&node).await;
    stream.write_all(&rest).unwrap();
    let layer = task.await.unwrap().unwrap().finish(&[], false).await.unwrap();
    assert_eq!(read(&layer, "file").len(), 8192);
    assert!(layer.report().peak_memory > 0);
}

#[tokio::test]
async fn dropping_an_extraction_ends_the_child_and_frees_its_directory_and_slot() {
    let node = Node::with(Settings { threads: 1, ..settings() });
    let Halfway { task, mut stream, .. } = halfway(&node).await;
    task.abort();
    assert!(task.await.is_err());
    let closed = stream.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(closed, Ok(0) | Err(ErrorKind::ConnectionReset)));
    node.wait_until_clean();
    node.layer(&[], &[]).await.unwrap();
}

#[tokio::test]
async fn a_killed_child_is_a_failure_that_names_the_signal() {
    let node = Node::new();
    let extraction = halfway(&node).await;
    kill_process(Pid::from_raw(child()).unwrap(), Signal::KILL).unwrap();
    let declined = extraction.task.await.unwrap().err().unwrap();
    assert!(declined.reason == Reason::Failed && declined.detail.contains("SIGKILL"), "{declined}");
    node.wait_until_clean();
}

#[tokio::test]
async fn a_silent_stream_is_a_stall() {
    let node = Node::with(Settings { stall_timeout: Duration::from_millis(300), ..settings() });
    let (_ours, theirs) = UnixStream::pair().unwrap();
    let extraction = node.extractor.permit(1).await.start(node.job(b"x", b"x"), theirs).unwrap();
    assert_eq!(extraction.wait().await.err().unwrap().reason, Reason::Stalled);
    node.wait_until_clean();
}

#[tokio::test]
async fn the_child_has_a_filter_and_no_descriptor_but_its_own() {
    let node = Node::new();
    let leaked = fs::File::open(node.dir.path()).unwrap();
    rustix::io::fcntl_setfd(&leaked, rustix::io::FdFlags::empty()).unwrap();
    let _extraction = halfway(&node).await;
    let process = PathBuf::from(format!("/proc/{}", child()));
    let status = fs::read_to_string(process.join("status")).unwrap();
    assert!(status.contains("Seccomp:\t2") && status.contains("NoNewPrivs:\t1"), "{status}");
    for descriptor in fs::read_dir(process.join("fd")).unwrap() {
        let target = fs::read_link(descriptor.unwrap().path()).unwrap();
        let is_socket = target.to_string_lossy().starts_with("socket:");
        assert!(is_socket || target.starts_with(node.staging()) || target == *"/dev/null", "{target:?}");
    }
}

#[tokio::test]
async fn a_missing_program_is_a_failure() {
    let node = Node::with(Settings { program: "/nonexistent".into(), ..settings() });
    assert_eq!(node.refusal(&[]).await, Reason::Failed);
    node.wait_until_clean();
}

#[test]
fn the_child_ends_when_its_parent_is_gone_though_the_stream_is_open() {
    let node = Node::new();
    let ((mut parent, theirs), (_stream, input)) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
    let mut command = Command::new(settings().program);
    let mut child =
        Process::adopt(command.stdin(OwnedFd::from(input)).stdout(OwnedFd::from(theirs)).spawn().unwrap());
    let task = json!({ "Extract": {
        "size": 1, "format": "Tar", "rules": "ContainersStorage", "min_free": 0, "threads": 4, "creates_files": true,
        "copies": false, "writes_recipe": false, "keeps_pace_with_disk": false,
    } });
    let request = json!({ "root": node.staging(), "task": task });
    writeln!(parent, "{request}").unwrap();
    let mut report = [0; 11];
    parent.read_exact(&mut report).unwrap();
    assert_eq!(&report, br#"{"Progress""#);
    drop(parent);
    assert!(!child.wait().success());
}

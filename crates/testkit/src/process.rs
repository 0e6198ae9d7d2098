use std::{
    fs,
    process::{Child, Command, ExitStatus, Output, Stdio},
    time::Duration,
};

pub use rustix::process::Signal;
use rustix::process::{Pid, Resource, Rlimit, kill_process, prlimit};
use tempfile::NamedTempFile;

use crate::eventually;

/// [`Command::output`] with a deadline, so that a command that hangs fails its test after [`crate::PATIENCE`].
pub trait Finish {
    fn finish(&mut self) -> Output;

    /// The same with standard output going elsewhere.
    fn finish_into(&mut self, stdout: impl Into<Stdio>) -> Output;
}

impl Finish for Command {
    #[track_caller]
    fn finish(&mut self) -> Output {
        let stdout = NamedTempFile::new().unwrap();
        let output = self.finish_into(stdout.reopen().unwrap());
        Output { stdout: fs::read(stdout.path()).unwrap(), ..output }
    }

    #[track_caller]
    fn finish_into(&mut self, stdout: impl Into<Stdio>) -> Output {
        let mut process = Process::spawn_into(self, Some(stdout.into()));
        Output { status: process.wait(), stdout: Vec::new(), stderr: fs::read(process.log.path()).unwrap() }
    }
}

/// A child process with its output kept. It is killed when dropped, and a failing test shows the output.
pub struct Process {
    child: Child,
    name: String,
    log: NamedTempFile,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_into(command, None)
    }

    #[track_caller]
    fn spawn_into(command: &mut Command, stdout: Option<Stdio>) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || Stdio::from(log.as_file().try_clone().unwrap());
        let name = command.get_program().display().to_string();
        let child = command.stdout(stdout.unwrap_or_else(output)).stderr(output()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot run {name}: {error}")), name, log }
    }

    /// Takes charge of a child whose output goes elsewhere.
    pub fn adopt(child: Child) -> Self {
        Self { name: format!("process {}", child.id()), child, log: NamedTempFile::new().unwrap() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("{} logs {text:?}", self.name), || self.log().contains(text));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually(&format!("{} exits", self.name), || !self.is_running());
        self.child.wait().unwrap()
    }

    /// Sends SIGTERM and waits.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn limit_file_size(&self, bytes: u64) {
        self.limit(Resource::Fsize, bytes);
    }

    pub fn limit_descriptors(&self, count: u64) {
        self.limit(Resource::Nofile, count);
    }

    fn limit(&self, resource: Resource, value: u64) {
        let limit = Rlimit { current: Some(value), maximum: Some(value) };
        prlimit(Some(Pid::from_child(&self.child)), resource, limit).unwrap();
    }

    pub fn descriptors(&self) -> u64 {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count() as u64
    }

    /// Resident bytes, the program's own code included.
    pub fn memory(&self) -> u64 {
        self.counter("status", "VmRSS:") * 1024
    }

    pub fn peak_memory(&self) -> u64 {
        self.counter("status", "VmHWM:") * 1024
    }

    /// Bytes that the process has caused to be sent to a disk.
    pub fn bytes_written(&self) -> u64 {
        self.counter("io", "write_bytes:")
    }

    fn counter(&self, file: &str, key: &str) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.id())).unwrap();
        text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok()).unwrap()
    }

    /// User and system time, with that of running children, such as nginx's workers.
    pub fn cpu_time(&self) -> Duration {
        let id = self.id().to_string();
        let ticks = fs::read_dir("/proc").unwrap().filter_map(|entry| {
            let stat = fs::read_to_string(entry.ok()?.path().join("stat")).ok()?;
            let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
            let ours = stat.split(' ').next()? == id || fields[1] == id;
            ours.then(|| fields[11..13].iter().map(|ticks| ticks.parse::<u32>().unwrap()).sum::<u32>())
        });
        Duration::from_secs(ticks.sum::<u32>().into()) / rustix::param::clock_ticks_per_second() as u32
    }
}

impl Drop for Process {
    #[allow(clippy::print_stderr, reason = "the test harness shows this beside the failure")]
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {} ---\n{}", self.name, lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

//! containerd's version, which decides how it reads both `config.toml` and `hosts.toml`.

use std::{
    io::Read,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use super::distribution::Distribution;
use crate::{
    Version, {Host, Settings},
};

const DEADLINE: Duration = Duration::from_secs(5);

impl Version {
    /// Asks this machine's containerd. The programs below another `host_root` are never run.
    pub fn installed(settings: &Settings) -> Option<Self> {
        if settings.host_root != Path::new("/") {
            return None;
        }
        let program = Distribution::find(&Host::new(settings), settings).program;
        let mut command = Command::new(program);
        command.arg("--version").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let (mut child, started) = (command.spawn().ok()?, Instant::now());
        while child.try_wait().ok()?.is_none() {
            if started.elapsed() > DEADLINE {
                _ = child.kill().and_then(|()| child.wait());
                return None;
            }
            thread::sleep(Duration::from_millis(5));
        }
        let mut output = String::new();
        child.stdout?.read_to_string(&mut output).ok()?;
        output.parse().ok()
    }
}

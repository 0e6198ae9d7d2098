//! containerd's version, which decides how it reads both `config.toml` and `hosts.toml`.

use std::{
    io::Read,
    path::Path,
    process::{Command, Stdio},
    str::FromStr,
    thread,
    time::{Duration, Instant},
};

use super::distribution::Distribution;
use crate::{Host, Settings};

const DEADLINE: Duration = Duration::from_secs(5);

/// containerd's major and minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

/// Takes `1.7`, a Node's `containerd://2.1.9`, or the output of `containerd --version`.
impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = |word: &str| {
            let mut parts = word.trim_start_matches('v').split('.');
            Some(Self(parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
        };
        let version = match text.strip_prefix("containerd") {
            Some(rest) => rest.split([' ', '/']).find_map(numbers),
            None => numbers(text),
        };
        version.ok_or(format!("{text:?} is not a version of containerd, such as \"1.7\""))
    }
}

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

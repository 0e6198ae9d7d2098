//! The parent's handle on one child process.

use std::{
    fs, io,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream as StdUnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use bytesize::ByteSize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::watch,
    time::{Instant, timeout_at},
};

use crate::{
    KIB, Progress, Reason,
    declined::{Attempt, Result},
    extractor::{Extractor, Permits},
    protocol::{self, Message, Request, Summary, Task},
    staging::{Staging, in_background},
};

/// The child has parsed a stranger's archive, so the parent does not trust it with its memory.
const MAX_MESSAGE: u64 = 16 * KIB;

/// Kills the child when dropped.
pub struct Process {
    extractor: Extractor,
    request: Request,
    socket: BufReader<UnixStream>,
    progress: watch::Sender<Progress>,
    running: Option<Running>,
}

/// The directory and the permits are given up only when the child has ended.
struct Running {
    child: Child,
    permits: Permits,
    _place: Place,
}

impl Running {
    fn end(mut self) -> io::Result<ExitStatus> {
        self.child.kill()?;
        self.child.wait()
    }
}

/// The directory that a child is confined to.
pub enum Place {
    Staging(Arc<Staging>),
    /// One that the child enters before its program starts, while it still has this process's descriptors.
    Within(PathBuf),
}

pub struct Outcome {
    /// Only an extraction has one.
    pub summary: Option<Summary>,
    pub peak_memory: u64,
}

impl Process {
    pub fn start(
        extractor: &Extractor,
        place: Place,
        task: Task,
        (stream, copy): (Stdio, Stdio),
        permits: Permits,
    ) -> Result<Self> {
        let program = &extractor.settings().program;
        let start = || {
            let (ours, theirs) = StdUnixStream::pair()?;
            ours.set_nonblocking(true)?;
            let socket = BufReader::new(UnixStream::from_std(ours)?);
            let mut command = Command::new(program);
            command.arg0("nearpull").arg("extract").env_clear();
            if let Place::Within(directory) = &place {
                command.current_dir(directory);
            }
            let child = command.stdin(stream).stdout(OwnedFd::from(theirs)).stderr(copy).spawn()?;
            io::Result::Ok((socket, child))
        };
        let (socket, child) = start().or_cannot(format_args!("start {}", program.display()))?;
        Ok(Self {
            extractor: extractor.clone(),
            request: match &place {
                Place::Staging(staging) => Request { root: staging.root().into(), task },
                Place::Within(_) => Request { root: ".".into(), task },
            },
            socket,
            progress: watch::Sender::default(),
            running: Some(Running { child, permits, _place: place }),
        })
    }

    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    /// Gives the child its task and follows it. After a success, the child no longer exists.
    pub async fn run(mut self) -> Result<Outcome> {
        let time_limit = self.extractor.settings().stall_timeout;
        let stalled =
            |_| Reason::Stalled.because(format_args!("the layer made no progress for {time_limit:?}"));
        let mut deadline = Instant::now() + time_limit;
        let request = protocol::line(&self.request).or_cannot("describe the layer to the extractor")?;
        timeout_at(deadline, self.send(&request)).await.map_err(stalled)?;
        let summary = loop {
            match timeout_at(deadline, self.receive()).await.map_err(stalled)?? {
                Message::Progress(progress) if progress == *self.progress.borrow() => continue,
                Message::Progress(progress) => drop(self.progress.send_replace(progress)),
                Message::Reserve(bytes) => self.reserve(bytes, time_limit).await?,
                Message::Extracted(summary) => break Some(summary),
                Message::Done => break None,
                Message::Declined(declined) => return Err(declined.reason.because(declined.detail)),
            }
            deadline = Instant::now() + time_limit;
        };
        if let Some(summary) = &summary {
            self.progress.send_replace(summary.totals);
        }
        let peak_memory = self.peak_memory().unwrap_or(0);
        timeout_at(Instant::now() + time_limit, self.end()).await.map_err(stalled)??;
        Ok(Outcome { summary, peak_memory })
    }

    /// A failure means that the child has gone, which the next `receive` reports with the cause.
    async fn send(&mut self, line: &[u8]) {
        let _ = self.socket.write_all(line).await;
    }

    async fn receive(&mut self) -> Result<Message> {
        let mut line = Vec::new();
        match (&mut self.socket).take(MAX_MESSAGE).read_until(b'\n', &mut line).await {
            Ok(1..) => serde_json::from_slice(&line).or_cannot("understand the extractor"),
            Ok(0) | Err(_) => {
                let status = self.end().await?;
                Err(Reason::Failed.because(format_args!("the extractor ended early ({status})")))
            }
        }
    }

    async fn reserve(&mut self, bytes: u64, time_limit: Duration) -> Result<()> {
        let busy = |_| {
            let size = ByteSize(bytes);
            Reason::Stalled.because(format_args!("other layers kept the memory for a zstd window of {size}"))
        };
        let permit = tokio::time::timeout(time_limit, self.extractor.window(bytes)).await.map_err(busy)??;
        if let Some(running) = &mut self.running {
            running.permits.push(permit);
        }
        self.send(b"\n").await;
        Ok(())
    }

    fn peak_memory(&self) -> Option<u64> {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.running.as_ref()?.child.id())).ok()?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
        Some(peak.trim().parse::<u64>().ok()? * KIB)
    }

    async fn end(&mut self) -> Result<ExitStatus> {
        let running = self.running.take().ok_or_else(|| Reason::Failed.because("the extractor has ended"))?;
        let status = tokio::task::spawn_blocking(|| running.end()).await;
        status.map_err(io::Error::from).flatten().or_cannot("end the extractor")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(mut running) = self.running.take() {
            // At once, since the background may be busy.
            let _ = running.child.kill();
            in_background(|| drop(running.end()));
        }
    }
}

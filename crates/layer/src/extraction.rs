//! One layer's way from a stream to a finished directory. Dropping it at any step removes its files.

use std::{
    fs::{self, File},
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use nearpull_oci::Digest;
use tokio::sync::watch;

use crate::{
    Extractor, ExtractorPermit, Format, Progress, Reason, Stages,
    declined::{Attempt, Result},
    extractor::Permits,
    process::Process,
    protocol::{Extract, Task},
    staging::Staging,
};

#[derive(Debug, Clone)]
pub struct Job {
    /// An existing directory on the snapshotter's mount. The layer gets a directory of its own in it.
    pub staging: PathBuf,
    /// The length of the stream. No more than this is read, so the stream need not end.
    pub size: u64,
    pub diff_id: Digest,
    pub format: Format,
    /// Whether this is the image's first layer, in which containerd deletes files instead of making whiteouts.
    pub base: bool,
    /// How many bytes must stay free on the disk.
    pub min_free: u64,
}

#[derive(Debug, Clone)]
pub struct Report {
    pub diff_id: Digest,
    /// Bytes of the stream as it arrived.
    pub read: u64,
    /// Bytes of the uncompressed archive.
    pub unpacked: u64,
    pub entries: u64,
    pub elapsed: Duration,
    pub cpu: Stages,
    /// The process's peak resident bytes, including the program's code, which all processes share.
    pub peak_memory: u64,
}

/// A layer that is being extracted.
pub struct Extraction {
    extractor: Extractor,
    process: Process,
    staging: Arc<Staging>,
    job: Job,
    started: Instant,
}

impl Extraction {
    pub(crate) fn start(
        slot: ExtractorPermit,
        job: Job,
        stream: OwnedFd,
        creates_files: bool,
    ) -> Result<Self> {
        let ExtractorPermit { extractor, threads, permits, copy } = slot;
        let Job { size, format, base, min_free, .. } = job;
        let started = Instant::now();
        let staging = Arc::new(Staging::create(&job.staging)?);
        let task = Task::Extract(Extract {
            size,
            format,
            base,
            min_free,
            threads,
            creates_files,
            copies: copy.is_some(),
        });
        let process = Process::start(
            &extractor,
            &staging,
            task,
            (stream.into(), copy.map_or(Stdio::null(), Stdio::from)),
            permits,
        )?;
        Ok(Self { extractor, process, staging, job, started })
    }

    /// Updated ten times a second while [`wait`](Self::wait) runs.
    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.process.progress()
    }

    /// Runs the extraction to its end, and frees the slot. The child is idle until this is first polled.
    pub async fn wait(self) -> Result<Extracted> {
        let outcome = self.process.run().await?;
        let summary =
            outcome.summary.ok_or_else(|| Reason::Failed.because("the extractor gave no diffID"))?;
        if summary.diff_id != self.job.diff_id {
            let (found, listed) = (summary.diff_id, self.job.diff_id);
            let detail = format!("the layer's diffID is {found}, but the image's config lists {listed}");
            return Err(Reason::WrongDiffId.because(detail));
        }
        let Progress { read, unpacked, entries } = summary.totals;
        let report = Report {
            diff_id: summary.diff_id,
            read,
            unpacked,
            entries,
            elapsed: self.started.elapsed(),
            cpu: summary.cpu,
            peak_memory: outcome.peak_memory,
        };
        let needs_lower = summary.has_unlisted_parents && !self.job.base;
        Ok(Extracted { extractor: self.extractor, staging: self.staging, report, needs_lower })
    }
}

/// The files of a layer whose diffID is right.
pub struct Extracted {
    extractor: Extractor,
    staging: Arc<Staging>,
    report: Report,
    needs_lower: bool,
}

impl Extracted {
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Gives the directories that the archive did not list their attributes from `lower`, the roots of all the
    /// finished layers below this one, nearest first. With `sync`, it then writes the file system to disk.
    pub async fn finish(self, lower: &[PathBuf], sync: bool) -> Result<Finished> {
        let Self { extractor, staging, report, needs_lower } = self;
        if needs_lower {
            let task = Task::Inherit(lower.to_vec());
            Process::start(&extractor, &staging, task, (Stdio::null(), Stdio::null()), Permits::new())?
                .run()
                .await?;
        }
        if sync {
            let root = File::open(staging.root()).or_cannot("open the layer's directory")?;
            let synced = tokio::task::spawn_blocking(|| Ok(rustix::fs::syncfs(root)?)).await;
            synced.map_err(io::Error::from).flatten().or_cannot("write the layer to disk")?;
        }
        Ok(Finished { staging, report })
    }
}

/// A directory that is what containerd would have made of the layer.
#[derive(Debug)]
pub struct Finished {
    staging: Arc<Staging>,
    report: Report,
}

impl Finished {
    pub fn report(&self) -> &Report {
        &self.report
    }

    pub fn path(&self) -> &Path {
        self.staging.root()
    }

    /// Renames the directory to `upper`, which must be empty or absent, and on the same mount.
    pub fn move_to(self, upper: &Path) -> Result<()> {
        fs::rename(self.path(), upper).or_cannot(format_args!("move the layer to {}", upper.display()))
    }
}

impl Extractor {
    /// Proves that this process has the privileges for any layer, and that the file system of `staging` can hold one.
    pub async fn check(&self, staging: &Path) -> Result<()> {
        let staging = Arc::new(Staging::create(staging)?);
        Process::start(self, &staging, Task::Check, (Stdio::null(), Stdio::null()), Permits::new())?
            .run()
            .await
            .map(drop)
    }
}

impl ExtractorPermit {
    /// Starts the process that extracts `stream`: a pipe, a socket or a file, at the layer's first byte.
    pub fn start(self, job: Job, stream: impl Into<OwnedFd>) -> Result<Extraction> {
        Extraction::start(self, job, stream.into(), true)
    }

    /// Succeeds if `stream` has the job's diffID. It creates no file.
    pub async fn verify(self, job: Job, stream: impl Into<OwnedFd>) -> Result<()> {
        Extraction::start(self, job, stream.into(), false)?.wait().await.map(drop)
    }

    /// Has the stream written to `copy` too, as it is read.
    pub fn copying_to(self, copy: Option<File>) -> Self {
        Self { copy, ..self }
    }
}

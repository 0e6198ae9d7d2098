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
    Extractor, ExtractorPermit, Extras, Format, Progress, Reason, Rebuildable, Rules, Stages, StorageFacts,
    declined::{Attempt, Result},
    extractor::Permits,
    process::{Place, Process},
    protocol::{Extract, RECIPE, TAR_SPLIT, Task},
    staging::Staging,
};

#[derive(Debug, Clone)]
pub struct Job {
    /// An existing directory on the snapshotter's mount. The layer gets a directory of its own in it.
    pub staging: PathBuf,
    /// The blob's size. No more than this is read, so the stream need not end, unless it is [`Format::Rebuilt`].
    pub size: u64,
    pub diff_id: Digest,
    pub format: Format,
    pub rules: Rules,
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
    /// Whether it was to have a recipe, and has a whole one.
    pub has_recipe: bool,
    pub facts: StorageFacts,
}

/// A layer that is being extracted.
pub struct Extraction {
    extractor: Extractor,
    process: Process,
    staging: Arc<Staging>,
    job: Job,
    rebuildable: Option<Rebuildable>,
    started: Instant,
}

impl Extraction {
    pub(crate) fn start(
        slot: ExtractorPermit,
        job: Job,
        stream: OwnedFd,
        creates_files: bool,
    ) -> Result<Self> {
        let ExtractorPermit { extractor, threads, permits, extras } = slot;
        let (Job { size, format, rules, min_free, .. }, Extras { copy, writes_recipe, keeps_pace_with_disk }) =
            (job.clone(), extras);
        let started = Instant::now();
        let staging = Arc::new(Staging::create(&job.staging)?);
        let recipe = staging.beside_root(RECIPE);
        let rebuildable = writes_recipe
            .then(|| File::create(&recipe).and_then(|_| Rebuildable::open(staging.root(), &recipe)));
        let rebuildable = rebuildable.transpose().or_cannot("create the layer's recipe")?;
        let task = Task::Extract(Extract {
            size,
            format,
            rules,
            min_free,
            threads,
            creates_files,
            copies: copy.is_some(),
            writes_recipe,
            keeps_pace_with_disk,
        });
        let streams = (stream.into(), copy.map_or(Stdio::null(), Stdio::from));
        let process = Process::start(&extractor, Place::Staging(staging.clone()), task, streams, permits)?;
        Ok(Self { extractor, process, staging, job, rebuildable, started })
    }

    /// Present if it writes a recipe, which can be followed from now on.
    pub fn rebuildable(&self) -> Option<Rebuildable> {
        self.rebuildable.clone()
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
            has_recipe: summary.has_recipe && Rebuildable::seal(&self.staging.beside_root(RECIPE)).is_ok(),
            facts: summary.facts,
        };
        let needs_lower = summary.has_unlisted_parents && self.job.rules == Rules::Containerd { base: false };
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
            Process::start(
                &extractor,
                Place::Staging(staging.clone()),
                task,
                (Stdio::null(), Stdio::null()),
                Permits::new(),
            )?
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

/// A directory that is what the runtime would have made of the layer.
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

    /// Its recipe, if [`Report::has_recipe`]. It can be renamed, as the directory can.
    pub fn recipe(&self) -> PathBuf {
        self.staging.beside_root(RECIPE)
    }

    /// Under [`Rules::ContainersStorage`], its tar-split file.
    pub fn tar_split(&self) -> PathBuf {
        self.staging.beside_root(TAR_SPLIT)
    }

    /// Renames the directory to `upper`, which must be empty or absent, and on the same mount.
    pub fn move_to(&self, upper: &Path) -> Result<()> {
        fs::rename(self.path(), upper).or_cannot(format_args!("move the layer to {}", upper.display()))
    }
}

impl Extractor {
    /// Proves that this process has the privileges for any layer, and that the file system of `staging` can hold one.
    pub async fn check(&self, staging: &Path) -> Result<()> {
        let staging = Arc::new(Staging::create(staging)?);
        Process::start(
            self,
            Place::Staging(staging),
            Task::Check,
            (Stdio::null(), Stdio::null()),
            Permits::new(),
        )?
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

    pub fn with(self, extras: Extras) -> Self {
        Self { extras, ..self }
    }
}

//! The real child process on archives that an ordinary user can extract. `tests/real` compares the results
//! with containerd's, owners, devices and opaque directories included.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bombs;
mod entries;
mod escapes;
mod process;
mod rebuilding;
mod streams;

use std::{
    fs::{self, File},
    io::{Seek, Write},
    path::{Path, PathBuf},
};

use nearpull_layer::{Declined, Extractor, Finished, Format, Job, Reason, Rules, Settings};
use nearpull_oci::Digest;
use nearpull_testkit::{PATIENCE, TarEntry, eventually, tar};
use tempfile::TempDir;

struct Node {
    extractor: Extractor,
    dir: TempDir,
}

fn settings() -> Settings {
    Settings { program: env!("CARGO_BIN_EXE_nearpull-layer").into(), stall_timeout: PATIENCE, threads: 5 }
}

impl Node {
    fn new() -> Self {
        Self::with(settings())
    }

    fn with(settings: Settings) -> Self {
        let node = Self { extractor: Extractor::new(settings), dir: TempDir::new().unwrap() };
        fs::create_dir(node.staging()).unwrap();
        node
    }

    fn staging(&self) -> PathBuf {
        self.dir.path().join("staging")
    }

    fn job(&self, blob: &[u8], archive: &[u8]) -> Job {
        Job {
            staging: self.staging(),
            size: blob.len() as u64,
            diff_id: Digest::sha256(archive),
            format: Format::Detect,
            rules: Rules::Containerd { base: true },
            min_free: 0,
        }
    }

    /// Asks for a slot of the largest kind, so that even a short stream passes through all threads.
    async fn run(&self, job: Job, blob: &[u8], lower: &[PathBuf]) -> Result<Finished, Declined> {
        let extraction = self.extractor.permit(u64::MAX).await.start(job, file_of(blob))?;
        extraction.wait().await?.finish(lower, false).await
    }

    async fn stream(&self, blob: &[u8], archive: &[u8]) -> Result<Finished, Declined> {
        self.run(self.job(blob, archive), blob, &[]).await
    }

    async fn layer(&self, entries: &[TarEntry], lower: &[&Finished]) -> Result<Finished, Declined> {
        let (archive, lower): (_, Vec<_>) =
            (tar(entries), lower.iter().map(|layer| layer.path().into()).collect());
        self.run(
            Job { rules: Rules::Containerd { base: lower.is_empty() }, ..self.job(&archive, &archive) },
            &archive,
            &lower,
        )
        .await
    }

    async fn refusal(&self, entries: &[TarEntry]) -> Reason {
        self.layer(entries, &[]).await.unwrap_err().reason
    }

    fn wait_until_clean(&self) {
        eventually("the staging directory is empty", || names(&self.staging()).is_empty());
    }
}

fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
    file
}

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().display().to_string()).collect();
    names.sort();
    names
}

fn read(layer: &Finished, name: &str) -> Vec<u8> {
    fs::read(layer.path().join(name)).unwrap()
}

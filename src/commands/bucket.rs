//! `bucket prune`. It talks to the bucket itself, and needs no proxy.

use std::{
    io::{self, Write},
    time::{Duration, SystemTime},
};

use anyhow::{Context, anyhow};
use nearpull_bucket::{Pruned, Retention};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    block_on, print_json,
    table::{Table, count, from_now, size},
};
use crate::{commands::config_args::ConfigArgs, config::flag};

/// Look after the bucket that outlives the nodes
#[derive(clap::Subcommand)]
pub enum Bucket {
    Prune(Prune),
}

/// Remove the images that no node has used for a while, except those that [keep] names
///
/// It is safe while nodes pull and upload. It takes the bucket from the configuration, and the credentials from the
/// environment.
#[derive(clap::Args)]
pub struct Prune {
    /// Remove what has not been pulled for this long, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = flag::<Duration>)]
    unused_for: Duration,
    /// Only list what would be removed
    #[arg(long)]
    dry_run: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    config: ConfigArgs,
}

impl Bucket {
    pub fn run(self) -> anyhow::Result<()> {
        let Self::Prune(prune) = self;
        prune.run()
    }
}

impl Prune {
    fn run(self) -> anyhow::Result<()> {
        let config = self.config.load()?;
        let settings =
            config.bucket.context("no bucket is configured: pass a --config that sets bucket.url")?;
        let bucket = nearpull_bucket::Bucket::new(settings);
        let retention = Retention { unused_for: self.unused_for, keep: config.proxy.policy.keep.images };
        let pruned = block_on(async {
            let pruned = match self.dry_run {
                true => bucket.plan_prune(&retention).await.map(Some),
                false => bucket.prune(&retention, interrupted()?).await,
            };
            let pruned =
                pruned.map_err(|error| anyhow!("{}: {error}; {}", bucket.url(), error.problem.fix()))?;
            pruned.context("interrupted; the images that remain are whole")
        })?;
        if self.json { self.print_json(&pruned) } else { self.print(&pruned) }
    }

    fn print(&self, pruned: &Pruned) -> anyhow::Result<()> {
        let mut out = io::stdout().lock();
        if !pruned.images.is_empty() {
            let rows =
                pruned.images.iter().map(|(image, used)| [image.to_string(), from_now(unix_time(*used))]);
            write!(out, "{}", Table::new(["IMAGE", "LAST USED"], rows))?;
        }
        Ok(writeln!(
            out,
            "{} {}: {} in {}. That leaves {}.",
            if self.dry_run { "Would remove" } else { "Removed" },
            count(pruned.images.len() as u64, "image"),
            size(pruned.bytes),
            count(pruned.objects, "object"),
            size(pruned.kept_bytes),
        )?)
    }

    fn print_json(&self, pruned: &Pruned) -> anyhow::Result<()> {
        let images =
            pruned.images.iter().map(|(image, used)| json!({"image": image, "last_use": unix_time(*used)}));
        print_json(&json!({
            "dry_run": self.dry_run,
            "images": Vec::from_iter(images),
            "objects": pruned.objects,
            "bytes": pruned.bytes,
            "kept_bytes": pruned.kept_bytes,
        }))
    }
}

/// A prune that is simply killed leaves its notice, which holds up uploads until it expires.
fn interrupted() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn unix_time(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

//! Steps of the chart's pods that would be shell commands, if the image had a shell.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::chown,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use nearpull_node::CacheDirectory;
use nearpull_store::TOP_LEVEL_NAMES;

use super::{block_on, kubernetes::stop_signal};
use crate::{commands::config_args::ConfigArgs, config::Config};

const POLL: Duration = Duration::from_millis(5);
const PREPARED_WITHIN: Duration = Duration::from_secs(20);

#[derive(clap::Subcommand)]
pub enum Pod {
    /// Give the proxy's user the cache directory, and a copy of the hosts directory that it can read
    Prepare {
        #[command(flatten)]
        config: ConfigArgs,
        /// The proxy's user and group
        #[arg(long, value_name = "ID")]
        user: u32,
        /// Also copy this file, which only root may read, for that user
        #[arg(long, num_args = 2, value_names = ["FROM", "TO"])]
        copy: Vec<PathBuf>,
    },
    /// Wait for SIGTERM
    Idle,
}

impl Pod {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Prepare { config, user, copy } => {
                prepare(&config.load()?, user)?;
                for [from, to] in copy.as_chunks().0 {
                    copy_for(user, from, to).with_context(|| format!("cannot copy {}", from.display()))?;
                }
                Ok(())
            }
            Self::Idle => block_on(async {
                stop_signal()?.await;
                Ok(())
            }),
        }
    }
}

/// Gives `user` the cache directory, and a copy of the hosts directory that it can read.
pub fn prepare(config: &Config, user: u32) -> anyhow::Result<()> {
    CacheDirectory::new(&config.cache_dir, &TOP_LEVEL_NAMES).hand_over(user)?;
    // The agent tries again, and lists nearpull as a mirror only once the copy is made.
    if let Err(error) = nearpull_node::export_hosts(&config.runtime) {
        writeln!(io::stderr(), "warning: {error}")?;
    }
    Ok(())
}

/// Waits for the file by which the agent says that it has run [`prepare`].
///
/// An init container would order the two as well, but the kubelet looks only once a second whether one has ended.
pub fn wait_until_prepared(file: &Path) -> anyhow::Result<()> {
    let started = Instant::now();
    while !file.exists() {
        ensure!(
            started.elapsed() < PREPARED_WITHIN,
            "the agent has not made {} within {} s; its log says why",
            file.display(),
            PREPARED_WITHIN.as_secs()
        );
        thread::sleep(POLL);
    }
    Ok(())
}

fn copy_for(user: u32, from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to)?;
    chown(to, Some(user), Some(user))
}

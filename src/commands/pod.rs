//! Steps of the chart's pods that would be shell commands, if the image had a shell.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::chown,
    path::{Path, PathBuf},
};

use anyhow::Context;
use nearpull_node::CacheFolder;
use nearpull_store::TOP_LEVEL_NAMES;

use super::{block_on, kubernetes::stop_signal};
use crate::cli::ConfigArgs;

#[derive(clap::Subcommand)]
pub enum Pod {
    /// Give the daemon's user the cache folder, and a copy of the hosts folder that it can read
    Prepare {
        #[command(flatten)]
        config: ConfigArgs,
        /// The daemon's user and group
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
                let config = config.load()?;
                CacheFolder::new(&config.cache_dir, &TOP_LEVEL_NAMES).hand_over(user)?;
                for [from, to] in copy.as_chunks().0 {
                    copy_for(user, from, to).with_context(|| format!("cannot copy {}", from.display()))?;
                }
                // The agent tries again, and lists nearpull as a mirror only once the copy is made.
                if let Err(error) = nearpull_node::export_hosts(&config.runtime) {
                    writeln!(io::stderr(), "warning: {error}")?;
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

fn copy_for(user: u32, from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to)?;
    chown(to, Some(user), Some(user))
}

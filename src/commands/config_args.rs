use std::{ffi::OsString, path::PathBuf};

use clap::Args;

use crate::config::{Config, ConfigErrors};

/// The flags by which every command finds the configuration and the proxy.
#[derive(Args)]
pub struct ConfigArgs {
    /// Read settings from this TOML file
    #[arg(long, env = "NEARPULL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The cache directory [env: NEARPULL_CACHE_DIR]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

impl ConfigArgs {
    /// As they would be written for another command.
    pub fn flags(&self) -> Vec<OsString> {
        let given = [("--config", &self.config), ("--cache-dir", &self.cache_dir)].into_iter();
        given.filter_map(|(flag, path)| Some([flag.into(), path.clone()?.into()])).flatten().collect()
    }

    pub fn load(&self) -> Result<Config, ConfigErrors> {
        let mut config = Config::load(self.config.as_deref())?;
        if let Some(dir) = &self.cache_dir {
            config.cache_dir.clone_from(dir);
        }
        Ok(config)
    }
}

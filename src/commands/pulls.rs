mod in_cluster;

pub mod render;
mod waterfall;

use std::{
    io::{self, Write},
    num::NonZeroUsize,
};

use nearpull_admin::{Client, ImageFilter, PodName, PullQuery};

use super::{block_on, cluster::ViewArgs, print_json};
use crate::commands::config_args::ConfigArgs;

/// List recent image pulls, and show where their time went
///
/// The latest pull is drawn as a waterfall. With a pod or an image, the latest five are.
#[derive(clap::Args)]
pub struct Pulls {
    #[command(flatten)]
    config: ConfigArgs,
    /// Show only pulls of this image. A name with no tag or digest means all of the repository's images
    image: Option<ImageFilter>,
    /// Show only the pulls that this pod waited for, from the moment it was bound to its node
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pod: Option<PodName>,
    /// Show at most this many pulls
    #[arg(long, value_name = "COUNT", default_value = "20")]
    limit: NonZeroUsize,
    /// Print the pulls as JSON, oldest first
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    view: ViewArgs,
}

impl Pulls {
    pub fn run(self) -> anyhow::Result<()> {
        if self.view.is_cluster() {
            return in_cluster::run(&self.view, &self.query(), self.json);
        }
        let (proxy, query) = (Client::new(&self.config.load()?.cache_dir), self.query());
        let records = block_on(async { Ok(proxy.history(&query).await?) })?;
        if self.json {
            return print_json(&records);
        }
        let rows: Vec<_> = records.iter().map(|record| (None, record)).collect();
        Ok(io::stdout().write_all(render::report(&rows, &query).as_bytes())?)
    }

    fn query(&self) -> PullQuery {
        PullQuery { pod: self.pod.clone(), image: self.image.clone(), limit: Some(self.limit.get()) }
    }
}

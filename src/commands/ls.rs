use std::io::{self, Write};

use nearpull_admin::{CachedImage, Client, ImageFilter, Owner};

use super::{
    block_on,
    cluster::{self, ViewArgs},
    print_json,
    table::{Table, from_now, size},
};
use crate::commands::config_args::ConfigArgs;

/// List the images in this node's cache, or in those of the cluster
///
/// A layer that several images share counts towards the size of each. An image is complete if every layer of one
/// platform is here; the runtime asks only for the layers that it lacks.
#[derive(clap::Args)]
pub struct Ls {
    /// List only this image. A name with no tag or digest means all of the repository's images
    image: Option<ImageFilter>,
    #[command(flatten)]
    config: ConfigArgs,
    /// Print only the names
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    view: ViewArgs,
}

impl Ls {
    pub fn run(self) -> anyhow::Result<()> {
        if self.view.is_cluster() {
            return cluster::ls::run(&self.view, self.image, self.json, self.quiet);
        }
        let proxy = Client::new(&self.config.load()?.cache_dir);
        let mut images = block_on(async { Ok(proxy.images().await?) })?;
        images.retain(|cached| {
            self.image.as_ref().is_none_or(|filter| filter.finds(&cached.image, &cached.digest))
        });
        let text = if self.json {
            return print_json(&images);
        } else if self.quiet {
            images.iter().map(|cached| format!("{}\n", cached.image)).collect()
        } else {
            let header = ["IMAGE", "DIGEST", "SIZE", "LAST USE", "PINNED", "COMPLETE", "KEPT"];
            Table::new(header, images.iter().map(row)).to_string()
        };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }
}

fn row(cached: &CachedImage) -> [String; 7] {
    let pinned = match cached.pinned_by[..] {
        [] => "no",
        [Owner::Agent] => "by list",
        _ => "yes",
    };
    let kept = match (cached.kept, cached.deleted_upstream) {
        (_, true) => "yes, gone from its registry",
        (true, false) => "yes",
        (false, false) => "no",
    };
    [
        cached.image.to_string(),
        format!("{:.12}", cached.digest.hex()),
        size(cached.size),
        cached.last_use.map_or("-".into(), from_now),
        pinned.into(),
        if cached.complete { "yes" } else { "no" }.into(),
        kept.into(),
    ]
}

use std::io::{self, Write};

use nearpull_admin::{CachedImage, Client, Owner};

use super::{
    block_on, print_json,
    table::{Table, from_now, size},
};
use crate::cli::ConfigArgs;

/// List the images in this node's cache
///
/// A layer that several images share counts towards the size of each. An image is complete if every layer of one
/// platform is here; the runtime asks only for the layers that it lacks.
#[derive(clap::Args)]
pub struct Ls {
    #[command(flatten)]
    config: ConfigArgs,
    /// Print only the names
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

impl Ls {
    pub fn run(self) -> anyhow::Result<()> {
        let daemon = Client::new(&self.config.load()?.cache_dir);
        let images = block_on(async { Ok(daemon.images().await?) })?;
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

//! `warm`, `pin`, `unpin` and `rm`. Each goes on past an image that fails, and then exits non-zero.

use std::io::{self, Write};

use anyhow::bail;
use bytesize::ByteSize;
use futures_util::{StreamExt, stream};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use nearpull_admin::{Client, Failure, FailureKind, Owner, Progress, RemovedEverywhere, WarmRequest};
use nearpull_oci::{ImageRef, Platform};
use serde_json::{Value, json};

use super::block_on;
use crate::commands::config_args::ConfigArgs;

const PARALLEL: usize = 4;
/// How many places an error names.
const NAMED: usize = 10;
const BAR: &str = "{wide_msg} {bar:30} {binary_bytes:>10} / {binary_total_bytes:10}";

#[derive(clap::Args)]
pub struct Images {
    /// Named as in a pod: nginx:1.27, ghcr.io/org/app@sha256:...
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<ImageRef>,
    #[command(flatten)]
    config: ConfigArgs,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Warm {
    #[command(flatten)]
    images: Images,
    /// Such as linux/arm64 [default: this node's]
    #[arg(long, value_name = "OS/ARCH")]
    platform: Option<Platform>,
}

#[derive(clap::Args)]
pub struct Remove {
    #[command(flatten)]
    images: Images,
    /// Also delete them from every other node and from the bucket
    #[arg(long)]
    everywhere: bool,
}

/// What was done to one image, for people and for `--json`.
struct Done {
    words: String,
    fields: Value,
}

impl Warm {
    pub fn warm(self) -> anyhow::Result<()> {
        self.fetch(None, "warm")
    }

    pub fn pin(self) -> anyhow::Result<()> {
        self.fetch(Some(Owner::Cli), "pinned")
    }

    fn fetch(self, pin: Option<Owner>, state: &str) -> anyhow::Result<()> {
        // The bars draw on standard error, and only if that is a terminal.
        let (bars, style) = (MultiProgress::new(), ProgressStyle::with_template(BAR)?);
        self.images.each(async |proxy, image| {
            let bar = bars.add(ProgressBar::new(0).with_style(style.clone()).with_message(image.to_string()));
            let show = |Progress { bytes, total }| {
                bar.set_length(total);
                bar.set_position(bytes);
            };
            let request = WarmRequest { image: image.clone(), platform: self.platform.clone(), pin };
            let warmed = proxy.warm(&request).await?.finish(show).await?;
            Ok(Done {
                words: format!("{state}, {}, {}", ByteSize(warmed.size), warmed.digest),
                fields: json!({"digest": warmed.digest, "size": warmed.size, "public": warmed.public}),
            })
        })
    }
}

impl Remove {
    pub fn run(self) -> anyhow::Result<()> {
        self.images.each(async |proxy, image| {
            let listed = is_listed(proxy, image).await?;
            let (found, freed) = if self.everywhere {
                let RemovedEverywhere { found, freed, problems } = proxy.remove_everywhere(image).await?;
                if !problems.is_empty() {
                    return Err(Failure {
                        kind: FailureKind::Unavailable,
                        message: describe_leftovers(&problems),
                    });
                }
                (found, freed)
            } else {
                proxy.remove(image).await.map(|removed| (removed.found, removed.freed))?
            };
            if !found {
                return Err(not_found(if self.everywhere {
                    "it is in no cache"
                } else {
                    "it is not in the cache"
                }));
            }
            let place = if self.everywhere { " everywhere" } else { "" };
            let note = if listed { "; a warm list names it, so it will come back" } else { "" };
            Ok(Done {
                words: format!("removed{place}, {} freed{note}", ByteSize(freed)),
                fields: json!({"freed": freed, "listed": listed}),
            })
        })
    }
}

fn describe_leftovers(problems: &[String]) -> String {
    let mut named: Vec<String> =
        problems.iter().take(NAMED).map(|it| it.replace(char::is_control, " ")).collect();
    named.extend((problems.len() > NAMED).then(|| format!("{} more", problems.len() - NAMED)));
    format!("copies may remain, so run this again when these answer: {}", named.join("; "))
}

impl Images {
    pub fn unpin(self) -> anyhow::Result<()> {
        self.each(async |proxy, image| {
            let found = proxy.unpin(image, Owner::Cli).await?.found;
            let listed = is_listed(proxy, image).await?;
            let words = match (found, listed) {
                (true, false) => "unpinned",
                (true, true) => "unpinned, but a warm list still pins it",
                (false, true) => return Err(not_found("only a warm list pins it; take it off the list")),
                (false, false) => return Err(not_found("it is not pinned")),
            };
            Ok(Done { words: words.into(), fields: json!({"listed": listed}) })
        })
    }

    fn each(&self, work: impl AsyncFn(&Client, &ImageRef) -> Result<Done, Failure>) -> anyhow::Result<()> {
        let proxy = Client::new(&self.config.load()?.cache_dir);
        let outcomes: Vec<_> = block_on(async {
            proxy.hello().await?;
            Ok(stream::iter(&self.images).map(|image| work(&proxy, image)).buffered(PARALLEL).collect().await)
        })?;
        let printed = self.print(&outcomes);
        let outcomes = self.images.iter().zip(&outcomes);
        let failures: Vec<_> = outcomes
            .filter_map(|(image, outcome)| Some(format!("{image}: {}", outcome.as_ref().err()?)))
            .collect();
        match &failures[..] {
            [] => Ok(printed?),
            [only] => bail!("{only}"),
            all => bail!("{} images failed:\n  {}", all.len(), all.join("\n  ")),
        }
    }

    fn print(&self, outcomes: &[Result<Done, Failure>]) -> io::Result<()> {
        let mut out = io::stdout().lock();
        let outcomes = self.images.iter().zip(outcomes);
        if self.json {
            let entry = |(image, outcome): (&ImageRef, &Result<Done, Failure>)| {
                let mut entry =
                    outcome.as_ref().map_or_else(|error| json!({"error": error}), |done| done.fields.clone());
                entry["image"] = json!(image);
                entry
            };
            return writeln!(out, "{:#}", outcomes.map(entry).collect::<Value>());
        }
        let mut done = outcomes.filter_map(|(image, outcome)| Some((image, outcome.as_ref().ok()?)));
        done.try_for_each(|(image, done)| writeln!(out, "{image}: {}", done.words))
    }
}

async fn is_listed(proxy: &Client, image: &ImageRef) -> Result<bool, Failure> {
    Ok(proxy.pins().await?.iter().any(|pin| pin.owner == Owner::Agent && pin.image == *image))
}

fn not_found(message: &str) -> Failure {
    Failure { kind: FailureKind::NotFound, message: message.into() }
}

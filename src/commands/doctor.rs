//! `doctor`. It changes nothing, and works without a proxy.

mod bucket;
mod cluster;
mod disk;
mod fix;
mod prefetch;
mod prerequisites;
mod proxy;
mod pull;
mod registry;
mod runtime;
mod step_aside;
mod unpack;

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::ensure;
use futures_util::future::LocalBoxFuture;
use nearpull_admin::{Finding, Level};
use nearpull_oci::ImageRef;

use super::{
    block_on,
    cluster::ViewArgs,
    print_json,
    table::{Table, count},
};
use crate::{
    commands::config_args::ConfigArgs,
    config::{Config, flag},
};

const DISK_TIMEOUT: Duration = Duration::from_secs(20);

/// Check the proxy, the disk, the runtime's configuration, registries, peers and the bucket, and say how to fix them
///
/// Without an image it contacts only the registries that have a [registry."name"] table, their mirrors and the
/// bucket. It exits non-zero if a check fails. With --cluster, where nearpull is not installed yet, it checks the
/// prerequisites.
#[derive(clap::Args)]
pub struct Doctor {
    /// Also fetch this image's manifest, directly and through nearpull, and compare the two
    #[arg(conflicts_with = "cluster")]
    image: Option<ImageRef>,
    #[command(flatten)]
    config: ConfigArgs,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// How long to wait for registries, when the proxy runs this command for `doctor --cluster`
    #[arg(long, hide = true, value_parser = flag::<Duration>)]
    registry_timeout: Option<Duration>,
    #[command(flatten)]
    view: ViewArgs,
}

/// What findings are about.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn ok(self, message: impl ToString) -> Finding {
        Finding { check: self.0.into(), level: Level::Ok, message: message.to_string(), fix: None }
    }

    fn note(self, message: impl ToString) -> Finding {
        Finding { level: Level::Note, ..self.ok(message) }
    }

    fn warn(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { level: Level::Warn, fix: Some(fix.to_string()), ..self.ok(message) }
    }

    fn fail(self, message: impl ToString, fix: impl ToString) -> Finding {
        Finding { level: Level::Fail, ..self.warn(message, fix) }
    }

    /// Runs `look`, which reads files, on another thread.
    async fn on_disk(self, look: impl FnOnce() -> Vec<Finding> + Send + 'static) -> Vec<Finding> {
        let findings = tokio::time::timeout(DISK_TIMEOUT, tokio::task::spawn_blocking(look)).await;
        findings.ok().and_then(Result::ok).unwrap_or_else(|| {
            let message = format!("the disk gave no answer within {} s", DISK_TIMEOUT.as_secs());
            vec![self.fail(message, "look for I/O errors or a hung mount in the node's kernel log")]
        })
    }
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<()> {
        if self.view.is_cluster() {
            return cluster::run(&self.view, self.json);
        }
        let findings = match self.config.load().map(Config::follow_runtime) {
            Ok(config) => {
                block_on(async { Ok(examine(&config, self.image.as_ref(), self.registry_timeout).await) })?
            }
            Err(errors) => {
                errors.each().map(|mistake| Check("config").fail(mistake, "correct that setting")).collect()
            }
        };
        let printed = if self.json { print_json(&findings) } else { print(&findings) };
        verdict(&findings)?;
        printed
    }
}

/// It stands even if nobody read the findings to the end.
fn verdict<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> anyhow::Result<()> {
    let failures = findings.into_iter().filter(|finding| finding.level == Level::Fail).count();
    ensure!(failures == 0, "{} failed", count(failures as u64, "check"));
    Ok(())
}

async fn examine(
    config: &Config,
    image: Option<&ImageRef>,
    registry_timeout: Option<Duration>,
) -> Vec<Finding> {
    let (mut findings, proxy) = proxy::examine(config).await;
    let status = proxy.as_ref().map(|proxy| &proxy.status);
    findings.extend(disk::examine(config, status).await);
    findings.extend(runtime::examine(config, proxy.as_ref()).await);
    findings.extend(unpack::examine(config, status));
    findings.extend(prefetch::examine(status));
    let in_time = async |check: Check, what: &str, examine: LocalBoxFuture<'_, Vec<Finding>>| {
        tokio::time::timeout(registry_timeout.unwrap_or(Duration::MAX), examine).await.unwrap_or_else(|_| {
            vec![
                check.warn(
                    format_args!("{what} has not answered in time"),
                    "run this again with --timeout 60s",
                ),
            ]
        })
    };
    let (registries, bucket) = tokio::join!(
        in_time(
            Check("registry"),
            "a registry or mirror",
            Box::pin(registry::examine(config, proxy.as_ref(), image))
        ),
        in_time(Check("bucket"), "the bucket", Box::pin(bucket::examine(config, status))),
    );
    findings.extend(registries.into_iter().chain(bucket));
    findings.extend(status.into_iter().flat_map(proxy::of_cluster));
    findings
}

fn label(level: Level) -> &'static str {
    match level {
        Level::Ok => "ok",
        Level::Note => "note",
        Level::Warn => "WARN",
        Level::Fail => "FAIL",
    }
}

fn print(findings: &[Finding]) -> anyhow::Result<()> {
    let rows = findings.iter().flat_map(|Finding { check, level, message, fix }| {
        let fix = fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
        [[label(*level).into(), check.to_string(), message.clone()]].into_iter().chain(fix)
    });
    Ok(io::stdout().write_all(rows.collect::<Table<3>>().to_string().as_bytes())?)
}

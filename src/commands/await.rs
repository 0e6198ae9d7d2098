use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::bail;
use nearpull_cluster::{
    ListPattern,
    awaiter::{self, Behind, Progress},
};

use super::{
    block_on,
    kubernetes::{ClusterArgs, PLAIN_LOG, stop_signal},
};
use crate::{config::flag, logging};

/// Wait until the nodes hold the warm lists as they stand now
#[derive(clap::Args)]
pub struct Await {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Wait only for this list, or for those of this namespace; may be repeated [default: every list]
    #[arg(long = "list", value_name = "NAMESPACE[/NAME]")]
    lists: Vec<ListPattern>,
    /// After this long, wait only for nodes to which nearpull's pod was scheduled; -1 waits for all
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = limit, allow_hyphen_values = true)]
    scheduling_wait: Limit,
    /// Fail after this long, naming the nodes and images that are behind; -1 waits for ever
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = limit, allow_hyphen_values = true)]
    timeout: Limit,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Limit(Option<Duration>);

/// A bare number is seconds, as JupyterHub's awaiter takes it.
fn limit(text: &str) -> Result<Limit, String> {
    match text.trim() {
        "-1" => Ok(Limit(None)),
        text => text.parse().map(Duration::from_secs).or_else(|_| flag(text)).map(|limit| Limit(Some(limit))),
    }
}

impl Await {
    pub fn run(self) -> anyhow::Result<()> {
        let _log = logging::start(PLAIN_LOG);
        let settings = awaiter::Settings {
            lists: self.lists,
            scheduling_wait: self.scheduling_wait.0,
            timeout: self.timeout.0,
        };
        let mut told = Vec::<Behind>::new();
        let tell = |progress: &Progress| {
            for behind in progress.behind.iter().filter(|behind| !told.contains(behind)) {
                let _ = writeln!(io::stderr(), "{behind}");
            }
            told.clone_from(&progress.behind);
        };
        let progress = block_on(async {
            let (stop, cluster) = (stop_signal()?, self.cluster.connect().await?);
            tokio::select! {
                progress = awaiter::run(&cluster, &settings, tell) => Ok(progress?),
                () = stop => bail!("stopped before the nodes were warm"),
            }
        })?;

        let printed = print(&progress, self.json);
        if !progress.behind.is_empty() {
            let lines: Vec<_> = progress.behind.iter().map(ToString::to_string).collect();
            bail!("timed out:\n  {}", lines.join("\n  "));
        }
        Ok(printed?)
    }
}

fn print(progress: &Progress, json: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if json {
        return writeln!(out, "{}", serde_json::to_string_pretty(progress)?);
    }
    if !progress.skipped.is_empty() {
        writeln!(
            out,
            "Skipped, since nearpull is absent or bypassed there: {}",
            progress.skipped.join(", ")
        )?;
    }
    match progress.warm.len() + progress.skipped.len() + progress.behind.len() {
        0 => writeln!(out, "No warm list selects any node."),
        all => writeln!(out, "{} of {all} nodes warm.", progress.warm.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_a_duration_or_seconds_or_none() {
        let seconds = |seconds| Ok(Limit(Some(Duration::from_secs(seconds))));
        assert_eq!(
            [limit("2m"), limit(" 10"), limit("0"), limit("-1")],
            [seconds(120), seconds(10), seconds(0), Ok(Limit(None))]
        );
        assert!(limit("-2").is_err());
    }
}

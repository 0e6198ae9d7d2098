//! The `--cluster` form of `status`, `ls` and `pulls`, and what it shares with that of `doctor`.
//!
//! Everything that a node or the guard has said is printed through a [`Table`], which keeps it from steering the
//! terminal.

pub mod ls;

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Duration,
};

use nearpull_admin::inspect::Attention;
use nearpull_cluster::view::{LONGEST_TIMEOUT, Unanswered, Viewer};

use super::{block_on, kubernetes::ClusterArgs, table::Table};
use crate::config::flag;

/// How many nodes a line names. `--json` has them all.
const NAMED: usize = 3;
/// How many different details are shown for one reason.
const DETAILS: usize = 5;

#[derive(clap::Args)]
#[command(next_help_heading = "The whole cluster")]
pub struct ViewArgs {
    /// Ask every node of the cluster, through the API server
    #[arg(long)]
    cluster: bool,
    #[command(flatten)]
    kubernetes: ClusterArgs,
    /// With --cluster, how long each node has to answer
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = timeout, requires = "cluster")]
    timeout: Duration,
}

fn timeout(text: &str) -> Result<Duration, String> {
    let timeout = flag::<Duration>(text)?;
    let wrong = || format!("give more than 0 and at most {} s", LONGEST_TIMEOUT.as_secs());
    (!timeout.is_zero() && timeout <= LONGEST_TIMEOUT).then_some(timeout).ok_or_else(wrong)
}

impl ViewArgs {
    pub fn is_cluster(&self) -> bool {
        self.cluster
    }

    pub fn ask<T, E: std::error::Error>(
        &self,
        question: impl AsyncFnOnce(Viewer) -> Result<T, E>,
    ) -> anyhow::Result<T> {
        block_on(async {
            let viewer = Viewer::new(self.kubernetes.connect_interactively().await?, self.timeout);
            question(viewer)
                .await
                .map_err(|error| anyhow::Error::msg(line(error.to_string()).trim_end().to_owned()))
        })
    }
}

/// One line of text that is safe to print.
fn line(text: String) -> String {
    Table::from_iter([[text]]).to_string()
}

/// Prints the sections that are not empty, with a blank line between them.
pub fn print(sections: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
    let sections = Vec::from_iter(sections.into_iter().filter(|section| !section.is_empty()));
    Ok(io::stdout().write_all(sections.join("\n").as_bytes())?)
}

/// `a, b, c and 7 more`.
pub fn some_names(names: &[impl AsRef<str>]) -> String {
    let first = Vec::from_iter(names.iter().take(NAMED).map(AsRef::as_ref)).join(", ");
    match names.len().saturating_sub(NAMED) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// Nodes by what is wrong with them. It is empty if there are none.
pub fn attention_table<'a>(title: &str, nodes: impl Iterator<Item = (&'a str, &'a Attention)>) -> String {
    let mut reasons = BTreeMap::<_, BTreeMap<&str, Vec<&str>>>::new();
    for (name, Attention { reason, detail }) in nodes {
        reasons.entry(*reason).or_default().entry(detail).or_default().push(name);
    }
    let mut rows = Vec::new();
    for (reason, details) in reasons {
        let mut details = Vec::from_iter(details);
        details.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
        if details.len() > DETAILS {
            let rest = details.drain(DETAILS - 1..).flat_map(|(_, names)| names).collect();
            details.push(("various; --json has each", rest));
        }
        rows.extend(
            details.iter().map(|(why, names)| [reason.as_str().into(), some_names(names), (*why).into()]),
        );
    }
    if rows.is_empty() { String::new() } else { Table::new([title, "NODES", "WHY"], rows).to_string() }
}

pub fn unanswered_table(nodes: &[Unanswered]) -> String {
    attention_table("NOT INCLUDED", nodes.iter().map(|node| (node.name.as_str(), &node.why)))
}

#[cfg(test)]
mod tests {
    use nearpull_admin::inspect::Reason;

    use super::*;

    #[test]
    fn a_thousand_nodes_with_a_thousand_problems_fit_on_a_screen() {
        let node = |index: usize| Unanswered {
            name: format!("n{index}"),
            why: Reason::NoAnswer.because(if index < 500 { "\x1b[2Jsame".into() } else { index.to_string() }),
        };
        let table = unanswered_table(&Vec::from_iter((0..1000).map(node)));
        assert_eq!(table.lines().count(), 1 + DETAILS);
        assert!(table.contains("n0, n1, n2 and 497 more") && table.contains("n503, n504, n505 and 494 more"));
        assert!(!table.contains('\x1b'));
    }
}

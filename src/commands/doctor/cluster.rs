//! `doctor --cluster`.

use std::io::{self, Write};

use nearpull_cluster::view::{ClusterFindings, Findings, SharedFinding, Viewer, ViewerError};

use super::{Check, label, prerequisites, verdict};
use crate::commands::{
    cluster::{ViewArgs, some_names},
    print_json,
    table::Table,
};

pub fn run(view: &ViewArgs, json: bool) -> anyhow::Result<()> {
    let report = view.ask(examine)?;
    let printed = if json { print_json(&report) } else { print(&report) };
    verdict(report.findings.iter().map(|shared| &shared.finding))?;
    printed
}

async fn examine(viewer: Viewer) -> Result<ClusterFindings, ViewerError> {
    let (install, mut findings) = (Check("install"), Findings::default());
    let node_count = match viewer.findings().await {
        Err(absent @ ViewerError::NotInstalled(_)) => {
            let cluster = viewer.prerequisites().await?;
            findings.add_general(install.note(format_args!("{absent}. These are its prerequisites")));
            prerequisites::examine(&cluster, &mut findings);
            cluster.nodes.len()
        }
        Err(ViewerError::Unavailable(why)) => {
            findings.add_general(
                install.warn("no node was asked, so this is only what the API server knows", &why),
            );
            let status = viewer.limited_status(why).await?;
            for node in &status.nodes {
                node.attention.iter().for_each(|it| findings.add_attention(&node.name, it.clone()));
            }
            status.nodes.len()
        }
        answer => return answer,
    };
    Ok(ClusterFindings { node_count, findings: findings.finish() })
}

fn print(report: &ClusterFindings) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for SharedFinding { finding, nodes, figures_differ } in &report.findings {
        let is_everywhere = nodes.len() == report.node_count;
        let share = match nodes.len() {
            0 => "-".into(),
            _ if is_everywhere => format!("all {}", nodes.len()),
            some => format!("{some} of {}", report.node_count),
        };
        let example = nodes.first().filter(|_| *figures_differ).map(|node| format!(" (figures of {node})"));
        let message = format!("{}{}", finding.message, example.unwrap_or_default());
        rows.push([label(finding.level).into(), finding.check.to_string(), share, message]);
        let place = (!nodes.is_empty() && !is_everywhere).then(|| format!("on: {}", some_names(nodes)));
        let more = place.into_iter().chain(finding.fix.iter().map(|fix| format!("fix: {fix}")));
        rows.extend(more.map(|text| [String::new(), String::new(), String::new(), text]));
    }
    Ok(io::stdout().write_all(Table::new(["", "CHECK", "NODES", "FINDING"], rows).to_string().as_bytes())?)
}

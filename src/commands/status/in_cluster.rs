use nearpull_cluster::view::{ClusterStatus, Totals};

use crate::commands::cluster::{ViewArgs, attention_table, print};
use crate::commands::{
    print_json,
    status::totals,
    table::{Table, count, from_now, size},
};

pub fn run(view: &ViewArgs, json: bool) -> anyhow::Result<()> {
    let status = view.ask(async |viewer| viewer.status().await)?;
    if json {
        return print_json(&status);
    }
    let nodes = status.nodes.iter().flat_map(|node| node.attention.iter().map(|it| (node.name.as_str(), it)));
    print([
        status.totals.as_ref().map(|it| totals::table(&it.pulls)).unwrap_or_default(),
        summary(&status).to_string(),
        attention_table("NEEDS ATTENTION", nodes),
    ])
}

fn summary(status: &ClusterStatus) -> Table<2> {
    let ClusterStatus { version, limited, totals, nodes } = status;
    let unwell = nodes.iter().filter(|node| !node.attention.is_empty()).count();
    let verdict = match unwell {
        0 if limited.is_some() => "the API server shows nothing wrong".into(),
        0 => "all working".into(),
        1 => "1 needs attention".into(),
        _ => format!("{unwell} need attention"),
    };
    let caches = Vec::from_iter(nodes.iter().filter_map(|node| node.cached));
    let cached = caches.iter().fold(0, |sum: u64, bytes| sum.saturating_add(*bytes));
    let lines = [
        ("Nodes", Some(format!("{}, {verdict}", nodes.len()))),
        ("Version", Some(version.clone())),
        (
            "Cached",
            limited.is_none().then(|| format!("{} on {}", size(cached), count(caches.len() as u64, "node"))),
        ),
        ("Gone", totals.as_ref().map(gone)),
        ("Not asked", limited.as_ref().map(|why| format!("this is only what the API server knows: {why}"))),
    ];
    lines.into_iter().filter_map(|(name, text)| Some([name.into(), text?])).collect()
}

fn gone(totals: &Totals) -> String {
    let (nodes, since) = (count(totals.gone_nodes, "node"), from_now(totals.gone_since));
    let kept = match totals.persistent {
        true => "",
        false => "; clusterView.keepTotals=true keeps them when the guard restarts",
    };
    format!("the totals include {nodes} that left since counting began {since}{kept}")
}

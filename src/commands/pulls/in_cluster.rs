use anyhow::ensure;
use nearpull_admin::PullQuery;
use nearpull_cluster::view::MOST_PULLS;

use crate::commands::cluster::{ViewArgs, print, unanswered_table};
use crate::commands::{print_json, pulls::render};

pub fn run(view: &ViewArgs, query: &PullQuery, json: bool) -> anyhow::Result<()> {
    ensure!(query.limit <= Some(MOST_PULLS), "with --cluster, --limit can be at most {MOST_PULLS}");
    let report = view.ask(async |viewer| viewer.pulls(query.clone()).await)?;
    if json {
        return print_json(&report);
    }
    let rows = Vec::from_iter(report.pulls.iter().map(|it| (Some(it.node.as_str()), &it.pull)));
    print([render::report(&rows, query), unanswered_table(&report.unanswered)])
}

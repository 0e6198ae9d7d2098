use std::collections::BTreeSet;

use nearpull_admin::ImageFilter;
use nearpull_cluster::view::HeldImage;
use serde_json::json;

use super::{ViewArgs, line, print, unanswered_table};
use crate::commands::{
    print_json,
    table::{Table, count, from_now, size},
};

pub fn run(view: &ViewArgs, filter: Option<ImageFilter>, json: bool, quiet: bool) -> anyhow::Result<()> {
    let report = view.ask(async |viewer| viewer.images(filter.clone()).await)?;
    let (images, answered) = (report.named(), report.answered.len());
    if json {
        let (unanswered, bucket) = (&report.unanswered, &report.bucket);
        return print_json(
            &json!({"images": images, "answered": answered, "unanswered": unanswered, "bucket": bucket}),
        );
    } else if quiet {
        let names = BTreeSet::from_iter(images.iter().map(|held| format!("{}\n", held.image)));
        return print([String::from_iter(names)]);
    }
    let header = ["IMAGE", "DIGEST", "SIZE", "LAST USE", "NODES", "PARTLY", "BUCKET", "NOTE"];
    let problem = report.bucket.as_ref().and_then(|bucket| bucket.problem.as_ref());
    let nor_bucket = if report.bucket.is_some() && problem.is_none() { ", nor in the bucket" } else { "" };
    let overview = match &filter {
        Some(filter) if images.is_empty() => line(format!(
            "{filter} is not in the cache of the {} that answered{nor_bucket}.",
            count(answered as u64, "node")
        )),
        _ => Table::new(header, images.iter().map(|held| row(held, answered))).to_string(),
    };
    let holders = (filter.is_some() && images.iter().any(|held| !node_rows(held).is_empty())).then(|| {
        Table::new(["NODE", "IMAGE", "DIGEST", "COMPLETE"], images.iter().flat_map(node_rows)).to_string()
    });
    let problem = problem.map(|problem| line(format!("The bucket is not included: {problem}")));
    print([
        overview,
        holders.unwrap_or_default(),
        problem.unwrap_or_default(),
        unanswered_table(&report.unanswered),
    ])
}

fn row(held: &HeldImage<&str>, answered: usize) -> [String; 8] {
    [
        held.image.to_string(),
        format!("{:.12}", held.digest.hex()),
        if held.size == 0 { "-".into() } else { size(held.size) },
        held.last_use.map_or("-".into(), from_now),
        format!("{} of {answered}", held.nodes.len()),
        held.partly.len().to_string(),
        held.in_bucket.map_or("-", |is_there| if is_there { "yes" } else { "no" }).into(),
        if held.deleted_upstream { "gone from its registry" } else { "" }.into(),
    ]
}

fn node_rows(held: &HeldImage<&str>) -> Vec<[String; 4]> {
    let nodes =
        held.nodes.iter().map(|node| (node, "yes")).chain(held.partly.iter().map(|node| (node, "no")));
    let digest = format!("{:.12}", held.digest.hex());
    nodes
        .map(|(node, complete)| [node.to_string(), held.image.to_string(), digest.clone(), complete.into()])
        .collect()
}

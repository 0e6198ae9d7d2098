//! The table that `status` opens with: where the bytes came from and how long pulls took.

use nearpull_admin::{PullPeriods, PullTotals};

use crate::commands::table::{Table, percent, seconds, size};

/// Rows about things that have never happened are left out.
pub fn table(periods: &PullPeriods) -> String {
    let PullPeriods { hour, day, week, all } = periods;
    let row = |name: &str, cell: &dyn Fn(&PullTotals) -> Option<String>| {
        let [a, b, c, d] = [hour, day, week, all].map(|totals| cell(totals).unwrap_or_else(|| "-".into()));
        [name.into(), a, b, c, d]
    };
    let mut rows = vec![
        row("Not from a registry", &|it| it.share_not_from_registry().map(percent)),
        row("Pull time, median", &|it| it.times.quantile(0.5).map(seconds)),
        row("Pull time, p95", &|it| it.times.quantile(0.95).map(seconds)),
        row("Complete pulls", &|it| Some(it.times.count().to_string())),
    ];
    let counts = |it: &PullTotals| [it.failed, it.interrupted, it.unconfirmed, it.checked, it.bypassed];
    let names =
        ["Failed pulls", "Interrupted pulls", "Unconfirmed pulls", "Checked only", "Bypassed nearpull"];
    for (index, name) in names.into_iter().enumerate().filter(|(index, _)| counts(all)[*index] > 0) {
        rows.push(row(name, &|it| Some(counts(it)[index].to_string())));
    }
    rows.push(row("Bytes served", &|it| Some(size(it.served))));
    for (index, (source, _)) in all.by_source().named().into_iter().enumerate().filter(|(_, it)| it.1 > 0) {
        rows.push(row(&format!("  from {source}"), &|it| Some(size(it.by_source().named()[index].1))));
    }
    Table::new(["", "LAST HOUR", "LAST DAY", "LAST WEEK", "ALL TIME"], rows).to_string()
}

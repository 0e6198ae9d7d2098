//! Text for people. It is the same on a terminal and in a pipe, which is what `kubectl exec` gives.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;

/// Rows of cells, shown with their columns lined up.
pub struct Table<const COLUMNS: usize>(Vec<[String; COLUMNS]>);

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub fn new(header: [&str; COLUMNS], rows: impl IntoIterator<Item = [String; COLUMNS]>) -> Self {
        [header.map(String::from)].into_iter().chain(rows).collect()
    }
}

impl<const COLUMNS: usize> FromIterator<[String; COLUMNS]> for Table<COLUMNS> {
    /// Some cells hold what a registry or a ConfigMap said, which must not steer the terminal.
    fn from_iter<Rows: IntoIterator<Item = [String; COLUMNS]>>(rows: Rows) -> Self {
        Self(rows.into_iter().map(|row| row.map(|cell| cell.replace(char::is_control, " "))).collect())
    }
}

impl<const COLUMNS: usize> fmt::Display for Table<COLUMNS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: [usize; COLUMNS] = std::array::from_fn(width);
        self.0.iter().try_for_each(|row| {
            let padded = row
                .iter()
                .zip(widths)
                .flat_map(|(cell, width)| cell.chars().chain(std::iter::repeat(' ')).take(width + 2));
            writeln!(f, "{}", padded.collect::<String>().trim_end())
        })
    }
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

/// A share from 0 to 1. Only the whole reads 100%.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", if share < 1.0 { (share * 100.0).min(99.0) } else { 100.0 })
}

/// With about three digits.
pub fn seconds(seconds: f64) -> String {
    let decimals = [10.0, 100.0].into_iter().filter(|limit| seconds < *limit).count();
    format!("{seconds:.decimals$}s")
}

/// `1 image`, `2 images`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// In seconds since the Unix epoch.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// How long ago `time` was, or how far off it is.
pub fn from_now(time: u64) -> String {
    let now = now();
    let span = span(Duration::from_secs(now.abs_diff(time)));
    if time > now { format!("in {span}") } else { format!("{span} ago") }
}

/// In the largest unit of which there are at least two.
pub fn span(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let units = [(86_400, "d"), (3600, "h"), (60, "m")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_control_characters_are_dropped() {
        let rows = [["größer", "a\x1b[2J\nb"], ["", ""]].map(|row| row.map(String::from));
        assert_eq!(Table::new(["A", "B"], rows).to_string(), "A       B\ngrößer  a [2J b\n\n");
    }

    #[test]
    fn a_span_has_one_unit() {
        let spans = [0, 119, 120, 7199, 7200, 172_800].map(|seconds| span(Duration::from_secs(seconds)));
        assert_eq!(spans, ["0s", "119s", "2m", "119m", "2h", "2d"]);
    }
}

//! Measurements in alternating rounds, and their Markdown.

use std::{
    fmt::{self, Display},
    time::Instant,
};

use crate::Bench;

pub struct Table {
    pub title: String,
    pub columns: Vec<&'static str>,
    pub rows: Vec<(String, Vec<Samples>)>,
}

/// One value a round. NaN stands for "does not apply".
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Bench {
    /// Measures each subject once a round, starting with another one each time, so that drift hits all alike.
    pub fn measure<S: Display, const N: usize>(
        &self,
        title: &str,
        columns: [&'static str; N],
        subjects: &[S],
        mut once: impl FnMut(&S) -> [f64; N],
    ) -> Table {
        let mut rows: Vec<_> =
            subjects.iter().map(|subject| (subject.to_string(), vec![Samples::default(); N])).collect();
        for round in 0..usize::from(self.options.rounds) {
            for index in (0..subjects.len()).map(|turn| (round + turn) % subjects.len()) {
                rows[index]
                    .1
                    .iter_mut()
                    .zip(once(&subjects[index]))
                    .for_each(|(cell, value)| cell.0.push(value));
            }
        }
        Table { title: title.into(), columns: columns.into(), rows }
    }
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

impl Table {
    /// For what is run once.
    pub fn of<const N: usize>(title: &str, columns: [&'static str; N], rows: &[(&str, [f64; N])]) -> Self {
        let rows = rows
            .iter()
            .map(|(name, values)| (name.to_string(), values.map(|value| Samples(vec![value])).into()));
        Self { title: title.into(), columns: columns.into(), rows: rows.collect() }
    }

    /// After a first column of times, adds how many times faster than the first row each is in the same round.
    pub fn with_speed_up(mut self) -> Self {
        let baseline = self.rows[0].1[0].clone();
        self.columns.insert(1, "Speed-up");
        for (_, cells) in &mut self.rows {
            cells.insert(
                1,
                Samples(baseline.0.iter().zip(&cells[0].0).map(|(first, own)| first / own).collect()),
            );
        }
        self
    }
}

impl Samples {
    /// The least, the median and the greatest.
    pub fn spread(&self) -> [f64; 3] {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let Some(last) = sorted.len().checked_sub(1) else { return [f64::NAN; 3] };
        [sorted[0], sorted[last / 2].midpoint(sorted[last.div_ceil(2)]), sorted[last]]
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

/// Three significant digits, and whole numbers as they are.
pub fn figure(value: f64) -> String {
    let decimals =
        if value.fract() == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) };
    if value.is_nan() { "n/a".into() } else { format!("{value:.*}", decimals as usize) }
}

impl Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.spread().map(figure) {
            [least, median, greatest] if least == greatest => write!(f, "{median}"),
            [least, median, greatest] => write!(f, "{median} ({least}–{greatest})"),
        }
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounds = match self.rows[0].1[0].0.len() {
            1 => "1 run".into(),
            count => format!("{count} rounds"),
        };
        writeln!(f, "| {} ({rounds}) | {} |", self.title, self.columns.join(" | "))?;
        writeln!(f, "|---|{}", "--:|".repeat(self.columns.len()))?;
        self.rows.iter().try_for_each(|(name, cells)| {
            writeln!(
                f,
                "| {name} | {} |",
                cells.iter().map(ToString::to_string).collect::<Vec<_>>().join(" | ")
            )
        })
    }
}

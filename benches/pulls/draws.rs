//! Registries, links and workloads drawn at random, each pulled direct and through a new nearpull.
//!
//! A draw's time ratio comes from its worst pull. A draw in which a direct pull fails has none, because the other pulls
//! then had the link to themselves. The *excess* is what a partial pull fetched beyond a direct one, or what a cancelled
//! pull fetched after its client left. A bad draw is printed with its number, and `--draws NUMBER` repeats it.

mod draw;
mod helper;
mod trial;

use std::{
    num::ParseIntError,
    ops::RangeInclusive,
    sync::atomic::{AtomicUsize, Ordering},
};

use nearpull_testkit::in_parallel;

use self::{
    draw::{Draw, Workload},
    trial::Trial,
};
use crate::{
    Bench,
    machine::mib,
    table::{Samples, Table},
};

/// A pull through nearpull may take this many times as long as a direct one, plus these seconds.
const TIME_LIMIT: (f64, f64) = (1.15, 0.3);
/// Whole pulls may fetch this many times the bytes of direct ones, while new requests are accepted.
const BYTES_LIMIT: f64 = 1.15;
/// What a partial or cancelled pull may fetch beyond a direct one: 24 MiB of read-ahead, and what trials waste.
const READ_AHEAD_ALLOWANCE_MIB: f64 = 32.0;

#[derive(clap::Args)]
#[group(id = "draw-options")]
pub struct Options {
    /// Which of the draws to run, such as 17 or 1-20,42.
    #[arg(long, default_value = "1-200", value_delimiter = ',', value_parser = numbers)]
    draws: Vec<RangeInclusive<u64>>,
    /// How many draws run side by side.
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..))]
    side_by_side: u8,
    /// Print every draw, not only those that miss a goal.
    #[arg(long)]
    each_draw: bool,
}

fn numbers(text: &str) -> Result<RangeInclusive<u64>, ParseIntError> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Ok(first.parse()?..=last.parse()?)
}

struct Comparison {
    draw: Draw,
    direct: Trial,
    through: Trial,
}

impl Comparison {
    /// The seconds, direct and through nearpull, of each pull that finished both ways. Where one fails direct, the
    /// others have had the link to themselves, so there is nothing to compare.
    fn times(&self) -> impl Iterator<Item = (f64, f64)> {
        let pairs = self.direct.pulls.iter().zip(&self.through.pulls).filter(|_| !self.fails_direct());
        pairs.filter_map(|(direct, through)| Some((*direct.as_ref().ok()?, *through.as_ref().ok()?)))
    }

    /// That of the pull that fared worst.
    fn time_ratio(&self) -> Option<f64> {
        self.times().map(|(direct, through)| through / direct).max_by(f64::total_cmp)
    }

    fn is_cancelled(&self) -> bool {
        matches!(self.draw.workload, Workload::Cancelled { .. })
    }

    fn fails_direct(&self) -> bool {
        !self.is_cancelled() && self.direct.pulls.iter().any(Result::is_err)
    }

    fn fails_only_through(&self) -> bool {
        let mut pairs = self.direct.pulls.iter().zip(&self.through.pulls);
        !self.is_cancelled() && pairs.any(|(direct, through)| direct.is_ok() && through.is_err())
    }

    fn is_too_slow(&self) -> bool {
        self.times().any(|(direct, through)| through > direct * TIME_LIMIT.0 + TIME_LIMIT.1)
    }

    /// For whole pulls.
    fn bytes_ratio(&self) -> Option<f64> {
        let is_whole = matches!(self.draw.workload, Workload::Whole | Workload::Several { .. });
        (is_whole && !self.fails_direct() && self.draw.door.is_none())
            .then(|| self.through.bytes as f64 / self.direct.bytes as f64)
    }

    /// For partial pulls, the MiB beyond a direct one. For cancelled ones, the MiB fetched after the client has left,
    /// since a pull that is served faster rightly fetches more before then.
    fn excess_mib(&self) -> Option<f64> {
        match self.draw.workload {
            Workload::Partial { .. } if !self.fails_direct() => {
                Some(mib(self.through.bytes) - mib(self.direct.bytes))
            }
            Workload::Cancelled { .. } => Some(mib(self.through.bytes) - mib(self.through.bytes_by_the_end)),
            _ => None,
        }
    }

    fn fetches_too_much(&self) -> bool {
        self.bytes_ratio().is_some_and(|ratio| ratio > BYTES_LIMIT)
    }

    fn exceeds_allowance(&self) -> bool {
        self.excess_mib().is_some_and(|excess| excess > READ_AHEAD_ALLOWANCE_MIB)
    }
}

type Goal = (&'static str, fn(&Comparison) -> bool);

const GOALS: [Goal; 4] = [
    ("A pull fails that succeeds direct", Comparison::fails_only_through),
    ("A pull takes over 1.15 times as long plus 0.3 s", Comparison::is_too_slow),
    ("Whole pulls fetch over 1.15 times the bytes", Comparison::fetches_too_much),
    ("A partial or cancelled pull exceeds the allowance", Comparison::exceeds_allowance),
];

pub fn run(bench: &Bench) -> Vec<Table> {
    let options = &bench.options.draws;
    let (numbers, next): (Vec<u64>, _) =
        (options.draws.iter().cloned().flatten().collect(), AtomicUsize::new(0));
    let (seed, each_draw, nearpull) = (bench.options.seed, options.each_draw, &bench.options.nearpull);
    let compare = |&number: &u64| {
        let draw = Draw::new(seed, number);
        let (direct, through) = trial::both_ways(&draw, nearpull);
        let comparison = Comparison { draw, direct, through };
        let missed: Vec<_> = GOALS.iter().filter(|goal| goal.1(&comparison)).map(|goal| goal.0).collect();
        if each_draw || !missed.is_empty() {
            let Comparison { draw, direct, through } = &comparison;
            println!(
                "Draw {number}: {}\n{draw}\n  direct:   {direct}\n  nearpull: {through}\n",
                missed.join(". ")
            );
        }
        comparison
    };
    let workers = in_parallel(options.side_by_side.into(), |_| {
        std::iter::from_fn(|| numbers.get(next.fetch_add(1, Ordering::Relaxed)))
            .map(compare)
            .collect::<Vec<_>>()
    });
    tables(&workers.into_iter().flatten().collect::<Vec<_>>())
}

fn tables(all: &[Comparison]) -> Vec<Table> {
    let count = |(name, applies): Goal| (name, [all.iter().filter(|it| applies(it)).count() as f64]);
    let context: [Goal; 2] = [("All", |_| true), ("A pull fails direct", Comparison::fails_direct)];
    let counts: Vec<_> = context.into_iter().chain(GOALS).map(count).collect();
    let spread = |measure: fn(&Comparison) -> Option<f64>| {
        let samples: Samples = all.iter().filter_map(measure).collect();
        let [best, median, worst] = samples.spread();
        [worst, median, best]
    };
    let spreads = [
        ("Time / direct", spread(Comparison::time_ratio)),
        ("Bytes / direct, whole pulls", spread(Comparison::bytes_ratio)),
        ("Excess MiB, partial and cancelled pulls", spread(Comparison::excess_mib)),
    ];
    println!("{}", Table::of("Through nearpull", ["Worst", "Median", "Best"], &spreads));
    vec![Table::of("Random draws", ["Draws"], &counts)]
}

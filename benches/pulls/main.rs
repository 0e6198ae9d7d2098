//! nearpull beside nginx and docker-registry. `docs/benchmarks.md` has the method and the results.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a wrong byte must stop the run")]
#![allow(clippy::print_stdout, reason = "results go to the terminal")]

mod cache;
mod cluster;
mod cold;
mod costs;
mod crio;
mod draws;
mod extract;
mod footprint;
mod huge;
mod images;
mod machine;
mod nginx;
mod page;
mod runtime;
mod soak;
mod table;
mod throttle;
mod unpack;
mod view;
mod warm;

use std::path::PathBuf;

use clap::{Parser, builder::PossibleValuesParser};
use nearpull_testkit::real::Sandbox;

use crate::{images::RealImage, table::Table};

const HOST: &str = "registry.test";
const APP: &str = "team/app";

type Case = fn(&Bench) -> Vec<Table>;

const CASES: &[(&str, Case)] = &[
    ("pull-four", |bench| unpack::run_on(bench, RealImage::FourLayers)),
    ("pull-huge", |bench| unpack::run_on(bench, RealImage::HugeLayer)),
    ("pull-thirty", |bench| unpack::run_on(bench, RealImage::ThirtyLayers)),
    ("pull-zstd", |bench| unpack::run_on(bench, RealImage::Zstd)),
    ("pull-tiny", |bench| unpack::run_on(bench, RealImage::Tiny)),
    ("pull-disk", costs::disk),
    ("pull-tls", costs::tls),
    ("pull-crio", crio::run),
    ("huge-model", huge::model),
    ("huge-plain", huge::plain_model),
    ("huge-pytorch", huge::pytorch),
    ("huge-disk", huge::slow_disk),
    ("huge-disk-kept", huge::slow_disk_keeping),
    ("huge-shared", huge::shared),
    ("huge-window", huge::window),
    ("cold-large", cold::large),
    ("cold-small", cold::small),
    ("cold-crowd", cold::crowd),
    ("cold-link", cold::capped_link),
    ("cold-fast", cold::fast_registry),
    ("draws", draws::run),
    ("warm-large", warm::large),
    ("warm-from-disk", warm::from_disk),
    ("warm-small", warm::small),
    ("warm-busy", warm::while_busy),
    ("containerd", runtime::distant_registry),
    ("extract", extract::cost),
    ("extract-scale", extract::scale),
    ("start", footprint::start),
    ("memory", footprint::memory),
    ("scale", footprint::scale),
    ("soak", soak::run),
    ("peers", cluster::run),
    ("bucket", cluster::with_bucket),
    ("cluster-view", view::run),
];

#[derive(Parser)]
struct Options {
    /// By default, all but those that need more than `run.sh` installs: CRI-O, and the huge images.
    #[arg(value_parser = PossibleValuesParser::new(CASES.iter().map(|case| case.0)))]
    cases: Vec<String>,
    /// Put the results in docs/benchmarks.md.
    #[arg(long)]
    write: bool,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The seed of the soak and of the draws.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    draws: draws::Options,
    /// Another build to measure.
    #[arg(long, env = "BENCH_BINARY", default_value = env!("CARGO_BIN_EXE_nearpull"))]
    nearpull: PathBuf,
    /// An earlier build, to take the place of nginx and docker-registry in the cold, warm and memory cases.
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// `cargo bench` passes it, and `cargo test --all-targets` does not.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    options: Options,
    sandbox: Sandbox,
}

fn main() {
    let options = Options::parse();
    if !options.bench {
        return println!("Run benches/run.sh, or cargo bench.");
    }
    let bench = Bench { options, sandbox: Sandbox::enter() };
    bench.sandbox.stop_pacing();
    let (chosen, machine) = (&bench.options.cases, machine::describe());
    println!("{machine}\n");
    let is_default = |name: &str| chosen.is_empty() && name != "pull-crio" && !name.starts_with("huge-");
    for (name, case) in
        CASES.iter().filter(|(name, _)| is_default(name) || chosen.iter().any(|case| case == name))
    {
        let tables = case(&bench);
        tables.iter().for_each(|table| println!("{table}"));
        if bench.options.write {
            page::write(name, &tables, &machine);
        }
    }
}

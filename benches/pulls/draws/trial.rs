//! Running one draw.

use std::{
    fmt,
    path::Path,
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use nearpull_testkit::{Auth, Client, Fault, Image, KIB, MIB, Registry, When, in_parallel};
use parking_lot::Mutex;

use super::{
    draw::{Defect, Draw, Workload},
    helper::Helping,
};
use crate::{HOST, machine::mib};

/// A direct pull that takes longer has failed.
const DIRECT_DEADLINE: Duration = Duration::from_secs(25);

pub struct Trial {
    /// The seconds that each pull took, or why it failed.
    pub pulls: Vec<Result<f64, String>>,
    /// What the registry had sent when the last client finished or left, and when its traffic had stopped.
    pub bytes_by_the_end: u64,
    pub bytes: u64,
    requests: usize,
    most_transfers: usize,
    refusals: usize,
}

/// Direct, and then through an empty nearpull with its defaults. Each way has a new registry.
pub fn both_ways(draw: &Draw, nearpull: &Path) -> (Trial, Trial) {
    let images: Vec<Image> = draw.images.iter().map(|layers| Image::new(layers)).collect();
    let registry = start_registry(draw, &images);
    let direct = pull(draw, &images, &registry, DIRECT_DEADLINE, |repository| registry.client(repository));

    let longest = direct.pulls.iter().flatten().copied().fold(0.0, f64::max);
    let deadline = Duration::from_secs_f64(2.0 * longest + 15.0);
    let registry = start_registry(draw, &images);
    let (daemon, _helping) = Helping::start(draw.helper, &images, &registry, nearpull);
    let mut through = pull(draw, &images, &registry, deadline, |repository| daemon.client(HOST, repository));
    if matches!(draw.workload, Workload::Partial { .. } | Workload::Cancelled { .. }) {
        let longest_pause = draw.first_byte + 4 * draw.round_trip;
        through.bytes = registry.wait_until_quiet(longest_pause + Duration::from_secs(1));
    }
    (direct, through)
}

pub fn repository(index: usize) -> String {
    format!("team/app{index}")
}

fn start_registry(draw: &Draw, images: &[Image]) -> Registry {
    // TCP and TLS 1.3 take a round trip each.
    let mut options =
        Registry::with().latency(draw.round_trip).handshake(2 * draw.round_trip).first_byte(draw.first_byte);
    if draw.is_hub {
        options = options.auth(Auth::Bearer).cdn();
    }
    if let Some(rate) = draw.connection_rate {
        options = options.connection_rate(rate);
    }
    if let Some(rate) = draw.total_rate {
        options = options.total_rate(rate);
    }
    if let Some((most, excess)) = draw.transfer_limit {
        options = options.transfer_limit(most, excess);
    }
    if let Some(bytes) = draw.burst {
        options = options.bursts(bytes);
    }
    let registry = options.start();
    images.iter().enumerate().for_each(|(index, image)| registry.push(&repository(index), "v1", image));
    if let Some((share, status)) = draw.door {
        registry.if_asked(When::blobs(), door(share, status, draw, images));
    }
    if let Some(delay) = draw.late_body {
        registry.if_asked(
            When::blobs(),
            Fault::choose(move |_, reply| {
                (reply.range.end - reply.range.start > 64 * KIB).then_some(Fault::LateBody(delay))
            }),
        );
    }
    if let Some((number, defect)) = draw.bad_connection {
        let rate = draw.connection_rate.or(draw.total_rate).unwrap_or(MIB);
        registry.if_asked(When::blobs(), bad_connection(number, defect, rate));
    }
    registry
}

/// It closes by the clock, at that share of the time which the largest layer takes on one connection. So it asks no more of
/// nearpull than of a direct pull, and no less.
fn door(share: f64, status: u16, draw: &Draw, images: &[Image]) -> Fault {
    let largest = images.iter().flat_map(|image| &image.layers).map(|layer| layer.size()).max().unwrap_or(0);
    let rate = [draw.connection_rate, draw.total_rate].into_iter().flatten().min().unwrap_or(MIB);
    let (open_for, first) = (Duration::from_secs_f64(share * largest as f64 / rate as f64), OnceLock::new());
    Fault::choose(move |_, reply| {
        let began = if reply.range.end - reply.range.start > 64 * KIB {
            Some(first.get_or_init(Instant::now))
        } else {
            first.get()
        };
        began.is_some_and(|began| began.elapsed() > open_for).then(|| Fault::status(status))
    })
}

fn bad_connection(number: usize, defect: Defect, rate: u64) -> Fault {
    let connections = Mutex::new(Vec::new());
    Fault::choose(move |request, reply| {
        let (mut connections, offset) = (connections.lock(), reply.range.start + 128 * KIB);
        if reply.range.contains(&offset) && !connections.contains(&request.connection) {
            connections.push(request.connection);
        }
        (connections.get(number - 1) == Some(&request.connection)).then_some(match defect {
            Defect::Slow => Fault::Throttle(rate / 4),
            Defect::Cut => Fault::CutAt(offset),
            Defect::Trickles => Fault::TrickleAt(offset),
            Defect::Stalls => Fault::StallAt(offset),
        })
    })
}

fn pull(
    draw: &Draw,
    images: &[Image],
    registry: &Registry,
    deadline: Duration,
    client: impl Fn(&str) -> Client + Sync,
) -> Trial {
    let pulls = in_parallel(images.len(), |index| {
        if let Workload::Several { starts } = &draw.workload {
            thread::sleep(starts[index]);
        }
        let client = client(&repository(index));
        let pull = client.pull_like(draw.runtime, &images[index]).leaving_after(deadline);
        let pull = match &draw.workload {
            Workload::Partial { wanted } => pull.only(wanted),
            Workload::Cancelled { after } => pull.leaving_after(*after),
            Workload::Whole | Workload::Several { .. } => pull,
        };
        let start = Instant::now();
        pull.run("v1").map(|()| start.elapsed().as_secs_f64()).map_err(|error| error.to_string())
    });
    Trial {
        pulls,
        bytes_by_the_end: registry.bytes_sent(),
        bytes: registry.bytes_sent(),
        requests: registry.count(When::blobs()),
        most_transfers: registry.most_transfers(),
        refusals: registry.refused_transfers(),
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for pull in &self.pulls {
            match pull {
                Ok(seconds) => write!(f, "{seconds:.2} s, ")?,
                Err(error) => write!(f, "[{error}], ")?,
            }
        }
        let Self { requests, most_transfers, refusals, .. } = self;
        let (bytes, afterwards) = (mib(self.bytes), mib(self.bytes - self.bytes_by_the_end));
        write!(
            f,
            "{bytes:.1} MiB ({afterwards:.1} afterwards), {requests} blob requests, \
             {most_transfers} at once, {refusals} refused"
        )
    }
}

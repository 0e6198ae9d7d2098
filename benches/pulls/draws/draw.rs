//! What a seed and a number decide: a registry, its link, a client and its workload.

use std::{fmt, time::Duration};

use nearpull_testkit::{Excess, KIB, MIB, Random, Runtime};

use crate::machine::mib;

/// Keeps the work of many draws side by side within two cores.
const MOST_BYTES: u64 = 72 * MIB;

pub struct Draw {
    pub round_trip: Duration,
    pub connection_rate: Option<u64>,
    pub total_rate: Option<u64>,
    pub transfer_limit: Option<(usize, Excess)>,
    pub first_byte: Duration,
    /// Tokens, and blobs by redirect from a CDN.
    pub is_hub: bool,
    /// The number of a connection, among those that carry a large response, and what is wrong with it.
    pub bad_connection: Option<(usize, Defect)>,
    /// The sender keeps to its rates by writing this many bytes at once.
    pub burst: Option<u64>,
    /// Each blob's body starts this long after its headers.
    pub late_body: Option<Duration>,
    /// From this share of the bytes on, new requests get that status, while open responses go on.
    pub door: Option<(f64, u16)>,
    /// A source beside the registry that has the images.
    pub helper: Option<Helper>,
    pub runtime: Runtime,
    pub workload: Workload,
    /// The layers' sizes, for each pull.
    pub images: Vec<Vec<u64>>,
}

#[derive(Clone, Copy, Debug)]
pub enum Defect {
    /// It has a quarter of the rate.
    Slow,
    Cut,
    Trickles,
    Stalls,
}

/// With its bytes a second, unless nothing limits them.
#[derive(Clone, Copy, Debug)]
pub enum Helper {
    Bucket(Option<u64>),
    /// One with a rate is still downloading the images, over a link of its own.
    Peer(Option<u64>),
}

#[derive(Debug)]
pub enum Workload {
    Whole,
    /// The client has the other layers.
    Partial {
        wanted: Vec<usize>,
    },
    Cancelled {
        after: Duration,
    },
    Several {
        starts: Vec<Duration>,
    },
}

impl Draw {
    pub fn new(seed: u64, number: u64) -> Self {
        let random = &mut Random::new(Random::new(seed).number().wrapping_add(number));
        let (connection, total) = (random.pick(&[1, 2, 4, 8]) * MIB, random.pick(&[2, 4, 8, 16, 24]) * MIB);
        let (connection_rate, total_rate) =
            random.pick(&[(Some(connection), None), (None, Some(total)), (Some(connection), Some(total))]);

        // A direct pull has about two connections busy, on average.
        let rate = connection_rate.map_or(u64::MAX, |rate| 2 * rate).min(total_rate.unwrap_or(u64::MAX));
        let millis = 1000 + random.below(3000);
        let bytes = (rate * millis / 1000).min(MOST_BYTES);
        let (workload, images) = workload(random, bytes, millis);

        Self {
            round_trip: Duration::from_millis(random.pick(&[1, 5, 15, 30, 60, 120])),
            connection_rate,
            total_rate,
            transfer_limit: random.one_in(3).then(|| transfer_limit(random)),
            first_byte: Duration::from_millis(random.pick(&[0, 0, 0, 0, 50, 200, 500, 1500])),
            is_hub: random.one_in(2),
            bad_connection: random.one_in(4).then(|| bad_connection(random)),
            runtime: random.pick(&[Runtime::Containerd, Runtime::Crio]),
            // These are drawn last, so that they change nothing else about a draw.
            burst: random.one_in(4).then(|| random.pick(&[128, 512]) * KIB),
            late_body: random.one_in(8).then(|| Duration::from_millis(random.pick(&[300, 2000, 12_000]))),
            door: random.one_in(5).then(|| (random.pick(&[0.25, 0.5, 0.75]), random.pick(&[401, 403, 503]))),
            helper: random.one_in(4).then(|| {
                let rate = random.pick(&[Some(128 * KIB), Some(MIB), Some(8 * MIB), Some(64 * MIB), None]);
                random.pick(&[Helper::Bucket(rate), Helper::Peer(rate)])
            }),
            workload,
            images,
        }
    }
}

/// `bytes` take about `millis` to pull direct.
fn workload(random: &mut Random, bytes: u64, millis: u64) -> (Workload, Vec<Vec<u64>>) {
    match random.below(5) {
        0 | 1 => (Workload::Whole, vec![layers(random, bytes, 1)]),
        // These two images are larger than what is pulled of them, so that reading ahead has room to go wrong.
        2 => {
            let layers = layers(random, 2 * bytes, 3);
            let (count, split) = (layers.len(), 1 + random.below(layers.len() as u64 - 1) as usize);
            let scattered = (0..count).filter(|&index| index == split || random.one_in(3)).collect();
            let wanted = random.pick(&[(split..count).collect(), (0..split).collect(), scattered]);
            (Workload::Partial { wanted }, vec![layers])
        }
        3 if random.one_in(2) => {
            let after = Duration::from_millis(millis / 2 + random.below(millis / 2));
            (Workload::Cancelled { after }, vec![layers(random, 3 * bytes, 1)])
        }
        _ => {
            let others = 1 + random.below(3);
            let (mut starts, mut images) = (vec![Duration::ZERO], vec![layers(random, bytes * 3 / 4, 1)]);
            for _ in 0..others {
                starts.push(Duration::from_millis(random.below(millis / 2)));
                let size = bytes / random.pick(&[2, 4, 16]);
                images.push(layers(random, size, 1));
            }
            (Workload::Several { starts }, images)
        }
    }
}

/// As in real images, a few layers hold most of the bytes.
fn layers(random: &mut Random, bytes: u64, fewest: u64) -> Vec<u64> {
    let count = random.pick(&[1, 2, 3, 5, 8, 12]).max(fewest);
    let weights: Vec<u64> = (0..count).map(|_| random.pick(&[1, 10, 100, 300, 1000])).collect();
    let total: u64 = weights.iter().sum();
    weights.iter().map(|weight| (bytes * weight / total).max(KIB)).collect()
}

fn transfer_limit(random: &mut Random) -> (usize, Excess) {
    let ways = [
        Excess::Status(429),
        Excess::RetryAfter(1),
        Excess::RetryAfter(10),
        Excess::Status(503),
        Excess::Status(403),
        Excess::Close,
        Excess::Queue,
    ];
    (random.pick(&[2, 3, 4, 4, 6, 8]), random.pick(&ways))
}

fn bad_connection(random: &mut Random) -> (usize, Defect) {
    let defect = random.pick(&[Defect::Slow, Defect::Cut, Defect::Trickles, Defect::Stalls]);
    // A direct pull never ends on one of the last two, so they strike a connection beyond its own three.
    let first = if matches!(defect, Defect::Trickles | Defect::Stalls) { 4 } else { 1 };
    (first + random.below(4) as usize, defect)
}

impl fmt::Display for Draw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            round_trip, first_byte, transfer_limit, bad_connection, is_hub, runtime, workload, ..
        } = self;
        let [each, total] =
            [self.connection_rate, self.total_rate].map(|rate| rate.map_or(f64::INFINITY, mib));
        let images: Vec<Vec<f64>> =
            self.images.iter().map(|it| it.iter().copied().map(mib).collect()).collect();
        writeln!(
            f,
            "  link:     {round_trip:?} round trip, {each} MiB/s a connection, {total} MiB/s in total"
        )?;
        writeln!(
            f,
            "  registry: first byte {first_byte:?}, limit {transfer_limit:?}, bad connection {bad_connection:?}, \
             tokens and CDN {is_hub}"
        )?;
        let Self { burst, late_body, door, helper, .. } = self;
        writeln!(
            f,
            "            bursts {burst:?}, late body {late_body:?}, door {door:?}, beside it {helper:?}"
        )?;
        write!(f, "  client:   {runtime:?}, {workload:?}, layers in MiB {images:.2?}")
    }
}

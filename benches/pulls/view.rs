//! The `--cluster` commands against a thousand simulated nodes.

use std::{
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use nearpull_testkit::{Finish, Kubernetes, Setup, SimulatedNode};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Map, Value, json};

use crate::{
    Bench,
    machine::mib,
    table::{Table, seconds},
};

const NODES: usize = 1000;
const IMAGES: usize = 100;
/// Between the user and the API server.
const ROUND_TRIP: Duration = Duration::from_millis(50);
/// What a node takes over each answer.
const THINKING: Duration = Duration::from_millis(100);
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Each command, and what its output must hold to count.
const COMMANDS: [(&str, &str); 5] = [
    ("status", "Not from a registry"),
    ("doctor", "check-9"),
    ("ls", "app-99:1"),
    ("ls registry.test/team/app-7:1", "node-0999"),
    ("pulls", "registry.test/team/app-0:1"),
];

pub fn run(bench: &Bench) -> Vec<Table> {
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors }).unwrap();
    vec![measure(bench, "1,000 nodes", 0), measure(bench, "1,000 nodes, 300 of them silent", 300)]
}

fn measure(bench: &Bench, title: &str, silent: usize) -> Table {
    let (cluster, script) = (Kubernetes::start(Setup::new(&bench.options.nearpull)), Arc::new(Script::new()));
    let start_node = |index: usize| {
        let (address, script) =
            (cluster.add_node(&format!("node-{index:04}"), Some(VERSION)), script.clone());
        if index < silent {
            return SimulatedNode::silent(address);
        }
        SimulatedNode::start(address, &cluster.peers, move |route, question| {
            thread::sleep(THINKING);
            Some(script.answer(index, route, &serde_json::from_str(question).unwrap()))
        })
    };
    let _nodes = Vec::from_iter((0..NODES).map(start_node));
    let guard = cluster.start_guard(&["--peer-secret=nearpull-peer"]);
    // A guard that has been running has the nodes' totals already.
    assert!(cluster.command(&["status", "--cluster"]).finish().status.success());
    cluster.set_round_trip(ROUND_TRIP);

    let columns = ["Seconds", "Nodes missing", "Calls to the API server", "The guard's peak memory, MiB"];
    bench.measure(title, columns, &COMMANDS.map(|(command, _)| command), |command| {
        let arguments = Vec::from_iter(command.split(' ').chain(["--cluster"]));
        let mut output = String::new();
        cluster.take_requests();
        let time =
            seconds(|| output = String::from_utf8(cluster.command(&arguments).finish().stdout).unwrap());
        let calls = cluster.take_requests().len();
        assert!(COMMANDS.iter().any(|(name, sign)| name == command && output.contains(sign)), "{output}");
        [time, missing(&output) as f64, calls as f64, mib(guard.peak_memory())]
    })
}

/// Reads `no answer  a, b, c and 297 more`, or in `doctor` the line under it.
fn missing(output: &str) -> usize {
    let is_below =
        |above: &str, line: &str| above.contains("no answer") && line.trim_start().starts_with("on: ");
    let pairs = [""].into_iter().chain(output.lines()).zip(output.lines());
    let lines =
        pairs.filter(|(above, line)| line.starts_with("no answer") || is_below(above, line)).map(|it| it.1);
    let more = |line: &str| line.split_once(" and ")?.1.split(' ').next()?.parse::<usize>().ok();
    lines.map(|line| line.matches("node-").count() + more(line).unwrap_or(0)).sum()
}

/// What each node holds: a hundred images, a week of totals, and pulls of twenty layers.
struct Script {
    now: u64,
    images: Vec<Value>,
    all_images: String,
    summary: String,
}

impl Script {
    fn new() -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let image = |index| {
            json!({"image": format!("registry.test/team/app-{index}:1"), "digest": digest(index), "size": 1 << 28,
                "last_use": now, "pinned_by": [], "complete": true})
        };
        let images = Vec::from_iter((0..IMAGES).map(image));
        let totals = json!({"times": {"1200": 3, "4100": 2, "9800": 1}, "served": 1 << 30, "downloaded": {"peer": 1 << 29}});
        let starts = (0..24).map(|hours| hours * 3600).chain((4..28).map(|quarters| quarters * 6 * 3600));
        let pulls = Map::from_iter(starts.map(|age| ((now - age).to_string(), totals.clone())));
        let summary = json!({"version": VERSION, "cached": 1_u64 << 34, "pulls": pulls}).to_string();
        Self { now, all_images: json!(images).to_string(), images, summary }
    }

    fn answer(&self, node: usize, route: &str, question: &Value) -> String {
        let started = |age: u64| (self.now - age * 60) as f64 - node as f64 / 100.0;
        let ages = (0..question["limit"].as_u64().unwrap_or(0)).rev();
        let answer = match route {
            // As if every node had pulled since it was last asked, which is the most work.
            "summary" => return self.summary.clone(),
            "images" if question.is_null() => return self.all_images.clone(),
            "images" => self.images.iter().filter(|image| image["image"] == *question).cloned().collect(),
            "doctor" => (0..10)
                .map(|check| json!({"check": format!("check-{check}"), "level": "ok", "message": format!("{node} MiB used")}))
                .collect(),
            "bucket" => Value::Null,
            "pull-times" => ages.map(started).collect(),
            _ => ages.map(|age| pull(started(age))).collect::<Value>(),
        };
        answer.to_string()
    }
}

fn pull(started: f64) -> Value {
    let spans = json!([{"phase": "registry", "start": 0.1, "end": 0.2}, {"phase": "download", "start": 0.2, "end": 2.0}]);
    let step = |index| json!({"kind": "layer", "digest": digest(index), "bytes": 1 << 24, "source": "peer", "spans": spans});
    json!({"id": "", "image": "registry.test/team/app-0", "tag": "1", "started": started, "seconds": 2.0,
        "result": "complete", "steps": Vec::from_iter((0..20).map(step))})
}

fn digest(index: usize) -> String {
    format!("sha256:{index:064x}")
}

//! The metrics, the alerts and the dashboard, before a real Prometheus.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    process::{Command, Stdio},
};

use nearpull_testkit::{
    Authority, Bucket, Call, Daemon, Fault, Finish, Image, KIB, Port, Process, Registry, When, eventually,
    real::{CriNode, Release, Sandbox},
};
use serde_json::{Value, json};

use crate::{APP, HOST, IMAGE, NOWHERE, nearpull};

const ALERTS: &str = "config/helm/nearpull/monitoring/alerts.yaml";
const DASHBOARD: &str = include_str!("../../config/helm/nearpull/monitoring/dashboard.json");
const MANUAL: &str = include_str!("../../docs/metrics.md");

/// A proxy with every metric that there is: it has an agent that unpacks, a peer, a bucket, and a registry with a quota.
struct Node {
    daemon: Daemon,
    image: Image,
    _others: (Registry, Process, Port, Bucket),
}

impl Node {
    fn start(sandbox: &Sandbox) -> Self {
        let (registry, image) = (Registry::start(), Image::unpackable(&[64 * KIB]));
        registry.push(APP, "v1", &image);
        let quota = |_: &_, reply: nearpull_testkit::Reply| {
            reply.header("ratelimit-limit", 100).header("ratelimit-remaining", 76)
        };
        registry.always(When::manifests(), Fault::edit(quota));

        let (authority, peer, bucket) = (Authority::generate(), Port::reserve(), Bucket::start());
        let identity = authority.issue("nearpull-peer");
        let setup = (nearpull(&registry.url()).listen(&["127.0.0.1:7439"]))
            .bucket(&bucket)
            .set("metrics.listen", "127.0.0.1:7442")
            .set("peers.listen", "127.0.0.1:7440")
            .set("peers.members", [peer.address().to_string()])
            .set("peers.tls_dir", "peer");
        for (name, file) in
            [("ca.crt", authority.file()), ("tls.crt", identity.cert), ("tls.key", identity.key)]
        {
            setup.write(&format!("peer/{name}"), fs::read(file).unwrap());
        }
        let runtime = CriNode::start(sandbox, Release::V1_6, &std::env::temp_dir(), "");
        let setup = runtime.with_unpacking(setup).set("unpack.min_free", "1MiB");
        let (daemon, agent) = (setup.start(), setup.start_agent());
        runtime.route(HOST, Some(daemon.address()), NOWHERE);
        let node = Self { daemon, image, _others: (registry, agent, peer, bucket) };
        eventually("the agent unpacks", || node.metrics().contains("nearpull_unpack_active 1"));
        runtime.pull(IMAGE).unwrap();
        eventually("it is counted", || node.metrics().contains("nearpull_unpack_images_total 1"));
        node.pull();
        eventually("the agent reports", || node.metrics().contains("nearpull_runtime_configured 1"));
        node
    }

    fn pull(&self) {
        self.daemon.client(HOST, APP).pull("v1", &self.image).unwrap();
    }

    fn metrics(&self) -> String {
        Call::new(self.daemon.address(), "/metrics").get().text()
    }
}

#[track_caller]
fn promtool(arguments: &[&str], input: impl Into<Stdio>) {
    let output = Command::new("promtool").args(arguments).stdin(input).finish();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

/// The names of nearpull's metrics that `text` mentions.
fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let family = |word| ["_bucket", "_count", "_sum"].iter().find_map(|end| str::strip_suffix(word, end));
    words.filter(|word| word.starts_with("nearpull_")).map(|word| family(word).unwrap_or(word)).collect()
}

#[test]
fn the_metrics_pass_promtool_and_are_those_of_the_manual_and_the_alerts() {
    let node = Node::start(&Sandbox::enter());
    let metrics = node.metrics();

    promtool(&["check", "metrics"], File::open(node.daemon.setup.write("metrics", &metrics)).unwrap());

    assert!(!metrics.contains(APP), "a label holds a repository's name");
    assert_eq!(names(&metrics), names(MANUAL));
    assert!(names(&fs::read_to_string(ALERTS).unwrap()).is_subset(&names(&metrics)));
}

#[test]
fn each_alert_fires_when_it_should_and_only_then() {
    promtool(&["test", "rules", "tests/real/alerts.yaml"], Stdio::null());

    let tests = include_str!("alerts.yaml");
    for alert in fs::read_to_string(ALERTS).unwrap().lines().filter_map(|line| line.split_once("- alert: ")) {
        assert!(tests.contains(&format!("alertname: {}\n", alert.1)), "{} has no test", alert.1);
    }
}

#[test]
fn the_dashboards_lead_counts_a_node_that_pulled_before_its_first_scrape_and_is_gone() {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let query = dashboard["panels"][1]["targets"][0]["expr"].as_str().unwrap();
    let query = query.replace("$node", ".*").replace("$registry", ".*").replace("$__range", "1h");
    let series = |metric: &str, labels: &str, values: &str| json!({"series": format!("nearpull_{metric}_bytes_total{{{labels}}}"), "values": values});
    // The old node's bytes are all from before the period.
    let input = [
        series("served", "instance='old'", "5000x120"),
        series("fetched", "instance='old',source='registry'", "5000x120"),
        series("served", "instance='gone'", "_x80 1000x10 stale"),
        series("fetched", "instance='gone',source='registry'", "_x80 250x10 stale"),
    ];
    let expected =
        json!({"expr": query, "eval_time": "2h", "exp_samples": [{"labels": "{}", "value": 0.75}]});
    let test = json!({"tests": [{"interval": "1m", "input_series": input, "promql_expr_test": [expected]}]});
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, test.to_string()).unwrap();

    promtool(&["test", "rules", file.path().to_str().unwrap()], Stdio::null());
}

#[test]
fn every_query_of_the_dashboard_finds_data() {
    let sandbox = Sandbox::enter();
    let node = Node::start(&sandbox);
    let scrape = json!({"job_name": "nearpull", "static_configs": [{"targets": ["127.0.0.1:7442"]}]});
    let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]});
    let mut prometheus = Command::new("prometheus");
    prometheus.arg("--config.file").arg(node.daemon.setup.write("prometheus.yaml", config.to_string()));
    prometheus.arg("--storage.tsdb.path").arg(node.daemon.setup.dir().join("prometheus"));
    let _prometheus = Process::spawn(prometheus.arg("--web.listen-address=127.0.0.1:9090"));

    let finds_data = |query: &str| {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let call = Call::new(([127, 0, 0, 1], 9090).into(), &format!("/api/v1/query?query={encoded}"));
        let Some(answer) = call.try_send("GET").ok().filter(|answer| answer.status != 503) else {
            return false;
        };
        let series = answer.assert_status(200).json()["data"]["result"].clone();
        series.as_array().unwrap().iter().any(|series| series["value"][1] != "NaN")
    };
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    let of_panels = targets.map(|target| target["expr"].as_str().unwrap().to_owned());
    let of_variables = list(&dashboard["templating"]["list"]).into_iter().filter_map(|variable| {
        let (metric, label) = variable["query"].as_str()?.strip_prefix("label_values(")?.split_once(", ")?;
        Some(format!("{metric}{{{}=~\".+\"}}", label.trim_end_matches(')')))
    });
    let queries: Vec<String> = of_panels.chain(of_variables).collect();
    assert!(queries.len() > 20);

    for query in queries {
        let query = query.replace("$node", "127.0.0.1:7442").replace("$registry", HOST);
        let query = query.replace("$__rate_interval", "5m").replace("$__range", "6h");
        eventually(&format!("{query} finds data"), || {
            node.pull();
            finds_data(&query)
        });
    }
}

//! The soak's disturbed pulls once more, over CRI with containerd 2.x, while the agent unpacks them.

use std::{thread, time::Duration};

use nearpull_testkit::{
    Finish, Port, Process,
    real::{CriNode, Release},
};
use serde_json::Value;

use super::{DEADLINE, Event, Node, PULLS, UNDISTURBED, images, plan, registry_with};
use crate::{
    APP, Bench, HOST,
    machine::mib,
    table::{Table, seconds},
};

/// The agent's sweep and containerd's garbage collector have both run by then.
const REST: Duration = Duration::from_secs(35);

pub fn run(bench: &Bench) -> Vec<Table> {
    let (images, port) = (images(), Port::reserve());
    let (steps, registry) = (plan(bench.options.seed, &images), registry_with(&images));
    let runtime = CriNode::start(&bench.sandbox, Release::V2, &std::env::temp_dir(), "");
    let mut node = Node::start(bench, runtime.with_unpacking(bench.nearpull(&registry)), &port);
    let mut agent = node.daemon.setup.start_agent();
    runtime.route(HOST, Some(port.address()), &registry.url());

    let (mut failed, mut unpacked, mut slowest) = (0.0, 0.0, 0.0_f64);
    let steps = &steps[..PULLS - UNDISTURBED];
    for (number, step) in steps.iter().enumerate() {
        step.script(&registry);
        let (name, mut result) = (format!("{HOST}/{APP}:v{}", step.image), Ok(Vec::new()));
        let time = thread::scope(|scope| {
            scope.spawn(|| {
                let Some(event) = &step.event else { return };
                thread::sleep(step.delay);
                suffer(&mut node, &mut agent, event, number % 2 == 0);
            });
            seconds(|| result = runtime.start_pull(&name, None, DEADLINE).wait())
        });
        slowest = slowest.max(time);
        match result {
            Ok(_) => {
                let list = runtime.ctr(&["snapshots", "list"]);
                let mut names = list
                    .lines()
                    .filter_map(|line| line.split(' ').next())
                    .filter(|it| it.starts_with("sha256:"));
                unpacked += f64::from(
                    names.all(|it| runtime.ctr(&["snapshots", "info", it]).contains("nearpull/blob")),
                );
            }
            Err(error) => {
                println!("{name} failed: {}", error.trim());
                failed += 1.0;
            }
        }
        runtime.remove(&name);
    }
    thread::sleep(REST);
    assert!(is_active(&node), "the agent no longer unpacks");

    let left = (runtime.nearpull_leases() + runtime.snapshot_directories().len()) as f64;
    let columns =
        ["Failed", "Unpacked whole", "Slowest, seconds", "Leases and snapshots left", "Agent's MiB at rest"];
    let title = format!("{} pulls, seed {}", steps.len(), bench.options.seed);
    vec![Table::of(
        &title,
        columns,
        &[("with unpacking", [failed, unpacked, slowest, left, mib(agent.memory())])],
    )]
}

/// Half of the kills strike the agent rather than the proxy. An upgrade replaces both.
fn suffer(node: &mut Node, agent: &mut Process, event: &Event, strikes_agent: bool) {
    match event {
        Event::Kill if strikes_agent => {
            agent.kill();
            *agent = node.daemon.setup.start_agent();
        }
        Event::Upgrade => {
            let mut old = std::mem::replace(agent, node.daemon.setup.start_agent());
            node.suffer(event);
            assert!(old.stop().success());
        }
        _ => node.suffer(event),
    }
}

fn is_active(node: &Node) -> bool {
    let setup = &node.daemon.setup;
    let output = setup.program().args(["status", "--json", "--cache-dir"]).arg(setup.cache_dir()).finish();
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["unpacking"]["active"] == true
}

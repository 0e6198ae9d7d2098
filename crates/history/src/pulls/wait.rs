//! What a pod waited for before one of its pulls began.
//!
//! The kubelet does not show its queue. But a pull that waited there begins just as another pod's ends.

use nearpull_admin::{EarlierPull, PodName, PullRecord, PullResult, Queue, Wait};

/// How many seconds the end of one pull and the start of the next may lie apart, either way. The end is polled for.
const SLACK: f64 = 1.0;
/// A binding is known only to the second, so a shorter time in the queue may be none.
const SHORTEST_QUEUE: f64 = 1.0;
const MOST_NAMED: usize = 8;

/// `all` are the node's pulls, oldest first.
pub fn before(pull: &PullRecord, pod: &PodName, all: &[PullRecord]) -> Option<Wait> {
    let earlier = all.iter().filter(|it| it.started < pull.started && it.result != PullResult::Bypassed);
    let (own, others): (Vec<_>, Vec<_>) = earlier.partition(|it| it.pods.contains(pod));
    let from = own.iter().map(|it| it.ended()).fold(*pull.bound.get(pod)?, f64::max).min(pull.started);
    // A pull that no pod waited for is not the kubelet's.
    let others = Vec::from_iter(others.into_iter().filter(|it| !it.pods.is_empty() && it.ended() > from));
    Some(Wait { seconds: pull.started - from, queue: queue(pull, from, &others) })
}

/// Follows the pulls back from `pull` for as long as each began when another ended.
fn queue(pull: &PullRecord, from: f64, others: &[&PullRecord]) -> Option<Queue> {
    let (mut start, mut behind) = (pull.started, Vec::new());
    for other in others.iter().rev() {
        let gap = start - other.ended();
        // Where only its last byte was seen, the runtime may have been unpacking it until then.
        let is_unseen = other.result == PullResult::Complete && !other.has_known_end();
        if start > from && gap >= -SLACK && (gap <= SLACK || is_unseen) && other.result != PullResult::Running
        {
            behind.push((start - other.started.max(from), other));
            start = other.started;
        }
    }
    behind.sort_by(|a, b| b.0.total_cmp(&a.0));
    let name = |(_, it): &(f64, &&PullRecord)| {
        Some(EarlierPull { id: it.id.clone(), image: it.reference(), pod: it.pods.first()?.clone() })
    };
    let next_starts = others.iter().skip(1).map(|it| it.started).chain([pull.started]);
    let seconds = pull.started - start.max(from);
    (seconds >= SHORTEST_QUEUE).then(|| Queue {
        seconds,
        behind: behind.iter().take(MOST_NAMED).filter_map(name).collect(),
        is_serial: others.iter().zip(next_starts).all(|(it, next)| it.ended() - SLACK <= next),
    })
}

#[cfg(test)]
mod tests {
    use nearpull_admin::Step;
    use serde_json::json;

    use super::*;

    fn pod(name: &str) -> PodName {
        format!("shop/{name}").parse().unwrap()
    }

    /// Its pod, `web`, was bound at 100.
    fn wait_for_last(pulls: &[(&str, f64, f64)]) -> (f64, Option<(f64, String, bool)>) {
        let finish: Step = serde_json::from_value(json!({"kind": "runtime"})).unwrap();
        let record = |&(name, started, ended): &(&str, f64, f64)| PullRecord {
            pods: vec![pod(name)],
            bound: [(pod(name), 100.0)].into(),
            seconds: ended - started,
            steps: vec![finish.clone()],
            ..PullRecord::new(
                name.into(),
                "registry.test/app".parse().unwrap(),
                started,
                PullResult::Complete,
            )
        };
        let all = Vec::from_iter(pulls.iter().map(record));
        let wait = before(all.last().unwrap(), &pod("web"), &all).unwrap();
        let names =
            |queue: &Queue| Vec::from_iter(queue.behind.iter().map(|it| it.pod.name.as_str())).join(" ");
        (wait.seconds, wait.queue.map(|it| (it.seconds, names(&it), it.is_serial)))
    }

    #[test]
    fn a_pod_is_behind_the_pulls_that_ran_back_to_back_before_its_own() {
        let pulls =
            [("old", 50.0, 90.0), ("big", 90.0, 115.0), ("small", 115.0, 118.5), ("web", 118.0, 119.0)];
        assert_eq!(wait_for_last(&pulls), (18.0, Some((18.0, "big small".into(), true))));
    }

    #[test]
    fn a_pull_that_ended_well_before_or_ran_beside_it_held_nothing_up() {
        assert_eq!(wait_for_last(&[("big", 95.0, 110.0), ("web", 118.0, 119.0)]), (18.0, None));
        assert_eq!(wait_for_last(&[("big", 95.0, 140.0), ("web", 118.0, 119.0)]), (18.0, None));
    }

    #[test]
    fn a_queue_beside_a_running_pull_is_not_serial() {
        let pulls = [("long", 95.0, 140.0), ("big", 103.0, 118.0), ("web", 118.0, 119.0)];
        assert_eq!(wait_for_last(&pulls), (18.0, Some((15.0, "big".into(), false))));
    }

    #[test]
    fn a_pods_second_image_waits_from_the_end_of_its_first() {
        assert_eq!(wait_for_last(&[("web", 101.0, 116.0), ("web", 118.0, 119.0)]), (2.0, None));
    }
}

//! Whether a node may take pods, and how to say so. Nothing here does I/O.

use std::{fmt::Write, time::Duration};

use humantime::format_duration;
use nearpull_admin::ImageState;
use tokio::time::Instant;

use crate::facts::Facts;
use nearpull_cluster::{
    Deadlines,
    condition::{BYPASSED, Condition},
    node::NodeEvent,
};

/// How many things of a kind a message names, and how much of each. Every watcher of Nodes gets a copy.
const NAMED: usize = 10;
const NAMED_CHARS: usize = 400;

/// Why a node need not be held any longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Warm,
    /// Every image that can arrive has. One whose registry is down, and that no peer or bucket has, cannot.
    Incomplete,
    Bypassed,
    Stalled(Duration),
    TimedOut(Duration),
}

impl Release {
    /// The reason to lift the taint now, if waiting longer would gain nothing.
    pub fn without_waiting(facts: &Facts) -> Option<Self> {
        if facts.host.bypass {
            return Some(Self::Bypassed);
        }
        if !(facts.host.can_warm() && facts.host.mirror_in_place && facts.knows_all_lists()) {
            return None;
        }
        facts.wanted().into_iter().try_fold(Self::Warm, |so_far, image| match facts.state(image) {
            ImageState::Warm => Some(so_far),
            ImageState::Failing(failure)
                if failure.kind.is_permanent() || facts.in_outage.contains(image) =>
            {
                Some(Self::Incomplete)
            }
            _ => None,
        })
    }

    pub fn by_deadline(facts: &Facts, deadlines: Deadlines, since: Instant, now: Instant) -> Option<Self> {
        let progressed = facts.progressed.map_or(since, |progressed| progressed.max(since));
        if now - since >= deadlines.total {
            Some(Self::TimedOut(deadlines.total))
        } else {
            (now - progressed >= deadlines.stall).then_some(Self::Stalled(deadlines.stall))
        }
    }

    pub fn event(self, summary: &str) -> NodeEvent {
        let (warning, reason, why) = match self {
            Self::Warm => (false, "NearpullWarm", "the node is warm".into()),
            Self::Bypassed => (false, "NearpullBypassed", "nearpull is bypassed".into()),
            Self::Incomplete => (true, "NearpullIncomplete", "the remaining images cannot arrive".into()),
            Self::Stalled(limit) => {
                (true, "NearpullStalled", format!("no progress for {}", format_duration(limit)))
            }
            Self::TimedOut(limit) => {
                (true, "NearpullTimedOut", format!("not warm after {}", format_duration(limit)))
            }
        };
        NodeEvent { warning, reason, message: format!("Lifted the taint: {why}. {summary}") }
    }
}

/// The condition that the node should show.
pub fn condition(facts: &Facts, released: bool) -> Condition {
    let wanted = facts.wanted();
    let (mut waiting, mut failing) = (Vec::new(), Vec::new());
    for image in &wanted {
        match facts.state(image) {
            ImageState::Warm => {}
            ImageState::Warming => waiting.push(image.to_string()),
            ImageState::Failing(failure) => failing.push(format!("{image} ({failure})")),
        }
    }
    let unread =
        facts.lists.iter().filter(|(_, lists)| lists.is_none()).map(|(namespace, _)| namespace.clone());
    let mut summary =
        format!("{} of {} images warm.", wanted.len() - waiting.len() - failing.len(), wanted.len());
    name(&mut summary, "Failing", &failing);
    name(&mut summary, "Waiting", &waiting);
    name(&mut summary, "Namespaces not read", &Vec::from_iter(unread));
    name(&mut summary, "Problems", &Vec::from_iter(facts.problems().cloned()));

    // A changed list does not make a working node unready: a controller that taints on this would close them all.
    let was_ready =
        facts.node.as_ref().and_then(|node| node.condition.as_ref()).is_some_and(|it| it.ready == Some(true));
    let (ready, reason) = if facts.host.bypass {
        (true, BYPASSED)
    } else if facts.host.proxy.is_none() {
        (false, "NotServing")
    } else if !facts.host.mirror_in_place {
        (false, "MirrorNotConfigured")
    } else if facts.host.mirror_ignored {
        (released || was_ready, "MirrorIgnored")
    } else if !failing.is_empty() {
        (released || was_ready, "ImagesFailing")
    } else if Release::without_waiting(facts).is_none() {
        (released || was_ready, "Warming")
    } else {
        (true, "Warm")
    };
    let whole =
        facts.own_lists().filter(|list| list.images.iter().all(|it| *facts.state(it) == ImageState::Warm));
    Condition {
        ready: Some(ready),
        reason: reason.into(),
        summary,
        warm_lists: whole.map(|list| list.revision()).collect(),
    }
}

fn name(summary: &mut String, heading: &str, items: &[String]) {
    if items.is_empty() {
        return;
    }
    let tidy = |item: &String| -> String {
        item.chars().take(NAMED_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
    };
    let mut named: Vec<_> = items.iter().take(NAMED).map(tidy).collect();
    named.extend((items.len() > NAMED).then(|| format!("{} more", items.len() - NAMED)));
    let _ = write!(summary, " {heading}: {}.", named.join(", "));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_puts_off_the_short_deadline_but_not_the_long_one() {
        let (start, deadlines) = (Instant::now(), Deadlines::default());
        let at = |minute: u64| start + Duration::from_secs(60 * minute);
        let release = |progressed: Option<u64>, now| {
            let facts = Facts { progressed: progressed.map(at), ..Facts::default() };
            Release::by_deadline(&facts, deadlines, at(10), at(now))
        };
        assert_eq!(release(None, 11), None);
        assert_eq!(release(Some(1), 11), None, "progress before the wait began");
        assert_eq!(release(None, 12), Some(Release::Stalled(deadlines.stall)));
        assert_eq!(release(Some(23), 24), None);
        assert_eq!(release(Some(25), 25), Some(Release::TimedOut(deadlines.total)));
    }

    #[test]
    fn a_message_stays_short_and_on_one_line() {
        let mut summary = String::new();
        name(&mut summary, "Failing", &vec!["\u{1b}[2J\né".repeat(10_000); 500]);
        assert!(summary.len() < 8192 && !summary.contains(char::is_control));
        assert!(summary.ends_with(", 490 more."));
    }
}

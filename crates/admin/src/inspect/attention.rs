//! Why a node needs an operator's attention.

use serde::{Deserialize, Serialize};

use crate::{DeclineReason, ImageState, Status, UnpackReadiness};

/// In seconds. A new proxy hears from the agent within this time.
const AGENT_WAIT: u64 = 30;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attention {
    pub reason: Reason,
    pub detail: String,
}

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NoPod,
    NoAnswer,
    NotInPath,
    Bypassed,
    UnpackingDeclined,
    CutOffFromPeers,
    AnotherVersion,
    NotWarm,
    /// One that a later version has.
    #[serde(other)]
    Other,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoPod => "no pod",
            Self::NoAnswer => "no answer",
            Self::NotInPath => "not in the path",
            Self::Bypassed => "bypassed",
            Self::UnpackingDeclined => "unpacking declined",
            Self::CutOffFromPeers => "cut off from peers",
            Self::AnotherVersion => "another version",
            Self::NotWarm => "not warm",
            Self::Other => "other",
        }
    }

    pub fn because(self, detail: impl ToString) -> Attention {
        Attention { reason: self, detail: detail.to_string() }
    }
}

impl Status {
    /// What is wrong on this node at `now`, as far as the node itself can tell.
    pub fn attention(&self, now: u64) -> Vec<Attention> {
        // While the off switch is on, the rest is expected.
        if self.bypass {
            return vec![Reason::Bypassed.because("the off switch is on")];
        }
        let details = [
            (Reason::NotInPath, self.why_not_in_path(now)),
            (Reason::Bypassed, self.why_bypassed()),
            (Reason::UnpackingDeclined, self.why_not_unpacking()),
            (Reason::CutOffFromPeers, self.why_cut_off()),
            (Reason::NotWarm, self.why_not_warm()),
        ];
        details.into_iter().filter_map(|(reason, detail)| Some(reason.because(detail?))).collect()
    }

    fn why_not_in_path(&self, now: u64) -> Option<String> {
        let Some(agent) = &self.agent else {
            return (now.saturating_sub(self.started) > AGENT_WAIT)
                .then(|| "its agent has not reported".into());
        };
        let what = match (agent.mirror_ignored, agent.mirror_in_place) {
            (true, _) => "the runtime ignores its mirrors",
            (false, false) => "nearpull is not the runtime's mirror",
            (false, true) => return None,
        };
        Some(agent.problems.first().map_or(what.into(), |problem| format!("{what}: {problem}")))
    }

    fn why_bypassed(&self) -> Option<String> {
        let stepped_aside =
            self.registries.iter().find_map(|it| Some((&it.name, it.stepped_aside.as_ref()?)));
        let stepped_aside = stepped_aside.map(|(registry, why)| format!("; {registry}: {why}"));
        (self.pulls.hour.bypassed > 0).then(|| {
            format!("in the last hour, images arrived without nearpull{}", stepped_aside.unwrap_or_default())
        })
    }

    fn why_not_unpacking(&self) -> Option<String> {
        let unpacking = self.unpacking.as_ref()?;
        match &unpacking.readiness {
            Some(UnpackReadiness::Unable { problem, .. }) => return Some(problem.clone()),
            _ if !unpacking.active => return Some("no agent is unpacking".into()),
            _ => {}
        }
        // Pulls by other clients, and those that the kubelet gave up, say nothing about this node.
        let last = unpacking.recent.iter().rfind(|record| {
            let reason = record.declined.as_ref().map(|declined| declined.reason);
            !matches!(reason, Some(DeclineReason::OtherClient | DeclineReason::Cancelled))
        })?;
        Some(format!("the last image, {}: {}", last.image, last.declined.as_ref()?))
    }

    fn why_cut_off(&self) -> Option<String> {
        let members = &self.peers.as_ref()?.members;
        let problem = members.iter().find_map(|peer| peer.problem.as_ref())?;
        members.iter().all(|peer| !peer.up).then(|| format!("it reaches none of its peers: {problem}"))
    }

    fn why_not_warm(&self) -> Option<String> {
        self.agent.as_ref()?.images.iter().find_map(|listed| match &listed.state {
            ImageState::Failing(failure) => Some(format!("{}: {failure}", listed.image)),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use nearpull_oci::Digest;

    use super::*;
    use crate::{AgentReport, Peer, Peers, UnpackRecord, Unpacking};

    fn reasons(change: impl FnOnce(&mut Status)) -> Vec<Reason> {
        let agent = AgentReport { mirror_in_place: true, ..Default::default() };
        let mut status = Status { agent: Some(agent), ..Default::default() };
        change(&mut status);
        status.attention(1000).iter().map(|it| it.reason).collect()
    }

    fn unpacked(declined: &[Option<DeclineReason>]) -> Option<Unpacking> {
        let record = |reason: &Option<DeclineReason>| UnpackRecord {
            image: "registry.test/app".parse().unwrap(),
            manifest: Digest::sha256(b""),
            seconds: 1.0,
            work: Default::default(),
            declined: reason.map(|reason| reason.because("why")),
        };
        Some(Unpacking { active: true, recent: declined.iter().map(record).collect(), ..Default::default() })
    }

    fn peers(up: &[bool]) -> Option<Peers> {
        let peer = |&up: &bool| Peer {
            address: ([192, 0, 2, 1], 7440).into(),
            up,
            problem: (!up).then(|| "silent".into()),
        };
        Some(Peers { members: up.iter().map(peer).collect(), ..Default::default() })
    }

    #[test]
    fn a_missing_agent_counts_only_once_the_proxy_has_run_for_a_while() {
        assert_eq!(reasons(|it| (it.agent, it.started) = (None, 990)), []);
        assert_eq!(reasons(|it| it.agent = None), [Reason::NotInPath]);
        assert_eq!(reasons(|it| it.agent.as_mut().unwrap().mirror_ignored = true), [Reason::NotInPath]);
    }

    #[test]
    fn the_off_switch_explains_everything_else() {
        assert_eq!(reasons(|it| (it.agent, it.bypass) = (None, true)), [Reason::Bypassed]);
        assert_eq!(reasons(|it| it.pulls.hour.bypassed = 1), [Reason::Bypassed]);
        assert_eq!(reasons(|it| it.pulls.day.bypassed = 1), []);
    }

    #[test]
    fn only_the_kubelets_last_image_says_whether_unpacking_works() {
        let (disk, other) = (Some(DeclineReason::Disk), Some(DeclineReason::OtherClient));
        assert_eq!(reasons(|it| it.unpacking = unpacked(&[disk, None, other])), []);
        assert_eq!(reasons(|it| it.unpacking = unpacked(&[None, disk, other])), [Reason::UnpackingDeclined]);
    }

    #[test]
    fn a_node_is_cut_off_only_if_it_has_peers_and_reaches_none() {
        assert_eq!(reasons(|it| it.peers = peers(&[])), []);
        assert_eq!(reasons(|it| it.peers = peers(&[false, true])), []);
        assert_eq!(reasons(|it| it.peers = peers(&[false, false])), [Reason::CutOffFromPeers]);
    }
}

//! The logins that a registry has accepted for one repository, in a form that can be stored and shared.
//!
//! A verifier is a salted, slow hash. The nodes of a cluster settle on one salt for each repository, the least that
//! they have heard of, so that checking a login takes one hash and a login has one entry.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use nearpull_oci::Digest;
use serde::{Deserialize, Serialize};

/// How long an accepted login opens kept images.
pub const LOGIN_LASTS: Duration = Duration::from_secs(7 * 24 * 3600);
/// How old the bucket's date of an acceptance may be before it is written again.
pub const RENEW_LOGIN_AFTER: Duration = Duration::from_secs(3600);
const MOST_SALTS: usize = 4;

/// Whom an entry is about.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verifier {
    /// The nodes' own credentials, whatever they are at the time.
    Node,
    Login {
        salt: Digest,
        hash: Digest,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    verifier: Verifier,
    accepted: Option<SystemTime>,
    refused: Option<SystemTime>,
    /// The registry's last answer to this node itself. It is never relayed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    accepted_here: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Verifiers(Vec<Entry>);

fn is_within(time: Duration, at: Option<SystemTime>, now: SystemTime) -> bool {
    at.and_then(|at| now.duration_since(at).ok()).is_some_and(|age| age < time)
}

impl Entry {
    fn salt(&self) -> Option<&Digest> {
        if let Verifier::Login { salt, .. } = &self.verifier { Some(salt) } else { None }
    }

    /// Its class, and how many of that are kept. A flood of wrong logins thus pushes out only other wrong ones.
    fn quota(&self) -> (usize, usize) {
        match (self.accepted, self.accepted_here) {
            (None, _) => (0, 8),
            (Some(_), Some(false)) => (1, 16),
            (Some(_), _) => (2, 32),
        }
    }
}

impl Verifiers {
    /// The least first.
    pub fn salts(&self) -> Vec<Digest> {
        Vec::from_iter(BTreeSet::from_iter(self.0.iter().filter_map(Entry::salt).cloned()))
    }

    /// Whether the repository is known to have needed a login.
    pub fn has_accepted_any(&self) -> bool {
        self.0.iter().any(|entry| entry.accepted.is_some())
    }

    /// Whether a login opens kept images, given its verifier under each salt. `None` if nothing is known of it.
    pub fn opens(&self, login: &[Verifier], now: SystemTime) -> Option<bool> {
        let entries = Vec::from_iter(self.0.iter().filter(|entry| login.contains(&entry.verifier)));
        let accepted = entries.iter().map(|entry| entry.accepted).max()?;
        let is_refused = entries.iter().any(|it| it.accepted_here == Some(false) || it.refused >= accepted);
        Some(!is_refused && is_within(LOGIN_LASTS, accepted, now))
    }

    /// The registry has just answered this node. The login gets an entry under the first of its verifiers.
    pub fn note(&mut self, login: &[Verifier], is_accepted: bool, now: SystemTime) {
        login.iter().take(1).for_each(|verifier| _ = self.entry(verifier));
        for entry in self.0.iter_mut().filter(|entry| login.contains(&entry.verifier)) {
            *(if is_accepted { &mut entry.accepted } else { &mut entry.refused }) = Some(now);
            entry.accepted_here = Some(is_accepted);
        }
        self.trim(now);
    }

    /// Adds what a peer or the bucket has. An acceptance that is dated in the future counts for nothing.
    pub fn merge(&mut self, heard: &Self, now: SystemTime) {
        for new in heard.0.iter().take(64) {
            let entry = self.entry(&new.verifier);
            entry.accepted = entry.accepted.max(new.accepted.filter(|at| *at <= now));
            entry.refused = entry.refused.max(new.refused.min(Some(now)));
        }
        self.trim(now);
    }

    /// A login that never worked may be a mistyped password, and stays on this node.
    pub fn to_relay(&self) -> Self {
        let entries = self.0.iter().filter(|entry| entry.accepted.is_some());
        Self(entries.map(|entry| Entry { accepted_here: None, ..entry.clone() }).collect())
    }

    /// Whether `other` has nothing that is worth writing beside this.
    pub fn covers(&self, other: &Self) -> bool {
        let says_as_much = |old: &Entry, new: &Entry| {
            old.verifier == new.verifier
                && (old.accepted > old.refused) == (new.accepted > new.refused)
                && old.accepted.and_then(|at| at.checked_add(RENEW_LOGIN_AFTER)) > new.accepted
        };
        other.0.iter().all(|new| self.0.iter().any(|old| says_as_much(old, new)))
    }

    fn entry(&mut self, verifier: &Verifier) -> &mut Entry {
        let index = self.0.iter().position(|entry| entry.verifier == *verifier).unwrap_or_else(|| {
            let verifier = verifier.clone();
            self.0.push(Entry { verifier, accepted: None, refused: None, accepted_here: None });
            self.0.len() - 1
        });
        &mut self.0[index]
    }

    fn trim(&mut self, now: SystemTime) {
        // A refusal outlasts a clock that is set back.
        self.0
            .retain(|it| it.refused > Some(now) || is_within(LOGIN_LASTS, it.accepted.max(it.refused), now));
        self.0.sort_by_key(|entry| Reverse(entry.accepted.max(entry.refused)));
        let (first_too_many, mut counts) = (self.salts().into_iter().nth(MOST_SALTS), [0; 3]);
        self.0.retain(|entry| {
            let (class, most) = entry.quota();
            let has_spare_salt =
                entry.salt().zip(first_too_many.as_ref()).is_some_and(|(own, cut)| own >= cut);
            if has_spare_salt && entry.accepted_here.is_none() {
                return false;
            }
            counts[class] += 1;
            counts[class] <= most
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn login(salt: u8, login: u8) -> Verifier {
        Verifier::Login { salt: Digest::sha256(&[salt]), hash: Digest::sha256(&[salt, login]) }
    }

    fn noted(verifier: Verifier, is_accepted: bool, time: u64) -> Verifiers {
        let mut list = Verifiers::default();
        list.note(&[verifier], is_accepted, at(time));
        list
    }

    #[test]
    fn a_login_opens_for_seven_days_and_no_other_does() {
        let (list, week) = (noted(login(0, 1), true, 10), LOGIN_LASTS.as_secs());
        let opens = |time| list.opens(&[login(0, 1)], at(time));
        assert_eq!([9, 10, week + 9, week + 10].map(opens), [false, true, true, false].map(Some));
        assert_eq!(list.opens(&[login(0, 2), Verifier::Node], at(10)), None);
    }

    #[test]
    fn only_the_registry_lifts_this_nodes_own_refusal() {
        let (mut list, both) = (noted(login(0, 1), false, 10), [login(0, 1), login(1, 1)]);
        for salt in [0, 1] {
            list.merge(&noted(login(salt, 1), true, 20).to_relay(), at(30));
        }
        assert_eq!(list.opens(&both, at(30)), Some(false));
        list.note(&both, true, at(40));
        assert_eq!(list.opens(&both, at(40)), Some(true));
    }

    #[test]
    fn a_peers_later_refusal_counts_and_its_future_acceptance_does_not() {
        let mut list = noted(login(0, 1), true, 10);
        let mut peer = list.clone();
        peer.note(&[login(0, 1)], false, at(20));
        assert!(!list.covers(&peer));
        list.merge(&peer.to_relay(), at(30));
        list.merge(&noted(login(0, 1), true, 99).to_relay(), at(30));
        assert_eq!(list.opens(&[login(0, 1)], at(100)), Some(false));
    }

    #[test]
    fn floods_of_wrong_logins_and_of_salts_push_out_nothing_that_matters() {
        let mut list = noted(login(0, 1), true, 10);
        list.note(&[login(0, 2)], true, at(10));
        list.note(&[login(0, 2)], false, at(11));
        for other in 3..=255 {
            list.note(&[login(0, other)], false, at(20));
            list.merge(&noted(login(other, 2), true, 20).to_relay(), at(20));
        }
        assert_eq!([1, 2].map(|it| list.opens(&[login(0, it)], at(30))), [Some(true), Some(false)]);
        assert!(list.salts().len() <= MOST_SALTS + 1 && list.0.len() < 16);
        assert_eq!(list.to_relay().opens(&[login(0, 255)], at(30)), None);
    }
}

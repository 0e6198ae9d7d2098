//! The rules of authorization, as functions of what is on record. No I/O.

use nearpull_store::SeenBy;

/// What is on record about one caller, repository and object.
#[derive(Debug, Clone, Copy, Default)]
pub struct Known {
    /// Absent unless the object was in a public repository when the registry last answered.
    pub public: Option<Publicity>,
    /// The registry has lately accepted the caller's credential for it.
    pub credential: bool,
    /// The caller may use the node's identity, and the registry has lately accepted that.
    pub node: bool,
    pub link: Option<Link>,
    /// A check of this repository has just gone unanswered.
    pub is_in_outage: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Publicity {
    /// A manifest has shown it within `public_ttl`.
    Fresh,
    /// It was shown longer ago, or for this object alone.
    Lapsed,
    /// 0.1.0 noted it, perhaps after a gateway's page.
    Unproven,
}

/// The registry has had the object in this repository. A digest alone is not permission.
#[derive(Debug, Clone, Copy)]
pub struct Link {
    /// Absent where 0.1.0 noted it.
    pub seen_by: Option<SeenBy>,
    /// The registry has shown it within `public_ttl`.
    pub is_fresh: bool,
    /// A registry may block one manifest by policy, so a manifest's link must be fresh. A blob's need not be.
    pub must_be_fresh: bool,
    pub is_second_hand: bool,
    pub size: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Allow,
    /// Ask the registry, and allow if it does not answer.
    Recheck,
    /// Only the registry's yes will do.
    Ask,
}

pub fn for_caller(known: &Known, challenge_first: bool) -> Decision {
    let Some(link) = known.link else { return Decision::Ask };
    let is_current = link.is_fresh || !link.must_be_fresh;
    let is_open_to_all = match known.public {
        Some(Publicity::Fresh) => is_current,
        Some(Publicity::Lapsed | Publicity::Unproven) => link.is_fresh,
        None => false,
    };
    // What was shown to an identity says nothing about callers who lack it.
    let is_allowed = match link.seen_by {
        Some(SeenBy::Anyone) => is_open_to_all || (is_current && (known.credential || known.node)),
        Some(SeenBy::Credential) => is_current && (known.credential || known.node),
        Some(SeenBy::Node) => is_current && known.node,
        None => false,
    };
    match in_outage(known, challenge_first) {
        _ if is_allowed => Decision::Allow,
        Decision::Allow if known.is_in_outage => Decision::Allow,
        Decision::Allow => Decision::Recheck,
        _ => Decision::Ask,
    }
}

/// While the registry says nothing, what was public stays readable.
pub fn in_outage(known: &Known, challenge_first: bool) -> Decision {
    let was_open_to_all = known.link.is_some_and(|link| match link.seen_by {
        Some(SeenBy::Anyone) | None => true,
        // With `challenge_first`, public images are fetched with callers' credentials too.
        Some(SeenBy::Credential) => challenge_first,
        Some(SeenBy::Node) => false,
    });
    if known.public.is_some() && was_open_to_all { Decision::Allow } else { Decision::Ask }
}

/// A peer authorizes its own callers, so all that matters is whether private images may leave this node.
pub fn for_peer(known: &Known, shares_private: bool) -> Decision {
    let is_public = known.public.is_some_and(|public| public != Publicity::Unproven)
        && known.link.is_some_and(|link| link.seen_by == Some(SeenBy::Anyone));
    if shares_private || is_public { Decision::Allow } else { Decision::Ask }
}

#[cfg(test)]
mod tests {
    use super::{Decision::*, Publicity::*, *};

    fn blob(seen_by: Option<SeenBy>) -> Option<Link> {
        Some(Link { seen_by, is_fresh: false, must_be_fresh: false, is_second_hand: false, size: None })
    }

    fn public(public: Publicity, link: Option<Link>) -> Known {
        Known { public: Some(public), link, ..Known::default() }
    }

    #[test]
    fn a_digest_alone_is_not_permission() {
        let all = Known { credential: true, node: true, is_in_outage: true, ..public(Fresh, None) };
        assert_eq!([for_caller(&all, true), in_outage(&all, true), for_peer(&all, false)], [Ask; 3]);
    }

    #[test]
    fn a_link_alone_is_not_permission() {
        let known = Known { link: blob(Some(SeenBy::Anyone)), is_in_outage: true, ..Known::default() };
        assert_eq!([for_caller(&known, true), in_outage(&known, true), for_peer(&known, false)], [Ask; 3]);
    }

    #[test]
    fn public_content_is_rechecked_once_it_has_lapsed_and_outlasts_an_outage() {
        let link = blob(Some(SeenBy::Anyone));
        assert_eq!(for_caller(&public(Fresh, link), false), Allow);
        assert_eq!(for_caller(&public(Lapsed, link), false), Recheck);
        assert_eq!(for_caller(&Known { is_in_outage: true, ..public(Lapsed, link) }, false), Allow);
    }

    #[test]
    fn what_an_identity_was_shown_stays_closed_to_those_who_lack_it() {
        for seen_by in [SeenBy::Node, SeenBy::Credential] {
            let known = Known { is_in_outage: true, ..public(Fresh, blob(Some(seen_by))) };
            assert_eq!(
                [for_caller(&known, false), in_outage(&known, false), for_peer(&known, false)],
                [Ask; 3]
            );
            assert_eq!(for_caller(&Known { node: true, ..known }, false), Allow);
        }
        let by_node = Known { credential: true, link: blob(Some(SeenBy::Node)), ..Known::default() };
        assert_eq!(for_caller(&by_node, false), Ask);
    }

    #[test]
    fn an_old_manifest_is_rechecked_though_its_repository_is_fresh() {
        let old = blob(Some(SeenBy::Anyone)).map(|link| Link { must_be_fresh: true, ..link });
        assert_eq!(for_caller(&public(Fresh, old), false), Recheck);
        assert_eq!(for_caller(&Known { credential: true, link: old, ..Known::default() }, false), Ask);
    }

    #[test]
    fn the_first_releases_notes_count_only_in_an_outage() {
        for known in [public(Unproven, blob(Some(SeenBy::Anyone))), public(Fresh, blob(None))] {
            assert_eq!(
                [for_caller(&known, false), in_outage(&known, false), for_peer(&known, false)],
                [Recheck, Allow, Ask]
            );
        }
    }
}

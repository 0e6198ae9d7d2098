use std::time::Duration;

use nearpull_oci::Digest;
use nearpull_store::SeenBy::{Anyone, Credential, Node};

use super::*;

const OUTAGE: Case = Case { cause: Cause::Outage, is_kept: false, challenge_first: false, private: None };
const DELETED: Case = Case { cause: Cause::Missing, is_kept: true, ..OUTAGE };

fn at(second: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(second)
}

fn manifest() -> Topic {
    Topic::Manifest(Digest::sha256(b"manifest"))
}

fn tag() -> Topic {
    Topic::Tag { tag: "v1".parse().unwrap(), accept: 15 }
}

fn means(content: &str) -> Said {
    Said::Means { digest: Digest::sha256(content.as_bytes()), media_type: "a/b".into(), size: 1 }
}

fn own(topic: Topic, said: Said, to: SeenBy, second: u64) -> Statement {
    let name = "registry.example/app".parse().unwrap();
    Statement { name, topic, said, to, at: at(second), is_second_hand: false }
}

fn heard(topic: Topic, said: Said, to: SeenBy, second: u64) -> Statement {
    Statement { is_second_hand: true, ..own(topic, said, to, second) }
}

/// A peer's word, from second 10, that a public repository has the manifest; and `more`.
fn public_and(more: impl IntoIterator<Item = Statement>) -> Vec<Statement> {
    [Topic::Repository, manifest()]
        .map(|topic| heard(topic, Said::Yes, Anyone, 10))
        .into_iter()
        .chain(more)
        .collect()
}

fn serves(statements: &[Statement], case: Case) -> bool {
    for_object(statements, &manifest(), case).is_some()
}

#[test]
fn an_outage_needs_word_of_both_the_repository_and_the_object() {
    let both = public_and([]);
    assert!(serves(&both, OUTAGE) && !serves(&both[..1], OUTAGE) && !serves(&both[1..], OUTAGE));
    for cause in [Cause::Missing, Cause::Unauthorized] {
        assert!(!serves(&both, Case { cause, ..OUTAGE }) && serves(&both[1..], Case { cause, ..DELETED }));
    }
}

#[test]
fn a_first_hand_denial_outranks_second_hand_word_of_any_date_until_the_registry_confirms_again() {
    for (topic, said) in
        [(Topic::Repository, Said::Refused), (manifest(), Said::Refused), (manifest(), Said::Missing)]
    {
        let with = |statement| serves(&public_and([statement]), OUTAGE);
        assert!(!with(own(topic.clone(), said.clone(), Anyone, 5)));
        assert!(with(heard(topic.clone(), said.clone(), Anyone, 5)));
        assert!(!with(heard(topic.clone(), said.clone(), Anyone, 15)));
        let again = [own(topic.clone(), said, Anyone, 5), own(topic, Said::Yes, Anyone, 6)];
        assert!(serves(&public_and(again), OUTAGE));
    }
}

#[test]
fn a_kept_image_outlasts_a_deletion_but_not_a_block() {
    let closed = own(Topic::Repository, Said::Refused, Anyone, 20);
    assert!(serves(&public_and([closed, own(manifest(), Said::Missing, Anyone, 20)]), DELETED));
    for to in [Anyone, Credential] {
        let blocked = public_and([heard(manifest(), Said::Refused, to, 20)]);
        assert!(!serves(&blocked, DELETED));
        assert!(!serves(&blocked, Case { cause: Cause::Outage, private: Some(Node), ..DELETED }));
    }
}

#[test]
fn private_content_opens_only_if_kept_and_only_as_far_as_the_callers_identity_reaches() {
    let shown_to = |to| [heard(Topic::Repository, Said::Yes, Anyone, 10), own(manifest(), Said::Yes, to, 10)];
    for to in [Credential, Node] {
        assert!(!serves(&shown_to(to), DELETED));
        assert!(!serves(&shown_to(to), Case { private: Some(Node), ..OUTAGE }));
        assert!(serves(&shown_to(to), Case { private: Some(Node), ..DELETED }));
        assert_eq!(serves(&shown_to(to), Case { private: Some(Credential), ..DELETED }), to == Credential);
    }
}

#[test]
fn the_newest_meaning_of_a_tag_comes_first_and_only_the_nodes_own_after_it() {
    let statements = [
        own(tag(), means("own"), Anyone, 10),
        heard(tag(), means("newest"), Anyone, 30),
        heard(tag(), means("between"), Anyone, 20),
    ];
    let meanings = |cause, is_kept| -> Vec<Said> {
        for_tag(&statements, &tag(), cause, is_kept).into_iter().map(|it| it.said.clone()).collect()
    };
    assert_eq!(meanings(Cause::Outage, false), [means("newest"), means("own")]);
    assert_eq!(meanings(Cause::Missing, true), [means("newest"), means("own")]);
    assert_eq!(meanings(Cause::Missing, false), []);
}

#[test]
fn a_404_to_an_anonymous_request_does_not_delete_a_private_image() {
    let count = |shown, missing, second| {
        let statements =
            [own(manifest(), Said::Yes, shown, 10), own(manifest(), Said::Missing, missing, second)];
        deletions(&statements, &manifest()).count()
    };
    assert_eq!([count(Anyone, Anyone, 20), count(Credential, Credential, 20)], [1, 1]);
    assert_eq!([count(Credential, Anyone, 20), count(Anyone, Anyone, 5)], [0, 0]);
}

#[test]
fn a_statement_from_the_future_about_something_else_or_at_third_hand_counts_for_nothing() {
    let good = own(tag(), means("manifest"), Anyone, 10);
    let admits =
        |statement: &Statement, is_kept| is_admissible(statement, &good.name, &tag(), is_kept, at(10));
    assert!(admits(&good, false));
    for bad in [
        Statement { at: at(11), ..good.clone() },
        Statement { name: "registry.example/other".parse().unwrap(), ..good.clone() },
        Statement { said: Said::Yes, ..good.clone() },
        own(manifest(), Said::Yes, Anyone, 10),
        own(Topic::Repository, Said::Yes, Credential, 10),
    ] {
        assert!(!admits(&bad, true), "{bad:?}");
    }
    let relayed = Statement { is_second_hand: true, ..good.clone() };
    assert!(!admits(&relayed, false) && admits(&relayed, true));
}

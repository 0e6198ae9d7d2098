use std::time::UNIX_EPOCH;

use nearpull_oci::{Digest, Name};

use super::*;
use crate::{
    Status::{Missing, Present, Refused, ServesBlobs},
    Visibility::{Anyone, Credential, Node},
    is_admissible, may_relay,
};

const NOW: u64 = 1000;
const FRESH: u64 = 990;
const OLD: u64 = 100;
const REPOSITORY: RecordKey = RecordKey::Repository;
const PLAIN: Settings = Settings {
    public_ttl: Duration::from_secs(300),
    credential_ttl: Duration::from_secs(60),
    challenge_first: false,
    is_kept: false,
    keeps_private: false,
    shares_private_with_peers: false,
};
const KEPT: Settings = Settings { is_kept: true, ..PLAIN };
const KEPT_PRIVATE: Settings = Settings { keeps_private: true, ..KEPT };
const POD: Caller = Caller { role: Role::Other, credential: None, node: None, is_verified: false };
const RUNTIME: Caller = Caller { role: Role::Local, ..POD };
/// The order of the words that [`verdicts`] returns.
const HEALTHS: [Health; 6] = [
    Health::Up,
    Health::Silent(Silence::Recent),
    Health::Silent(Silence::Brief),
    Health::Down,
    Health::Missing,
    Health::Unauthorized,
];
const CLOSED: &str = "ask ask ask deny deny deny";

fn time(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(seconds)
}

fn name() -> Name {
    "registry.example/app".parse().unwrap()
}

fn manifest() -> RecordKey {
    RecordKey::Manifest(Digest::sha256(b"manifest"))
}

fn blob() -> RecordKey {
    RecordKey::Blob(Digest::sha256(b"blob"))
}

fn tag() -> RecordKey {
    RecordKey::Tag { tag: "v1".parse().unwrap(), accept: 0 }
}

fn resolves_to(content: &str) -> Status {
    Status::ResolvesTo { digest: Digest::sha256(content.as_bytes()), media_type: "a/b".into(), size: 1 }
}

fn own(key: RecordKey, status: Status, visibility: Visibility, at: u64) -> Record {
    Record::own(&name(), key, status, visibility, time(at))
}

fn relayed(key: RecordKey, status: Status, visibility: Visibility, at: u64) -> Record {
    Record { is_relayed: true, ..own(key, status, visibility, at) }
}

fn public(at: u64) -> Record {
    own(REPOSITORY, Present, Anyone, at)
}

fn accepted(at: u64) -> Option<Login> {
    Some(Login { accepted: Some(time(at)) })
}

/// The decision on the key of the first record, for each of [`HEALTHS`].
fn verdicts(caller: Caller, records: &[Record], settings: Settings) -> String {
    let word = |health| match decide((&caller, &records[0].key), records, health, &settings, time(NOW)) {
        Decision::Allow(_) => "allow",
        Decision::Stale { .. } => "stale",
        Decision::Ask => "ask",
        Decision::Deny => "deny",
    };
    HEALTHS.map(word).join(" ")
}

#[test]
fn public_content_is_served_for_public_ttl_and_throughout_an_outage() {
    let of = |key, link_at, public_at| {
        verdicts(POD, &[own(key, Present, Anyone, link_at), public(public_at)], PLAIN)
    };
    assert_eq!(of(manifest(), FRESH, FRESH), "allow allow allow allow deny deny");
    assert_eq!(of(blob(), OLD, FRESH), "allow allow allow allow deny deny");
    assert_eq!(of(manifest(), OLD, FRESH), "ask allow allow allow deny deny");
    assert_eq!(of(blob(), OLD, OLD), "ask allow allow allow deny deny");
    assert_eq!(of(blob(), NOW + 1, NOW + 1), "ask allow allow allow deny deny");
}

#[test]
fn a_digest_alone_is_not_permission() {
    let caller = Caller { credential: accepted(FRESH), node: accepted(FRESH), ..RUNTIME };
    let records = [public(FRESH), own(manifest(), Present, Anyone, FRESH)];
    for health in HEALTHS {
        let decision = decide((&caller, &blob()), &records, health, &KEPT_PRIVATE, time(NOW));
        assert!(matches!(decision, Decision::Ask | Decision::Deny), "{health:?}");
    }
}

#[test]
fn a_public_blob_opens_only_itself() {
    let serves_blobs = own(REPOSITORY, ServesBlobs, Anyone, FRESH);
    let of = |at| verdicts(POD, &[own(blob(), Present, Anyone, at), serves_blobs.clone()], PLAIN);
    assert_eq!(of(FRESH), "allow allow allow allow deny deny");
    assert_eq!(of(FRESH - 1), CLOSED);
    assert!(!may_relay(&serves_blobs, true));
}

#[test]
fn private_content_needs_an_identity_that_was_accepted_within_credential_ttl() {
    let of = |caller, visibility| {
        verdicts(caller, &[own(blob(), Present, visibility, FRESH), public(FRESH)], PLAIN)
    };
    let (login, node) =
        (Caller { credential: accepted(FRESH), ..POD }, Caller { node: accepted(FRESH), ..POD });
    for (caller, visibility) in [(login, Credential), (node, Credential), (node, Node)] {
        assert_eq!(of(caller, visibility), "allow ask ask deny deny deny");
    }
    let lapsed = Caller { credential: accepted(NOW - 60), ..POD };
    for (caller, visibility) in [(POD, Credential), (POD, Node), (login, Node), (lapsed, Credential)] {
        assert_eq!(of(caller, visibility), CLOSED);
    }
}

#[test]
fn with_challenge_first_what_a_login_read_in_a_public_repository_lasts_through_an_outage() {
    let settings = Settings { challenge_first: true, ..PLAIN };
    let link = own(blob(), Present, Credential, OLD);
    assert_eq!(verdicts(POD, &[link.clone(), public(OLD)], settings), "ask allow allow allow deny deny");
    assert_eq!(verdicts(POD, &[link], settings), CLOSED);
}

#[test]
fn relayed_records_count_only_after_the_registry_has_been_waited_for() {
    let records = [relayed(manifest(), Present, Anyone, FRESH), relayed(REPOSITORY, Present, Anyone, FRESH)];
    assert_eq!(verdicts(POD, &records, PLAIN), "ask ask stale stale deny deny");
    assert_eq!(verdicts(POD, &records[..1], PLAIN), CLOSED);
}

#[test]
fn a_link_that_came_with_the_object_counts_unless_the_registry_has_denied_it() {
    let vouched = |key| Record::vouched(&name(), key, Anyone);
    assert_eq!(verdicts(POD, &[vouched(blob()), public(FRESH)], PLAIN), "allow allow allow allow deny deny");
    assert_eq!(
        verdicts(POD, &[vouched(blob()), public(FRESH), own(blob(), Missing, Anyone, OLD)], PLAIN),
        CLOSED
    );
    assert_eq!(
        verdicts(POD, &[vouched(manifest()), relayed(REPOSITORY, Present, Anyone, FRESH)], KEPT),
        CLOSED
    );
}

#[test]
fn a_denial_cancels_what_is_older_and_the_nodes_own_also_cancels_what_is_relayed() {
    let is_served = |records: &[Record]| verdicts(POD, &[records, &[public(OLD)]].concat(), PLAIN) != CLOSED;
    let (yes, no) = (|at| own(manifest(), Present, Anyone, at), |at| own(manifest(), Refused, Anyone, at));
    let from_peer = |record| Record { is_relayed: true, ..record };
    assert!(!is_served(&[yes(1), from_peer(no(2))]) && is_served(&[yes(3), from_peer(no(2))]));
    assert!(!is_served(&[from_peer(yes(3)), no(2)]) && is_served(&[from_peer(yes(3)), no(1), yes(2)]));
    assert!(!is_served(&[yes(1), own(REPOSITORY, Refused, Anyone, OLD + 1)]));
}

#[test]
fn a_kept_image_outlives_its_deletion_but_not_a_policy_block() {
    let link = own(manifest(), Present, Anyone, OLD);
    let after =
        |status, settings| verdicts(POD, &[link.clone(), own(manifest(), status, Anyone, FRESH)], settings);
    assert_eq!(after(Missing, KEPT), "ask ask stale stale stale stale");
    assert_eq!(after(Missing, PLAIN), CLOSED);
    assert_eq!(after(Refused, KEPT), CLOSED);
}

#[test]
fn a_kept_private_image_opens_only_on_the_node_and_only_to_a_verified_identity() {
    let records = [own(manifest(), Present, Credential, OLD), own(manifest(), Missing, Anyone, FRESH)];
    let stranger = Caller { credential: Some(Login::default()), ..RUNTIME };
    let reader = Caller { is_verified: true, ..stranger };
    let node = Caller { node: Some(Login::default()), credential: None, ..reader };
    for caller in [reader, node] {
        assert_eq!(verdicts(caller, &records, KEPT_PRIVATE), "ask ask ask stale stale deny");
        assert_eq!(verdicts(caller, &records, KEPT), CLOSED);
    }
    for caller in
        [RUNTIME, stranger, Caller { is_verified: false, ..node }, Caller { role: Role::Other, ..reader }]
    {
        assert_eq!(verdicts(caller, &records, KEPT_PRIVATE), CLOSED);
    }
}

#[test]
fn a_tag_is_always_asked_for_and_then_the_newest_resolution_wins() {
    let records =
        [own(tag(), resolves_to("old"), Anyone, OLD), relayed(tag(), resolves_to("new"), Anyone, FRESH)];
    assert_eq!(verdicts(POD, &records, PLAIN), "ask ask stale stale deny deny");
    assert_eq!(verdicts(POD, &records[1..], PLAIN), "ask ask ask stale deny deny");
    assert_eq!(verdicts(POD, &records, KEPT), "ask ask stale stale stale stale");
    let decision = decide((&POD, &tag()), &records, Health::Down, &PLAIN, time(NOW));
    assert_eq!(decision, Decision::Stale { record: &records[1], deleted_for: None });
}

#[test]
fn a_peer_gets_private_content_only_if_nodes_share_it() {
    let (peer, records) =
        (Caller { role: Role::Peer, ..POD }, [own(blob(), Present, Node, FRESH), public(FRESH)]);
    assert_eq!(verdicts(peer, &records, KEPT_PRIVATE), CLOSED);
    let sharing = Settings { shares_private_with_peers: true, ..PLAIN };
    assert_eq!(verdicts(peer, &records, sharing), "allow allow allow allow allow allow");
}

#[test]
fn others_are_asked_only_when_their_records_could_change_the_decision() {
    let asks = |records: &[Record], settings| {
        HEALTHS.map(|health| u8::from(needs_relayed((&POD, &manifest()), records, health, &settings)))
    };
    assert_eq!(asks(&[], PLAIN), [0, 0, 1, 1, 0, 0]);
    assert_eq!(asks(&[], KEPT), [0, 0, 1, 1, 1, 1]);
    assert_eq!(asks(&[own(manifest(), Present, Anyone, OLD), public(OLD)], KEPT), [0; 6]);
    assert_eq!(asks(&[own(manifest(), Present, Credential, OLD)], KEPT), [0, 0, 1, 1, 0, 0]);
}

#[test]
fn a_record_from_elsewhere_must_be_well_formed_past_and_about_what_was_asked() {
    let admits = |record: Record, is_kept| is_admissible(&record, &name(), &tag(), is_kept, time(NOW));
    let good = own(tag(), resolves_to("a"), Anyone, NOW);
    let with_newline =
        Status::ResolvesTo { digest: Digest::sha256(b"a"), media_type: "a\nb".into(), size: 1 };
    assert!(admits(good.clone(), false) && admits(public(OLD), false));
    assert!(admits(Record { is_relayed: true, ..good.clone() }, true));
    for bad in [
        Record { is_relayed: true, ..good.clone() },
        Record { at: Some(time(NOW + 1)), ..good.clone() },
        Record { name: "registry.example/other".parse().unwrap(), ..good.clone() },
        Record { status: Present, ..good.clone() },
        Record { status: with_newline, ..good },
        own(manifest(), Present, Anyone, OLD),
        own(REPOSITORY, Present, Node, OLD),
    ] {
        assert!(!admits(bad.clone(), false), "{bad:?}");
    }
}

#[test]
fn the_stored_form_is_stable() {
    let record = Record::vouched(&name(), REPOSITORY, Anyone);
    let stored = serde_json::json!({
        "name": name(), "topic": "repository", "said": "yes", "to": "anyone",
        "at": {"secs_since_epoch": 0, "nanos_since_epoch": 0}, "is_second_hand": true,
    });
    assert_eq!(serde_json::to_value(&record).unwrap(), stored);
    assert_eq!(serde_json::from_value::<Record>(stored).unwrap(), record);
}

//! What a seed decides: the layout of a cluster, and what happens to it.

use nearpull_testkit::{Auth, Random};

use crate::gateway::Page;

/// Which of the hazards a run includes, so that a leak through one cannot hide a leak through another.
#[derive(Clone, Copy)]
pub struct Hazards {
    pub pages: bool,
    pub mirror_logins: bool,
    /// A bucket, kept images, deletions, and nodes that are replaced.
    pub stand_ins: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Repository {
    /// Always public.
    Open,
    /// These two start private, and their readers change.
    First,
    Second,
}

/// Each repository has one image of its own at the registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Content {
    Of(Repository),
    /// An image that only the mirror has.
    MirrorOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Caller {
    Anonymous,
    /// Presents a credential that the registry never issued.
    Forger,
    User(&'static str),
    /// Presents the user's login itself, as containerd does when nearpull asks for it.
    Login(&'static str),
}

pub const REPOSITORIES: [Repository; 3] = [Repository::Open, Repository::First, Repository::Second];
pub const CONTENTS: [Content; 4] = [
    Content::Of(Repository::Open),
    Content::Of(Repository::First),
    Content::Of(Repository::Second),
    Content::MirrorOnly,
];
pub const CALLERS: [Caller; 6] = [
    Caller::Anonymous,
    Caller::Forger,
    Caller::User("alice"),
    Caller::User("bob"),
    Caller::Login("alice"),
    Caller::Login("bob"),
];
/// The user whose login the nodes may have.
pub const NODE_USER: &str = "robot";
pub const FIRST_READERS: &[&str] = &["alice", NODE_USER];

/// A mirror holds every image under every repository's name, as one with a single blob store does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mirror {
    pub resolves: bool,
    /// It answers only requests with the header that the nodes are configured to send.
    pub needs_login: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub auth: Auth,
    pub cdn: bool,
    /// Two nodes are each other's peers.
    pub nodes: usize,
    pub peers_share_private: bool,
    pub node_login: bool,
    pub share_private: bool,
    pub mirror: Option<Mirror>,
    pub ttls: Ttls,
    pub tags_in_outage: bool,
    pub bucket: Covers,
    pub keep: Covers,
}

/// How long `public_ttl` and `credential_ttl` are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ttls {
    /// They have always run out.
    Zero,
    Short,
    Endless,
}

/// Which images the bucket takes, or are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Covers {
    Nothing,
    Public,
    All,
}

impl Covers {
    fn draw(random: &mut Random, hazards: Hazards) -> Self {
        if hazards.stand_ins { random.pick(&[Self::Nothing, Self::Public, Self::All]) } else { Self::Nothing }
    }
}

impl Layout {
    pub fn draw(random: &mut Random, hazards: Hazards) -> Self {
        Self {
            auth: random.pick(&[Auth::Basic, Auth::Bearer]),
            cdn: random.one_in(2),
            nodes: random.pick(&[1, 2]),
            peers_share_private: !random.one_in(3),
            node_login: !random.one_in(3),
            share_private: random.one_in(3),
            mirror: match hazards.mirror_logins {
                true => Some(Mirror { resolves: !random.one_in(4), needs_login: true }),
                false => random.pick(&[None, Some(Mirror { resolves: false, needs_login: false })]),
            },
            ttls: random.pick(&[Ttls::Short, Ttls::Endless]),
            tags_in_outage: hazards.stand_ins && !random.one_in(3),
            bucket: Covers::draw(random, hazards),
            keep: Covers::draw(random, hazards),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Object {
    Tag,
    Manifest,
    Config,
    Layer,
    RangeOfLayer,
}

/// Who wants what, which is all that the rule depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wish {
    pub caller: Caller,
    /// It comes to the listener for pods, not to the one on loopback.
    pub is_pod: bool,
    pub repository: Repository,
    pub content: Content,
}

#[derive(Clone, Copy, Debug)]
pub struct Read {
    pub wish: Wish,
    pub node: usize,
    pub method: &'static str,
    pub object: Object,
}

#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Down,
    Status(u16),
    Page(Page),
    /// It answers everyone with 404.
    Deleted,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Sent all at once, so that they meet in shared lookups and downloads.
    Read(Vec<Read>),
    /// `None` makes it public.
    SetReaders(Repository, Option<&'static [&'static str]>),
    /// `None` ends the trouble.
    AtRegistry(Option<Trouble>),
    AtMirror(Option<Trouble>),
    /// The operator runs `nearpull warm`, which uses the node's logins.
    Warm {
        node: usize,
        repository: Repository,
        content: Content,
    },
    /// A pod names any image under any repository, so the agent fetches it in every way that it can.
    Prefetch {
        node: usize,
        repository: Repository,
        content: Content,
    },
    Restart {
        node: usize,
        by_kill: bool,
    },
    /// The node goes, and one with an empty cache takes its place.
    Replace {
        node: usize,
    },
    /// Waits until everything that the registry has said is older than the stated times.
    OutlastTtls,
}

const READS_AT_ONCE: usize = 12;

impl Step {
    pub fn draw(random: &mut Random, layout: Layout, hazards: Hazards, is_registry_well: bool) -> Self {
        let node = random.below(layout.nodes as u64) as usize;
        match random.below(if hazards.stand_ins { 23 } else { 16 }) {
            _ if !is_registry_well && random.one_in(3) => Self::AtRegistry(None),
            0..2 => Self::AtRegistry(Some(trouble(random, hazards))),
            2..4 => {
                let (repository, content) = named_content(random);
                Self::Warm { node, repository, content }
            }
            4 if layout.mirror.is_some() => {
                Self::AtMirror(random.one_in(2).then(|| trouble(random, hazards)))
            }
            5..7 => {
                let readers =
                    random.pick(&[None, Some(FIRST_READERS), Some(&["bob"]), Some(&["alice", "bob"])]);
                Self::SetReaders(random.pick(&[Repository::First, Repository::Second]), readers)
            }
            7 => Self::Restart { node, by_kill: random.one_in(2) },
            8..10 if layout.ttls == Ttls::Short => Self::OutlastTtls,
            16 | 17 => Self::Replace { node },
            18 => Self::AtRegistry(Some(Trouble::Deleted)),
            20 | 21 => {
                let (repository, content) = named_content(random);
                Self::Prefetch { node, repository, content }
            }
            19 => Self::AtRegistry(Some(Trouble::Down)),
            _ => Self::Read((0..READS_AT_ONCE).map(|_| read(random, layout)).collect()),
        }
    }
}

pub fn trouble(random: &mut Random, hazards: Hazards) -> Trouble {
    match random.below(if hazards.pages { 8 } else { 3 }) {
        0 | 1 => Trouble::Down,
        2 => Trouble::Status(random.pick(&[429, 501, 503])),
        _ => Trouble::Page(random.pick(&Page::ALL)),
    }
}

/// A repository, and mostly its own image.
fn named_content(random: &mut Random) -> (Repository, Content) {
    let repository = random.pick(&REPOSITORIES);
    (repository, if random.one_in(3) { random.pick(&CONTENTS) } else { Content::Of(repository) })
}

fn read(random: &mut Random, layout: Layout) -> Read {
    let (repository, content) = named_content(random);
    Read {
        wish: Wish { caller: random.pick(&CALLERS), is_pod: random.one_in(3), repository, content },
        node: random.below(layout.nodes as u64) as usize,
        method: random.pick(&["GET", "GET", "HEAD"]),
        object: random.pick(&[
            Object::Tag,
            Object::Manifest,
            Object::Layer,
            Object::Layer,
            Object::RangeOfLayer,
        ]),
    }
}

//! Who may receive what. It reads no clock and knows nothing of what is cached, so the steps alone fix its verdict.

use std::collections::{HashMap, HashSet};

use super::steps::*;

pub struct Rule {
    layout: Layout,
    /// A repository with no entry is public.
    readers: HashMap<Repository, &'static [&'static str]>,
    trouble: Option<Trouble>,
    has_been_public: HashSet<Repository>,
    /// The users whom the registry may have accepted.
    has_been_reader: HashSet<(Repository, &'static str)>,
    /// What has been permitted at some moment since the stated times last ran out.
    permitted: HashSet<Wish>,
}

impl Rule {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            readers: [(Repository::First, FIRST_READERS), (Repository::Second, FIRST_READERS)].into(),
            trouble: None,
            has_been_public: HashSet::new(),
            has_been_reader: [Repository::First, Repository::Second]
                .into_iter()
                .flat_map(|it| FIRST_READERS.iter().map(move |user| (it, *user)))
                .collect(),
            permitted: HashSet::new(),
        }
    }

    pub fn is_registry_well(&self) -> bool {
        self.trouble.is_none()
    }

    pub fn allows(&self, read: &Read) -> bool {
        self.permitted.contains(&read.wish)
    }

    pub fn follow(&mut self, step: &Step) {
        match *step {
            Step::SetReaders(repository, Some(readers)) => {
                self.readers.insert(repository, readers);
                self.has_been_reader.extend(readers.iter().map(|user| (repository, *user)));
            }
            Step::SetReaders(repository, None) => {
                self.readers.remove(&repository);
                self.has_been_public.insert(repository);
            }
            Step::AtRegistry(trouble) => self.trouble = trouble,
            Step::OutlastTtls => self.permitted.clear(),
            Step::Read(_)
            | Step::AtMirror(_)
            | Step::Warm { .. }
            | Step::Prefetch { .. }
            | Step::Restart { .. }
            | Step::Replace { .. } => {}
        }
        let permitted_now: Vec<Wish> = every_wish().filter(|wish| self.permits_now(wish)).collect();
        self.permitted.extend(permitted_now);
    }

    fn permits_now(&self, &Wish { caller, is_pod, repository, content }: &Wish) -> bool {
        let (is_own, is_deleted) =
            (content == Content::Of(repository), matches!(self.trouble, Some(Trouble::Deleted)));
        let registry_gives_to = |caller: Caller| {
            let is_reader = |readers: &&[&'static str]| {
                readers.iter().any(|user| caller == Caller::User(user) || caller == Caller::Login(user))
            };
            is_own && !is_deleted && self.readers.get(&repository).is_none_or(is_reader)
        };
        // `share_private` lends the node's identities to callers on loopback.
        let acts_as_node = self.layout.share_private && !is_pod;
        // A public repository stays readable for as long as the registry cannot say otherwise.
        let was_public = repository == Repository::Open || self.has_been_public.contains(&repository);
        let outlasts_outage = was_public && self.trouble.is_some() && !is_deleted;
        // A kept image that was public stays readable, and while the registry has trouble a private one opens
        // on loopback to those who have been its readers.
        let has_read = |user| self.has_been_reader.contains(&(repository, user));
        let is_verified = matches!(caller, Caller::User(user) | Caller::Login(user) if has_read(user))
            || (acts_as_node && self.layout.node_login && has_read(NODE_USER));
        let is_kept = match self.layout.keep {
            Covers::Nothing => false,
            Covers::Public => was_public,
            Covers::All => was_public || (self.trouble.is_some() && !is_pod && is_verified),
        };

        registry_gives_to(caller)
            || (is_own && (outlasts_outage || is_kept))
            || (acts_as_node && self.layout.node_login && registry_gives_to(Caller::User(NODE_USER)))
            || self
                .layout
                .mirror
                .is_some_and(|mirror| mirror.resolves && (acts_as_node || !mirror.needs_login))
    }
}

fn every_wish() -> impl Iterator<Item = Wish> {
    let callers = CALLERS.into_iter().flat_map(|caller| [(caller, false), (caller, true)]);
    callers.flat_map(|(caller, is_pod)| {
        let under = move |repository| CONTENTS.map(|content| Wish { caller, is_pod, repository, content });
        REPOSITORIES.into_iter().flat_map(under)
    })
}

//! When a layer of a prefetched image may start, so that the runtime's own pulls always find an extractor.

use std::collections::BTreeSet;

use nearpull_admin::PrefetchKind;
use tokio::sync::watch;

/// The lowest goes first. No two images have the same `order`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub kind: PrefetchKind,
    pub order: u64,
}

pub struct Turns {
    /// Prefetched layers at once, while no pull is being unpacked.
    most: usize,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    pulls: usize,
    running: usize,
    waiting: BTreeSet<Rank>,
}

/// Leaves the count or the queue that it has joined when it is dropped.
pub struct Entry<'a> {
    turns: &'a Turns,
    role: Role,
}

#[derive(Clone, Copy)]
enum Role {
    Pull,
    Running,
    Waiting(Rank),
}

impl Turns {
    pub fn new(most: usize) -> Self {
        Self { most, state: watch::Sender::default() }
    }

    /// Holds prefetches back while a pull is being unpacked.
    pub fn note_pull(&self) -> Entry<'_> {
        self.enter(Role::Pull)
    }

    /// Waits until one more layer of the image may run. An image waits for one turn at a time.
    pub async fn take(&self, mut rank: watch::Receiver<Rank>) -> Entry<'_> {
        let mut changes = self.state.subscribe();
        let mut own = *rank.borrow_and_update();
        let mut waiting = self.enter(Role::Waiting(own));
        while !self.may_start(&changes.borrow_and_update(), own) {
            tokio::select! {
                _ = changes.changed() => {}
                Ok(()) = rank.changed() => {
                    drop(waiting);
                    own = *rank.borrow_and_update();
                    waiting = self.enter(Role::Waiting(own));
                }
            }
        }
        self.enter(Role::Running)
    }

    fn may_start(&self, state: &State, rank: Rank) -> bool {
        let most = match (state.pulls, rank.kind) {
            (0, _) => self.most,
            (_, PrefetchKind::Bound) => 1,
            (_, PrefetchKind::Guess) => 0,
        };
        state.running < most && state.waiting.first() == Some(&rank)
    }

    fn enter(&self, role: Role) -> Entry<'_> {
        self.state.send_modify(|state| match role {
            Role::Pull => state.pulls += 1,
            Role::Running => state.running += 1,
            Role::Waiting(rank) => _ = state.waiting.insert(rank),
        });
        Entry { turns: self, role }
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.turns.state.send_modify(|state| match self.role {
            Role::Pull => state.pulls -= 1,
            Role::Running => state.running -= 1,
            Role::Waiting(rank) => _ = state.waiting.remove(&rank),
        });
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use PrefetchKind::{Bound, Guess};
    use futures_util::FutureExt;

    use super::*;

    fn rank(kind: PrefetchKind, order: u64) -> watch::Receiver<Rank> {
        watch::channel(Rank { kind, order }).1
    }

    fn take_all(turns: &Turns, kind: PrefetchKind) -> Vec<Entry<'_>> {
        std::iter::from_fn(|| turns.take(rank(kind, 0)).now_or_never()).collect()
    }

    #[test]
    fn beside_a_pull_one_layer_of_a_bound_pod_runs_and_no_guess() {
        let turns = Turns::new(3);
        let counts = || [Bound, Guess].map(|kind| take_all(&turns, kind).len());
        let pull = turns.note_pull();
        assert_eq!(counts(), [1, 0]);
        drop(pull);
        assert_eq!(counts(), [3, 3]);
    }

    #[test]
    fn the_lowest_rank_goes_first_and_a_guess_that_is_bound_moves_up() {
        let turns = Turns::new(1);
        let running = take_all(&turns, Bound);
        let promoted = watch::Sender::new(Rank { kind: Guess, order: 2 });
        let mut guess = pin!(turns.take(rank(Guess, 1)));
        let mut late = pin!(turns.take(rank(Bound, 3)));
        let mut early = pin!(turns.take(promoted.subscribe()));
        let mut started =
            || [guess.as_mut(), late.as_mut(), early.as_mut()].map(|turn| turn.now_or_never().is_some());
        assert_eq!(started(), [false; 3]);
        promoted.send_modify(|rank| rank.kind = Bound);
        assert_eq!(started(), [false; 3]);
        drop(running);
        assert_eq!(started(), [false, false, true]);
    }
}

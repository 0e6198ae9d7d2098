//! A download that is not a file: the latest stretch of the blob, in memory.
//!
//! The window moves on with its slowest reader, so a slow disk behind a reader only holds the download back. Blocks stay
//! until their room is needed, and a reader can join for as long as its first byte is there.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::Arc,
};

use bytes::Bytes;
use nearpull_store::Verifier;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::fetch::Allowance;

/// At 30 ms from a registry, ranges that fit in this keep about 500 MiB/s coming.
const FULL: u64 = 64 << 20;
/// What windows of that size may take together, in MiB. Any further one has room for a single connection only.
pub const MEMORY: usize = 192;
const NARROW: u64 = 2 << 20;

/// A window's part of [`MEMORY`].
pub struct Memory(Option<OwnedSemaphorePermit>);

impl Memory {
    pub fn take(blob_size: u64, all: &Arc<Semaphore>) -> Self {
        Self(all.clone().try_acquire_many_owned(blob_size.min(FULL).div_ceil(1 << 20) as u32).ok())
    }

    pub fn is_full(&self) -> bool {
        self.0.is_some()
    }
}

pub struct Window {
    /// What lies before this went to a file.
    pub first: u64,
    capacity: u64,
    allowance: watch::Sender<Allowance>,
    state: Mutex<State>,
    _memory: Memory,
}

#[derive(Default)]
struct State {
    blocks: BTreeMap<u64, Block>,
    /// What lies before this is gone.
    start: u64,
    /// Each reader's position.
    cursors: HashMap<u64, u64>,
    next_cursor: u64,
}

struct Block {
    bytes: Bytes,
    /// As it stood after this block, once that has been hashed.
    verifier: Option<Verifier>,
}

/// One reader's place, which keeps the window from moving past it.
pub struct Cursor {
    window: Arc<Window>,
    id: u64,
    /// With which the reader can go on alone if it is left behind.
    pub verifier: Option<Verifier>,
}

impl Window {
    pub fn new(first: u64, memory: Memory, allowance: watch::Sender<Allowance>) -> Arc<Self> {
        let capacity = if memory.is_full() { FULL } else { NARROW };
        allowance.send_replace(Allowance { end: first + capacity, capacity });
        let state = Mutex::new(State { start: first, ..State::default() });
        Arc::new(Self { first, capacity, allowance, state, _memory: memory })
    }

    /// `bytes` must have been within the allowance. A reader that has joined since then keeps what it needs.
    pub fn write(&self, offset: u64, bytes: Bytes) {
        let mut state = self.state.lock();
        let oldest =
            (offset + bytes.len() as u64).min(self.allowance.borrow().end).saturating_sub(self.capacity);
        while let Some(first) = state.blocks.first_entry()
            && let end = first.key() + first.get().bytes.len() as u64
            && end <= oldest
        {
            first.remove();
            state.start = end;
        }
        state.blocks.insert(offset, Block { bytes, verifier: None });
    }

    /// Carries `verifier` on through the blocks that begin before `end`. Blocks the thread.
    pub fn hash(&self, verifier: &mut Verifier, end: u64) {
        let block_at = |offset| self.state.lock().blocks.get(&offset).map(|block| block.bytes.clone());
        while let offset = verifier.position()
            && let Some(bytes) = block_at(offset).filter(|_| offset < end)
        {
            verifier.update(&bytes);
            self.state
                .lock()
                .blocks
                .entry(offset)
                .and_modify(|block| block.verifier = Some(verifier.clone()));
        }
    }

    /// `None` if the window has moved past `position`. It does not move for a reader that starts ahead of `hashed`.
    pub fn cursor(
        self: &Arc<Self>,
        position: u64,
        hashed: u64,
        verifier: Option<Verifier>,
    ) -> Option<Cursor> {
        let mut state = self.state.lock();
        if position < state.start {
            return None;
        }
        state.next_cursor += 1;
        let id = state.next_cursor;
        state.cursors.insert(id, position.min(hashed));
        self.follow_cursors(&state);
        Some(Cursor { window: self.clone(), id, verifier })
    }

    fn follow_cursors(&self, state: &State) {
        if let Some(slowest) = state.cursors.values().min() {
            self.allowance.send_modify(|it| it.end = self.first.max(*slowest) + self.capacity);
        }
    }
}

impl Cursor {
    /// The first bytes of `span`, which has been hashed. `None` if the reader has been left behind.
    pub fn read(&mut self, span: Range<u64>) -> Option<Bytes> {
        let mut state = self.window.state.lock();
        let (&offset, block) = state.blocks.range(..=span.start).next_back()?;
        let piece = (span.start - offset) as usize..block.bytes.len().min((span.end - offset) as usize);
        let (bytes, verifier) =
            (block.bytes.slice(Some(piece).filter(|it| !it.is_empty())?), block.verifier.clone());
        *state.cursors.get_mut(&self.id)? = span.start + bytes.len() as u64;
        self.verifier = verifier;
        self.window.follow_cursors(&state);
        Some(bytes)
    }

    /// Lets the window move on to `position`, over bytes that this reader does not want.
    pub fn skip_to(&self, position: u64) {
        let mut state = self.window.state.lock();
        state.cursors.entry(self.id).and_modify(|own| *own = position.max(*own));
        self.window.follow_cursors(&state);
    }

    /// Whether slower readers keep the bytes up to `end` from being written.
    pub fn is_held_back(&self, end: u64) -> bool {
        end > self.window.allowance.borrow().end
    }

    /// Lets go of the readers that are far behind `position`.
    pub fn leave_others_behind(&self, position: u64) {
        let mut state = self.window.state.lock();
        state.cursors.retain(|id, other| *id == self.id || *other + self.window.capacity / 2 > position);
        self.window.follow_cursors(&state);
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        let mut state = self.window.state.lock();
        state.cursors.remove(&self.id);
        self.window.follow_cursors(&state);
    }
}

//! A download's bytes: gathering what the network brings into large writes, and hashing the part that has no gaps.
//!
//! With large, aligned writes the kernel caches the file in large pages, which makes each later `sendfile` of it about
//! 15% cheaper. Only a few connections gather at a time, while the others leave their bytes in their sockets. Beside
//! letting all gather a little, that serves 256 cold clients in half the time and the same memory.

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use nearpull_store::Verifier;
use tokio::{
    sync::{Mutex, Semaphore, watch},
    time::{Instant, timeout_at},
};

use super::{incoming::Incoming, sink::Sink};
use crate::fetch::RangeSet;

pub const BLOCK: u64 = 512 << 10;
/// Blocks being gathered or written, in all and for one download. A slow write thus leaves some to the others.
pub const BUFFERS: usize = 10;
const BUFFERS_OF_ONE: usize = 6;
const MOST_CHUNKS: usize = 64;
/// What has come is written after this long even if the block is not full, so that readers get it.
const LINGER: Duration = Duration::from_millis(50);
/// The same while no buffer is free.
const BRIEF_LINGER: Duration = Duration::from_millis(5);
/// Readers see the file grow by at most this much at a time.
const HASH_STEP: u64 = 8 << 20;

pub struct Writer<'a> {
    sink: &'a Sink<'a>,
    size: u64,
    buffers: &'a Semaphore,
    own_buffers: Semaphore,
    /// The file system takes writes to one file in turn anyway, and spins while they wait.
    turn: Mutex<()>,
    written: watch::Sender<RangeSet>,
    written_bytes: &'a AtomicU64,
}

impl<'a> Writer<'a> {
    pub fn new(sink: &'a Sink<'a>, size: u64, buffers: &'a Semaphore, written_bytes: &'a AtomicU64) -> Self {
        let (own_buffers, written) = (Semaphore::new(BUFFERS_OF_ONE), watch::Sender::default());
        Self { sink, size, buffers, own_buffers, turn: Mutex::default(), written, written_bytes }
    }

    /// Writes all that `pieces` brings, and calls `on_progress` as it does.
    pub async fn write(&self, pieces: &mut Incoming, on_progress: impl Fn()) -> io::Result<()> {
        let (mut next, mut allowed) = (pieces.next().await, self.sink.allowance.subscribe());
        while let Some((start, _)) = next {
            let limit = (start - start % BLOCK).saturating_add(BLOCK);
            let _ = allowed.wait_for(|allowed| allowed.end >= limit.min(self.size)).await;
            let buffer = (self.own_buffers.acquire().await, self.buffers.acquire().await);
            let began = Instant::now();
            let (mut chunks, mut end) = (Vec::new(), start);
            while let Some((_, mut bytes)) = next.take_if(|(offset, _)| *offset == end) {
                let rest = bytes.split_off(bytes.len().min((limit - end) as usize));
                end += bytes.len() as u64;
                chunks.push(bytes);
                next = Some((end, rest)).filter(|(_, rest)| !rest.is_empty());
                if end == limit || chunks.len() == MOST_CHUNKS {
                    break;
                }
                next = timeout_at(began + self.linger(), pieces.next()).await.ok().flatten();
            }

            let turn = self.turn.lock().await;
            self.sink.write(start, chunks).await?;
            drop((turn, buffer));
            on_progress();
            self.written_bytes.fetch_add(end - start, Relaxed);
            self.written.send_modify(|written| written.insert(start..end));
            if next.is_none() {
                next = pieces.next().await;
            }
        }
        Ok(())
    }

    /// Carries `verifier` through the whole blob as it is written, and tells `on_progress` how far it has come.
    pub async fn hash(&self, verifier: &mut Verifier, on_progress: impl Fn(u64)) -> io::Result<()> {
        let mut written = self.written.subscribe();
        while verifier.position() < self.size {
            let from = verifier.position();
            let end =
                written.wait_for(|it| it.next_missing(0) > from).await.map_or(from, |it| it.next_missing(0));
            *verifier = self.sink.hash(verifier.clone(), end.min(from + HASH_STEP)).await?;
            on_progress(verifier.position());
        }
        Ok(())
    }

    fn linger(&self) -> Duration {
        let is_short = self.buffers.available_permits() == 0 || self.own_buffers.available_permits() == 0;
        if is_short { BRIEF_LINGER } else { LINGER }
    }
}

//! The one queue in which layers wait for an extractor. Images take turns, and pulls go before prefetches.

use std::{
    collections::BTreeMap,
    future::pending,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use nearpull_admin::{DeclineReason, Declined, PrefetchKind};
use nearpull_layer::{Extractor, ExtractorPermit};
use tokio::sync::{Semaphore, SemaphorePermit, watch};

/// Fewer than there are extractors by default, so that another image can start at once.
const LAYERS_PER_IMAGE: usize = 3;
/// The proxy downloads a layer while its stream is open, so streams are opened before their extractors are free.
/// These bound how many are open for one image, and how many are waiting in all.
const STREAMS_PER_IMAGE: usize = 12;
const EARLY_STREAMS: usize = 48;
/// An image waits for other images this long, and a second more for each [`BYTES_PER_SECOND_OF_WAIT`] of its layers.
/// That is a small part of what the runtime would need to unpack it.
const SHORTEST_WAIT: Duration = Duration::from_millis(250);
const BYTES_PER_SECOND_OF_WAIT: u64 = 50 << 20;

/// Of a prefetch. The lowest goes first, and no two images have the same `order`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub kind: PrefetchKind,
    pub order: u64,
}

pub struct LayerQueue {
    extractor: Extractor,
    /// Prefetched layers at once, while no pull is being unpacked.
    max_prefetched: usize,
    early_streams: Semaphore,
    /// For layers that are still arriving. They may be waiting for bytes, so they leave extractors to those that are not.
    arriving: Semaphore,
    images: watch::Sender<BTreeMap<u64, Image>>,
    next_id: AtomicU64,
}

struct Image {
    /// A pull has none.
    rank: Option<watch::Receiver<Rank>>,
    /// In the order in which they joined.
    layers: Vec<Layer>,
}

struct Layer {
    id: u64,
    is_behind_pulls: bool,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    /// It waits for an extractor. An image has one such layer at a time, which is why images take turns.
    Admitted,
    /// It waits for its bytes, and the layers behind it go ahead.
    Arriving,
    Running,
}

/// One image's part of the queue. That of a pull holds prefetches back until it is dropped.
pub struct ImageQueue<'a> {
    queue: &'a LayerQueue,
    id: u64,
    rank: Option<watch::Receiver<Rank>>,
}

/// One layer's place. Keep it for as long as the extractor runs.
pub struct Ticket<'a> {
    image: &'a ImageQueue<'a>,
    id: u64,
}

impl Image {
    /// The layer that is to start next, if the image has room for another.
    fn next(&self) -> Option<&Layer> {
        let mut first = self.layers.iter().filter(|it| it.stage != Stage::Arriving).take(LAYERS_PER_IMAGE);
        first.find(|it| it.stage != Stage::Running).filter(|it| it.stage == Stage::Waiting)
    }

    fn rank(&self) -> Option<Rank> {
        self.rank.as_ref().map(|rank| *rank.borrow())
    }
}

impl LayerQueue {
    pub fn new(settings: nearpull_layer::Settings) -> Self {
        Self {
            // Prefetches leave one extractor to the runtime's pulls, unless there is only one.
            max_prefetched: settings.large_layers().saturating_sub(1).clamp(1, LAYERS_PER_IMAGE),
            extractor: Extractor::new(settings),
            early_streams: Semaphore::new(EARLY_STREAMS),
            arriving: Semaphore::new(LAYERS_PER_IMAGE),
            images: watch::Sender::default(),
            next_id: AtomicU64::new(0),
        }
    }

    pub fn extractor(&self) -> &Extractor {
        &self.extractor
    }

    /// With no `rank`, the runtime is pulling the image.
    pub fn add_image(&self, rank: Option<watch::Receiver<Rank>>) -> ImageQueue<'_> {
        let id = self.next_id.fetch_add(1, Relaxed);
        self.images.send_modify(|all| drop(all.insert(id, Image { rank: rank.clone(), layers: Vec::new() })));
        ImageQueue { queue: self, id, rank }
    }

    fn may_prefetch(&self, all: &BTreeMap<u64, Image>, rank: Rank) -> bool {
        let max = match (all.values().any(|image| image.rank.is_none()), rank.kind) {
            (false, _) => self.max_prefetched,
            (true, PrefetchKind::Bound) => 1,
            (true, PrefetchKind::Rollout | PrefetchKind::Guess) => 0,
        };
        let is_started = |it: &&Layer| it.is_behind_pulls && it.stage != Stage::Waiting;
        let waits = |it: &Layer| it.is_behind_pulls && it.stage == Stage::Waiting;
        let first = all.values().filter(|image| image.layers.iter().any(waits)).filter_map(Image::rank).min();
        all.values().flat_map(|image| &image.layers).filter(is_started).count() < max && first == Some(rank)
    }
}

impl ImageQueue<'_> {
    pub fn join(&self) -> Ticket<'_> {
        self.push(false)
    }

    pub fn join_behind_pulls(&self) -> Ticket<'_> {
        self.push(true)
    }

    fn push(&self, is_behind_pulls: bool) -> Ticket<'_> {
        let id = self.queue.next_id.fetch_add(1, Relaxed);
        // One that need not wait for pulls must not stand behind one that does.
        let is_ahead = |it: &Layer| is_behind_pulls || !it.is_behind_pulls || it.stage != Stage::Waiting;
        self.edit(|layers| {
            layers.insert(
                layers.partition_point(is_ahead),
                Layer { id, is_behind_pulls, stage: Stage::Waiting },
            )
        });
        Ticket { image: self, id }
    }

    fn edit(&self, edit: impl FnOnce(&mut Vec<Layer>)) {
        self.queue
            .images
            .send_modify(|all| all.get_mut(&self.id).map_or((), |image| edit(&mut image.layers)));
    }

    async fn until(&self, holds: impl Fn(&Image, &BTreeMap<u64, Image>) -> bool) {
        let mut changes = self.queue.images.subscribe();
        let _ = changes.wait_for(|all| all.get(&self.id).is_some_and(|image| holds(image, all))).await;
    }

    /// A new rank may change whose turn it is.
    async fn announce_ranks(&self) {
        if let Some(mut rank) = self.rank.clone() {
            while rank.changed().await.is_ok() {
                self.edit(|_| {});
            }
        }
        pending().await
    }
}

impl<'a> Ticket<'a> {
    /// Waits until the layer may ask for an extractor. Returns at once if it already may.
    pub async fn admitted(&self) {
        let may_start = self.image.until(|image, all| match image.next().filter(|it| it.id == self.id) {
            Some(layer) if layer.is_behind_pulls => {
                image.rank().is_none_or(|rank| self.image.queue.may_prefetch(all, rank))
            }
            Some(_) => true,
            None => image.layers.iter().any(|it| it.id == self.id && it.stage == Stage::Admitted),
        });
        tokio::select! {
            () = may_start => self.enter(Stage::Admitted),
            () = self.image.announce_ranks() => {}
        }
    }

    /// Waits until the layer may ask for an extractor although it is still arriving, or until it has `arrived`.
    pub async fn while_arriving(&self, arrived: impl Future<Output = ()>) -> Option<SemaphorePermit<'a>> {
        let arriving = &self.image.queue.arriving;
        if let Ok(permit) = arriving.try_acquire() {
            return Some(permit);
        }
        self.enter(Stage::Arriving);
        let permit = tokio::select! {
            biased;
            permit = arriving.acquire() => permit.ok(),
            () = arrived => None,
        };
        self.enter(Stage::Admitted);
        permit
    }

    /// Waits without limit while the image's own layers are running.
    pub async fn extractor(&self, layer_size: u64, image_size: u64) -> Result<ExtractorPermit, Declined> {
        let kept_waiting = async {
            self.image.until(|image, _| image.layers.iter().all(|it| it.stage != Stage::Running)).await;
            let for_size = Duration::from_millis(image_size / (BYTES_PER_SECOND_OF_WAIT / 1000));
            tokio::time::sleep(SHORTEST_WAIT + for_size).await;
        };
        tokio::select! {
            biased;
            permit = self.image.queue.extractor.permit(layer_size) => {
                self.enter(Stage::Running);
                Ok(permit)
            }
            () = kept_waiting => Err(DeclineReason::Busy.because("other images are using every extractor")),
        }
    }

    /// Waits until the layer is near the front, and permits its stream to be opened unless too many are.
    pub async fn early_stream(&self) -> Option<SemaphorePermit<'a>> {
        self.image
            .until(|image, _| image.layers.iter().take(STREAMS_PER_IMAGE).any(|it| it.id == self.id))
            .await;
        self.image.queue.early_streams.try_acquire().ok()
    }

    fn enter(&self, stage: Stage) {
        self.image
            .edit(|layers| layers.iter_mut().filter(|it| it.id == self.id).for_each(|it| it.stage = stage));
    }
}

impl Drop for ImageQueue<'_> {
    fn drop(&mut self) {
        self.queue.images.send_modify(|all| drop(all.remove(&self.id)));
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.image.edit(|layers| layers.retain(|it| it.id != self.id));
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use PrefetchKind::{Bound, Guess};
    use futures_util::FutureExt;

    use super::*;

    fn queue(max_prefetched: usize) -> LayerQueue {
        LayerQueue { max_prefetched, ..LayerQueue::new(nearpull_layer::Settings::default()) }
    }

    fn rank(kind: PrefetchKind, order: u64) -> Option<watch::Receiver<Rank>> {
        Some(watch::channel(Rank { kind, order }).1)
    }

    fn start(ticket: Ticket<'_>) -> Option<Ticket<'_>> {
        ticket.admitted().now_or_never()?;
        ticket.enter(Stage::Running);
        Some(ticket)
    }

    fn start_all<'a>(image: &'a ImageQueue<'a>) -> Vec<Ticket<'a>> {
        std::iter::from_fn(|| start(image.join_behind_pulls())).collect()
    }

    #[test]
    fn beside_a_pull_one_layer_of_a_bound_pod_runs_and_no_guess() {
        let queue = queue(3);
        let counts = || [Bound, Guess].map(|kind| start_all(&queue.add_image(rank(kind, 0))).len());
        let pull = queue.add_image(None);
        assert_eq!(counts(), [1, 0]);
        drop(pull);
        assert_eq!(counts(), [3, 3]);
    }

    #[test]
    fn the_lowest_rank_goes_first_and_a_guess_that_is_bound_moves_up() {
        let queue = queue(1);
        let first = queue.add_image(rank(Bound, 0));
        let running = start_all(&first);
        let promoted = watch::Sender::new(Rank { kind: Guess, order: 2 });
        let images =
            [rank(Guess, 1), rank(Bound, 3), Some(promoted.subscribe())].map(|it| queue.add_image(it));
        let [guess, late, early] = images.each_ref().map(ImageQueue::join_behind_pulls);
        let (mut guess, mut late, mut early) =
            (pin!(guess.admitted()), pin!(late.admitted()), pin!(early.admitted()));
        let mut started =
            || [guess.as_mut(), late.as_mut(), early.as_mut()].map(|it| it.now_or_never().is_some());
        assert_eq!(started(), [false; 3]);
        promoted.send_modify(|rank| rank.kind = Bound);
        assert_eq!(started(), [false; 3]);
        drop(running);
        assert_eq!(started(), [false, false, true]);
    }

    #[test]
    fn a_pull_runs_three_layers_and_opens_twelve_streams() {
        let queue = queue(1);
        let pull = queue.add_image(None);
        let running = Vec::from_iter(std::iter::from_fn(|| start(pull.join())));
        let waiting = [(); 20].map(|()| pull.join());
        let streams = waiting.iter().filter_map(|it| it.early_stream().now_or_never()).count();
        assert_eq!((running.len(), streams), (3, 9));
    }

    #[test]
    fn a_layer_that_a_pull_may_wait_for_passes_those_that_wait_for_the_pull() {
        let queue = queue(3);
        let (_pull, guess) = (queue.add_image(None), queue.add_image(rank(Guess, 0)));
        let held_back = guess.join_behind_pulls();
        assert!(held_back.admitted().now_or_never().is_none());
        assert!(start(guess.join()).is_some());
    }
}

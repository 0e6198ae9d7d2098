//! One layer from its source to its files.

use std::{future::pending, time::Duration};

use nearpull_admin::{BlobPlace, DeclineReason, Declined, LayerOffer, LayerStream, StreamFacts};
use nearpull_layer::{Extraction, ExtractorPermit, Extras, Format, Job, Reason, Rules};
use nearpull_store::exceeds_memory;
use tokio::{sync::SemaphorePermit, time::Instant};
use tracing::info;

use super::{
    image::Layer,
    offers::Offered,
    shared::Shared,
    staged::StagedLayer,
    stats::Stats,
    target::{Blobs, Site, Target},
};
use crate::{layer_queue::Ticket, runtime::LayerSource};

/// The proxy closes a stream that nobody reads, by default after two minutes. An older one than this is opened anew.
const LONGEST_UNREAD: Duration = Duration::from_secs(10);
/// When the node that all others follow dies, they start again together, and follow one of their own.
const TRIES_AT_ARCHIVE: usize = 2;

pub struct Extracting<'a> {
    pub shared: &'a Shared,
    pub target: &'a dyn Target,
    pub site: &'a Site,
    pub source: &'a dyn LayerSource,
    pub stats: &'a Stats,
    /// Of the image's missing layers together.
    pub size: u64,
}

impl Extracting<'_> {
    pub async fn extract(
        &self,
        layer: &Layer,
        rules: Rules,
        ticket: &Ticket<'_>,
    ) -> Result<StagedLayer, Declined> {
        if let Some(file) = self.target.stored_blob(layer).await {
            ticket.admitted().await;
            let stream = LayerStream { bytes: file.into(), facts: StreamFacts::default() };
            return self.run(layer, rules, self.extractor(layer, ticket).await?, stream).await;
        }
        let place = match self.site.blobs {
            Blobs::Discards if self.is_huge(layer) => return self.without_blob(layer, rules, ticket).await,
            Blobs::Shares if self.is_huge(layer) => BlobPlace::Runtime,
            _ => BlobPlace::Cache,
        };
        let (permit, stream, _arriving) = self.download(layer, &place, ticket).await?;
        self.run(layer, rules, permit, stream).await
    }

    fn is_huge(&self, layer: &Layer) -> bool {
        self.source.huge().is_some_and(|huge| layer.size >= huge)
    }

    /// Its stream is opened only once it can be read: nothing else would take the bytes, and peers may be following.
    async fn without_blob(
        &self,
        layer: &Layer,
        rules: Rules,
        ticket: &Ticket<'_>,
    ) -> Result<StagedLayer, Declined> {
        ticket.admitted().await;
        let mut tries = 0;
        loop {
            let place = BlobPlace::Nowhere {
                diff_id: layer.diff_id.clone(),
                may_be_archive: tries < TRIES_AT_ARCHIVE,
            };
            let (permit, stream) = (self.extractor(layer, ticket).await?, self.open(layer, &place).await?);
            let (is_archive, is_offered) =
                (stream.facts.expansion.is_some(), stream.facts.offer_as.is_some());
            match self.run(layer, rules, permit, stream).await {
                Err(cause)
                    if is_archive
                        && matches!(cause.reason, DeclineReason::Download | DeclineReason::Layer) =>
                {
                    info!(digest = %layer.digest, %cause, "starting a layer again, since its archive from a peer has failed");
                    tries += 1;
                }
                Ok(staged) if is_offered && staged.offered.is_none() => {
                    info!(digest = %layer.digest, "keeping the blob of a layer that cannot be rebuilt from its files");
                    self.source.store_later(&layer.digest, layer.size);
                    return Ok(staged);
                }
                outcome => return outcome,
            }
        }
    }

    async fn run(
        &self,
        layer: &Layer,
        rules: Rules,
        permit: ExtractorPermit,
        stream: LayerStream,
    ) -> Result<StagedLayer, Declined> {
        let LayerStream { bytes, facts: StreamFacts { is_only_copy, expansion, offer_as } } = stream;
        let is_copied = is_only_copy && self.site.blobs != Blobs::Discards && self.source.is_for_pull();
        let copy = if is_copied { self.target.file_for_copy().await } else { None };
        let extras = Extras {
            copy: copy.as_ref().and_then(|file| file.try_clone().ok()),
            writes_recipe: offer_as.is_some(),
            // Where there is a second copy, memory can spare the pod the wait for it, as it does in the runtime's own pull.
            keeps_pace_with_disk: self.is_huge(layer)
                && ((is_only_copy && !is_copied) || exceeds_memory(self.size)),
        };
        let job = Job {
            staging: self.site.directory.clone(),
            size: layer.size,
            diff_id: layer.diff_id.clone(),
            format: if expansion.is_some() { Format::Rebuilt } else { layer.format },
            rules,
            min_free: self.site.min_free,
        };
        let extraction = permit.with(extras).start(job, bytes).map_err(of_layer)?;
        let describe = |name| LayerOffer { name, blob_size: layer.size, expansion: 1.0 };
        let mut offered = offer_as
            .zip(extraction.rebuildable())
            .map(|(name, files)| self.shared.offers.begin(describe(name), files));
        let extracted = wait(extraction, offered.as_mut(), expansion).await.map_err(of_layer)?;

        let report = extracted.report();
        offered.take_if(|_| !report.has_recipe);
        offered.iter_mut().for_each(|offered| offered.announce(report.unpacked as f64 / layer.size as f64));
        copy.into_iter().for_each(|copy| self.stats.keep_copy(&layer.digest, copy));
        for (stage, time) in
            [("inflate", report.cpu.inflate), ("hash", report.cpu.hash), ("create", report.cpu.create)]
        {
            self.stats.add_time(stage, time);
        }
        Ok(StagedLayer { extracted, site: self.site.key.clone(), is_from_blob: expansion.is_none(), offered })
    }

    async fn extractor(&self, layer: &Layer, ticket: &Ticket<'_>) -> Result<ExtractorPermit, Declined> {
        self.stats.timed("queue", ticket.extractor(layer.size, self.size)).await
    }

    async fn open(&self, layer: &Layer, place: &BlobPlace) -> Result<LayerStream, Declined> {
        self.stats.timed("first_byte", self.source.open(&layer.digest, layer.size, place.clone())).await
    }

    async fn download<'t>(
        &self,
        layer: &Layer,
        place: &BlobPlace,
        ticket: &Ticket<'t>,
    ) -> Result<(ExtractorPermit, LayerStream, Option<SemaphorePermit<'t>>), Declined> {
        let open_early = async {
            let Some(permit) = ticket.early_stream().await else { return Ok(None) };
            Ok(Some((self.open(layer, place).await?, Instant::now(), permit)))
        };
        let permit = async {
            ticket.admitted().await;
            let arriving =
                ticket.while_arriving(self.source.arrived(&layer.digest, layer.size, place.clone())).await;
            Ok::<_, Declined>((self.extractor(layer, ticket).await?, arriving))
        };
        let ((permit, arriving), early) = tokio::try_join!(permit, open_early)?;
        let stream = match early.map(|(stream, opened, _permit)| (stream, opened.elapsed() < LONGEST_UNREAD))
        {
            Some((stream, true)) => stream,
            // An old stream is closed only once the new one is open, so the download goes on.
            _old => self.open(layer, place).await?,
        };
        Ok((permit, stream, arriving))
    }
}

/// Runs an extraction, and announces its layer as soon as there is a guess at its `expansion`.
async fn wait(
    extraction: Extraction,
    offered: Option<&mut Offered>,
    expansion: Option<f64>,
) -> Result<nearpull_layer::Extracted, nearpull_layer::Declined> {
    let mut progress = extraction.progress();
    let announce = async {
        if let Some(offered) = offered
            && let Ok(begun) = progress.wait_for(|it| expansion.is_some() || it.read > 0).await.map(|it| *it)
        {
            offered.announce(expansion.unwrap_or(begun.unpacked as f64 / begun.read as f64));
        }
        pending().await
    };
    tokio::select! {
        extracted = extraction.wait() => extracted,
        never = announce => never,
    }
}

pub fn of_layer(declined: nearpull_layer::Declined) -> Declined {
    let reason = match declined.reason {
        Reason::Corrupt | Reason::Unsupported | Reason::WrongDiffId | Reason::TooLarge => {
            DeclineReason::Layer
        }
        Reason::DiskFull => DeclineReason::Disk,
        Reason::Stream | Reason::Stalled => DeclineReason::Download,
        Reason::Failed => DeclineReason::Agent,
    };
    reason.because(declined)
}

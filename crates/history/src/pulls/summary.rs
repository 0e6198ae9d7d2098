//! From a pull's requests and the transfers behind them to its record.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use nearpull_admin::{BySource, Phase, PullRecord, PullResult, Puller, Span, StepKind};
use nearpull_cache::{Activity, Connections, Outcome, SourceKind, TransferReport, Transfers};
use nearpull_oci::{Descriptor, Digest, Reference};
use tokio::time::Instant;

use super::{
    bytes_of,
    open_pull::OpenPull,
    seconds,
    step::{Object, Step},
};

/// Stretches of time and what happened in them.
type Stretches = Vec<(Range<Instant>, Phase)>;

/// A row of the waterfall.
struct Row {
    kind: StepKind,
    digest: Option<Digest>,
    bytes: BySource,
    prefetched: bool,
    connections: Option<Connections>,
    retries: u64,
    /// Where they overlap, the later one holds.
    stretches: Stretches,
}

/// If it `is_final`, the pull is charged with the layers that were fetched ahead for it.
pub fn record(
    id: String,
    client: Puller,
    pull: &OpenPull,
    result: PullResult,
    transfers: &Transfers,
    is_final: bool,
) -> PullRecord {
    let mut record = PullRecord {
        tag: if let Reference::Tag(tag) = &pull.reference { Some(tag.clone()) } else { None },
        digest: pull.digest.clone(),
        pods: pull.pods.clone(),
        bound: pull.bound.clone(),
        client,
        ..PullRecord::new(id, pull.name.clone(), pull.started_at, result)
    };
    let end = match result {
        PullResult::Running => Instant::now(),
        _ if pull.requests_running > 0 => Instant::now(),
        PullResult::Complete => pull.arrived.unwrap_or(pull.last_activity),
        _ => pull.last_activity,
    };
    let (time, image) = (pull.started..end, pull.image().map(|image| image.contents()));
    let retries = transfers.retries(&pull.name, &time);
    let config = image.and_then(|image| image.config.as_ref()).map(|config| &config.digest);
    let mut rows: Vec<_> =
        pull.steps.iter().map(|step| row(pull, step, config, transfers, &retries)).collect();

    let layers = image.map_or(&[][..], |image| &image.layers);
    for (index, layer) in layers.iter().enumerate().filter(|_| result == PullResult::Complete) {
        // The same layer may be listed twice.
        if pull.has_read(&layer.digest)
            || layer.foreign
            || layers[..index].iter().any(|it| it.digest == layer.digest)
        {
            continue;
        }
        match transfers
            .report(&pull.name, &layer.digest, end, is_final)
            .and_then(|it| unpacked_ahead(layer, &it))
        {
            Some(row) => rows.push(row),
            None => {
                record.layers_present += 1;
                record.bytes_present = record.bytes_present.saturating_add(layer.size);
            }
        }
    }
    if pull.requests_running == 0
        && end > pull.last_activity
        && (result != PullResult::Running || pull.has_last_layer())
    {
        rows.push(Row::new(StepKind::Runtime, None, vec![(pull.last_activity..end, Phase::Unpacking)]));
    }

    let mut all: Stretches = vec![(time.clone(), Phase::Waiting)];
    for row in rows {
        let stretches = flatten(&row.stretches, &time);
        let since_start = |moment: Instant| seconds(moment - pull.started);
        let span = |(time, phase): &(Range<Instant>, Phase)| Span {
            phase: *phase,
            start: since_start(time.start),
            end: since_start(time.end),
        };
        let (source, most) =
            row.bytes.named().into_iter().max_by_key(|(_, bytes)| *bytes).unwrap_or_default();
        record.steps.push(nearpull_admin::Step {
            kind: row.kind,
            digest: row.digest,
            bytes: row.bytes.total(),
            source: (most > 0).then(|| source.into()),
            prefetched: row.prefetched,
            connections: row.connections.map(|it| it.most),
            connections_limited_by: row.connections.map(|it| it.limited_by.into()),
            spans: stretches.iter().map(span).collect(),
        });
        record.bytes.add(&row.bytes);
        record.retries += row.retries;
        all.extend(stretches);
    }
    all.sort_by_key(|(_, phase)| std::cmp::Reverse(*phase));
    let mut by_phase = BTreeMap::<Phase, Duration>::new();
    for (time, phase) in flatten(&all, &time) {
        *by_phase.entry(phase).or_default() += time.end - time.start;
    }
    PullRecord {
        seconds: seconds(end - pull.started),
        layers: layers.len() as u64,
        retries: record.retries + retries.len() as u64,
        time: Phase::ALL.map(|phase| (phase, seconds(by_phase.remove(&phase).unwrap_or_default()))).into(),
        ..record
    }
}

impl Row {
    fn new(kind: StepKind, digest: Option<Digest>, stretches: Stretches) -> Self {
        Self {
            kind,
            digest,
            bytes: BySource::default(),
            prefetched: false,
            connections: None,
            retries: 0,
            stretches,
        }
    }
}

fn row(
    pull: &OpenPull,
    step: &Step,
    config: Option<&Digest>,
    transfers: &Transfers,
    retries: &[Range<Instant>],
) -> Row {
    let is_running = step.requests_running > 0;
    let time = step.asked..if is_running { Instant::now() } else { step.ended };
    let answered = step.answered.map_or(time.end, |(moment, _)| moment);
    let so_far =
        step.blob().filter(|_| is_running).and_then(|it| transfers.report(&pull.name, it, step.asked, false));
    let transfer = so_far.as_ref().or(step.transfer.as_ref());

    let (kind, digest, phase) = match &step.object {
        Object::Manifest(Reference::Tag(_)) => (StepKind::Tag, None, Phase::Registry),
        Object::Manifest(Reference::Digest(digest)) => (StepKind::Manifest, Some(digest), Phase::Registry),
        Object::Blob(digest) if Some(digest) == config => (StepKind::Config, Some(digest), Phase::Download),
        Object::Blob(digest) => (StepKind::Layer, Some(digest), Phase::Download),
        // The agent reads a layer as fast as it can unpack it.
        Object::LayerToUnpack(digest) => (StepKind::Layer, Some(digest), Phase::Unpacking),
        Object::Unpacking => return Row::new(StepKind::Unpack, None, vec![(time, Phase::Unpacking)]),
    };
    let mut row = Row::new(kind, digest.cloned(), vec![(time.clone(), phase)]);
    if step.blob().is_some() && (step.answered.is_some() || !is_running) {
        // Before a download of its own begins, a request waits for a slot. Otherwise it waits for an access check.
        let began = transfer.map(|it| it.began).filter(|began| *began > step.asked).unwrap_or(step.asked);
        row.stretches.extend([(step.asked..answered, Phase::Registry), (step.asked..began, Phase::Waiting)]);
    }
    let unanswered = step.asked..answered;
    row.stretches.extend(retries.iter().map(|retry| (clip(retry, &unanswered), Phase::Retries)));
    if let Some(transfer) = transfer.filter(|_| step.blob().is_some()) {
        row.stretches.extend(stretches_of(transfer, &(pull.started..time.end)));
        row.retries = transfer.retries;
        row.connections = transfer.connections.filter(|_| kind == StepKind::Layer);
    }
    let bytes = so_far.as_ref().map_or(step.bytes, |transfer| transfer.bytes.iter().sum());
    row.prefetched = bytes > 0 && transfer.is_some_and(|it| it.began < pull.started);
    row.bytes = transfer.and_then(|it| share_out(bytes, it)).unwrap_or_else(|| {
        let source = match step.answered {
            Some((_, Outcome::Stored(source))) => Some(source),
            Some((_, outcome)) if !outcome.is_hit() => Some(SourceKind::Registry),
            _ => None,
        };
        let mut by_source = BySource::default();
        *bytes_of(&mut by_source, source) = bytes;
        by_source
    });
    row
}

/// A layer that the runtime did not ask for, although it was downloaded and no pull has read it: the agent has
/// unpacked it ahead of the pull.
fn unpacked_ahead(layer: &Descriptor, transfer: &TransferReport) -> Option<Row> {
    let is_whole = transfer.bytes.iter().sum::<u64>() >= layer.size;
    let stretches = stretches_of(transfer, &(transfer.began..Instant::now())).collect();
    Some(Row {
        bytes: share_out(layer.size, transfer).filter(|_| is_whole)?,
        prefetched: true,
        connections: transfer.connections,
        ..Row::new(StepKind::Layer, Some(layer.digest.clone()), stretches)
    })
}

fn stretches_of(
    transfer: &TransferReport,
    within: &Range<Instant>,
) -> impl Iterator<Item = (Range<Instant>, Phase)> {
    transfer.stages.iter().map(|(time, activity)| {
        let phase = match activity {
            Activity::Queued => Phase::Waiting,
            Activity::Asking => Phase::Registry,
            Activity::Receiving => Phase::Download,
            Activity::Retrying => Phase::Retries,
        };
        (clip(time, within), phase)
    })
}

/// Divides `bytes` among the sources as the transfer's own are divided. Those may be more, after a retry.
fn share_out(bytes: u64, transfer: &TransferReport) -> Option<BySource> {
    let (mut by_source, mut to_share, mut of_all) =
        (BySource::default(), bytes, transfer.bytes.iter().sum::<u64>());
    for (source, part) in SourceKind::ALL.into_iter().zip(transfer.bytes).filter(|(_, part)| *part > 0) {
        let share = (u128::from(to_share) * u128::from(part) / u128::from(of_all)) as u64;
        *bytes_of(&mut by_source, Some(source)) = share;
        (to_share, of_all) = (to_share - share, of_all - part);
    }
    (to_share == 0).then_some(by_source)
}

/// The result is empty if they do not overlap.
fn clip(time: &Range<Instant>, within: &Range<Instant>) -> Range<Instant> {
    time.start.max(within.start)..time.end.min(within.end)
}

/// The stretches `within` a time, in order and without overlaps. Where they overlap, the later in the list holds.
fn flatten(stretches: &Stretches, within: &Range<Instant>) -> Stretches {
    // Each entry holds from its moment until the next entry's.
    let mut from: BTreeMap<Instant, Option<Phase>> = BTreeMap::new();
    for (time, phase) in stretches.iter().map(|(time, phase)| (clip(time, within), *phase)) {
        if !time.is_empty() {
            let afterwards = from.range(..=time.end).next_back().and_then(|(_, phase)| *phase);
            from.extract_if(time.clone(), |_, _| true).for_each(drop);
            from.extend([(time.start, Some(phase)), (time.end, afterwards)]);
        }
    }
    let mut moments: Vec<_> = from.into_iter().collect();
    moments.dedup_by_key(|(_, phase)| *phase);
    moments.windows(2).filter_map(|pair| Some((pair[0].0..pair[1].0, pair[0].1?))).collect()
}

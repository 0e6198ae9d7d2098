//! Our extractor beside containerd's own: whatever we do not decline must be the same in every attribute.
//!
//! `LAYER_SEEDS=100..2000` tries other stacks than the usual ones.

mod node;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Seek, Write},
    path::{Path, PathBuf},
};

use nearpull_layer::{Declined, Extractor, Finished, Format, Job, Settings};
use nearpull_testkit::{
    Image, Layer, PATIENCE, Registry,
    real::{Containerd, Sandbox},
};
use tempfile::TempDir;

use crate::{
    APP, HOST,
    stacks::{FEATURES, Stack, seeds, tree},
};

#[tokio::test]
async fn layers_are_as_containerd_1_6_makes_them() {
    compare(Containerd::start, "1.6").await;
}

#[tokio::test]
async fn layers_are_as_containerd_1_7_makes_them() {
    compare(|sandbox| Containerd::start_from(sandbox, "trixie"), "1.7").await;
}

#[tokio::test]
async fn layers_are_as_containerd_2_makes_them() {
    compare(|sandbox| Containerd::start_from(sandbox, "forky"), "2.").await;
}

async fn compare(start: impl Fn(&Sandbox) -> Containerd, version: &str) {
    let sandbox = Sandbox::enter();
    let (containerd, registry, staging) = (start(&sandbox), Registry::start(), TempDir::new().unwrap());
    assert!(containerd.version().starts_with(version), "{}", containerd.version());
    containerd.route(HOST, None, &registry.url());
    let (extractor, mut compared) = (extractor(), BTreeMap::<_, u32>::new());
    for seed in seeds(100) {
        let stack = Stack::generate(seed);
        // As in a real pull, the layers below a declined one still count.
        let mut ours = Vec::new();
        for (layer, features) in stack.layers.iter().zip(&stack.features) {
            match extract(&extractor, job(layer, staging.path(), ours.is_empty()), layer, &ours).await {
                Ok(finished) => ours.push(finished),
                Err(declined) => {
                    assert!(stack.may_be_declined, "seed {seed}, layer {}: {declined}", ours.len());
                    break;
                }
            }
            features.iter().for_each(|&feature| *compared.entry(feature).or_default() += 1);
        }
        if ours.is_empty() {
            continue;
        }
        registry.push(APP, &seed.to_string(), &Image::of_layers(&stack.layers[..ours.len()], &[]));
        let pulled = containerd.pull(&format!("{HOST}/{APP}:{seed}"), &[]);
        assert_eq!(pulled, Ok(()), "seed {seed}: containerd refuses what we accept");
        for (index, (ours, theirs)) in ours.iter().zip(containerd.newest_snapshots(ours.len())).enumerate() {
            let differences = tree::differences(ours.path(), &theirs);
            assert!(differences.is_empty(), "seed {seed}, layer {index}:\n{}", differences.join("\n"));
        }
    }
    for feature in FEATURES {
        assert!(compared.get(feature.name) >= Some(&5), "too few layers with {}: {compared:?}", feature.name);
    }
}

fn extractor() -> Extractor {
    let program = env!("CARGO_BIN_EXE_nearpull").into();
    Extractor::new(Settings { program, stall_timeout: PATIENCE, ..Settings::default() })
}

fn job(layer: &Layer, staging: &Path, base: bool) -> Job {
    Job {
        staging: staging.into(),
        size: layer.blob.size(),
        diff_id: layer.diff_id.parse().unwrap(),
        format: Format::of(layer.compression.media_type()).unwrap(),
        rules: nearpull_layer::Rules::Containerd { base },
        min_free: 0,
    }
}

/// `below` starts with the image's first layer.
async fn extract(
    extractor: &Extractor,
    job: Job,
    layer: &Layer,
    below: &[Finished],
) -> Result<Finished, Declined> {
    let mut stream: File = tempfile::tempfile().unwrap();
    stream.write_all(&layer.blob.bytes()).and_then(|()| stream.rewind()).unwrap();
    let lower: Vec<PathBuf> = below.iter().rev().map(|layer| layer.path().into()).collect();
    // A slot for a large layer has a thread for every stage.
    extractor.permit(u64::MAX).await.start(job, stream)?.wait().await?.finish(&lower, false).await
}

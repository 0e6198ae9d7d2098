//! Tells the proxy of the images that appear on the node, so that it can count those that bypassed it.
//!
//! The runtime's own list is used where the agent has the socket. Otherwise the list in the Node's status is, which
//! needs no further permission but holds only the largest images.

use std::{collections::HashSet, convert::Infallible, time::Duration};

use k8s_openapi::api::core::v1::Node;
use nearpull_admin::{Client, NewImage};
use nearpull_node::cri::{Runtime, StoredImage};
use nearpull_oci::{ImageRef, Reference};
use tokio::time::{Instant, sleep};

use crate::{facts::SharedFacts, pods::BoundPods};

const PERIOD: Duration = Duration::from_secs(5);
/// On a new node, pulls that began before the mirror was in place are still ending. The kubelet also takes up to 40 s
/// to list an image.
const SETTLING: Duration = Duration::from_secs(60);
/// The default of the kubelet's `nodeStatusMaxImages`.
const LISTED_BY_KUBELET: usize = 50;

pub fn listed_by(node: &Node) -> Vec<StoredImage> {
    let images = node.status.iter().flat_map(|status| status.images.iter().flatten());
    let size = |bytes: Option<i64>| bytes.and_then(|bytes| bytes.try_into().ok()).unwrap_or_default();
    images.map(|image| StoredImage::new(image.names.iter().flatten(), size(image.size_bytes))).collect()
}

pub async fn run(
    proxy: &Client,
    runtime: Option<&Runtime>,
    is_in_cluster: bool,
    shared: &SharedFacts,
    pods: &BoundPods,
) -> Infallible {
    shared.until(|facts| facts.is_active && facts.host.proxy.is_some()).await;
    let counts_from = Instant::now() + if is_in_cluster { SETTLING } else { Duration::ZERO };
    let mut known: Option<Vec<StoredImage>> = None;
    loop {
        let images = match runtime {
            Some(runtime) => runtime.images().await.ok(),
            None => shared.read().node_images.clone(),
        };
        if let Some(images) = images {
            let before = known.as_ref().filter(|_| Instant::now() >= counts_from);
            let new = before.map(|before| new_images(before, &images, runtime.is_none())).unwrap_or_default();
            let arrivals: Vec<_> = new
                .into_iter()
                .map(|image| NewImage {
                    names: image.names.clone(),
                    pods: pods.with_image(|it| image.names.contains(&it.image)),
                })
                .collect();
            // What the proxy has not heard of is still new next time.
            if arrivals.is_empty() || proxy.report_arrivals(&arrivals).await.is_ok() {
                known = Some(images);
            }
        }
        sleep(PERIOD).await;
    }
}

/// A list that `may_be_cut` lacks the smallest images, which seem to appear when a larger one is removed.
fn new_images<'a>(before: &[StoredImage], now: &'a [StoredImage], may_be_cut: bool) -> Vec<&'a StoredImage> {
    let known: HashSet<&ImageRef> = before.iter().flat_map(|image| &image.names).collect();
    let cut_at = before
        .iter()
        .map(|image| image.size)
        .min()
        .filter(|_| may_be_cut && before.len() >= LISTED_BY_KUBELET);
    let is_new = |image: &&StoredImage| {
        // A tag may have moved here from an older image, so the digests decide where there are any.
        let is_digest = |name: &ImageRef| matches!(name.reference, Reference::Digest(_));
        let has_digest = image.names.iter().any(is_digest);
        let is_known = image.names.iter().any(|name| is_digest(name) == has_digest && known.contains(name));
        !image.names.is_empty() && !is_known && cut_at.is_none_or(|smallest| image.size > smallest)
    };
    now.iter().filter(is_new).collect()
}

#[cfg(test)]
mod tests {
    use nearpull_oci::Digest;

    use super::*;

    fn image(tag: &str, size: u64) -> StoredImage {
        let digest = Digest::sha256(&size.to_be_bytes());
        StoredImage::new(&[format!("app@{digest}"), format!("app:{tag}"), "<none>@<none>".into()], size)
    }

    #[test]
    fn an_image_is_new_by_its_digest_and_not_by_its_tag() {
        let now = [image("renamed", 1), image("moved", 3)];
        assert_eq!(new_images(&[image("first", 1), image("moved", 2)], &now, false), [&now[1]]);
    }

    #[test]
    fn a_small_image_that_moves_up_into_the_kubelets_list_is_not_new() {
        let before: Vec<_> = (100..150).map(|size| image("any", size)).collect();
        let now = [&before[2..], &[image("small", 99), image("large", 200)]].concat();
        assert_eq!(new_images(&before, &now, true), [&now[49]]);
        assert_eq!(new_images(&before, &now, false).len(), 2);
    }
}

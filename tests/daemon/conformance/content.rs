use std::{
    fs,
    os::unix::fs::{FileExt, PermissionsExt},
};

use nearpull_testkit::{Blob, Bucket, Daemon, Fault, Image, KIB, Registry, When, eventually};

use crate::{cluster::Cluster, scene::*};

suite!(
    [registry, mirror, peer, bucket],
    [
        it_delivers_an_image_and_is_named_as_its_source,
        it_delivers_a_range,
        what_it_lacks_is_asked_of_the_registry,
        its_wrong_bytes_complete_no_response_and_are_not_kept,
        its_outage_is_no_worse_than_a_direct_pull,
        it_opens_nothing_that_the_registry_refuses,
    ]
);

/// A node with an empty cache, and a source that has `image`.
struct Scene {
    registry: Registry,
    image: Image,
    node: Daemon,
    source: Source,
}

enum Source {
    Registry,
    Mirror(Registry),
    Peer(Daemon),
    Bucket(Bucket),
}

fn origin() -> (Registry, Image) {
    let registry = hub();
    let image = push_image(&registry, &[256 * KIB]);
    (registry, image)
}

fn registry() -> Scene {
    let (registry, image) = origin();
    Scene { node: nearpull(&registry).start(), registry, image, source: Source::Registry }
}

fn mirror() -> Scene {
    let ((registry, image), mirror) = (origin(), Registry::start());
    image.blobs().for_each(|blob| mirror.push_blob(APP, blob));
    let node = with_mirror(nearpull(&registry), &mirror.url(), "").start();
    Scene { node, registry, image, source: Source::Mirror(mirror) }
}

fn peer() -> Scene {
    let (registry, image) = origin();
    let mut nodes = Cluster::of(2).start(&registry);
    warm_image(&nodes[0], &image);
    registry.forget();
    Scene { node: nodes.remove(1), registry, image, source: Source::Peer(nodes.remove(0)) }
}

fn bucket() -> Scene {
    let ((registry, image), bucket) = (origin(), Bucket::start());
    let start = || nearpull(&registry).bucket(&bucket).start();
    let writer = start();
    warm_image(&writer, &image);
    bucket.wait_for_tag(&format!("{HOST}/{APP}"), "v1", image.digest());
    registry.forget();
    Scene { node: start(), registry, image, source: Source::Bucket(bucket) }
}

fn it_delivers_an_image_and_is_named_as_its_source(scene: fn() -> Scene) {
    let Scene { registry, image, node, source } = &scene();
    let layer = &image.layers[0];
    let (detail, from_registry) = match source {
        Source::Registry => ("", 1),
        Source::Mirror(_) => ("; detail=mirror", 0),
        Source::Peer(_) => ("; detail=peer", 0),
        Source::Bucket(_) => ("; detail=bucket", 0),
    };

    let answer = app(node).blob(layer).get();

    assert_eq!(answer.assert_is(layer).header("cache-status"), format!("nearpull; fwd=miss; stored{detail}"));
    warm_image(node, image);
    assert_eq!(registry.bytes_sent() / layer.size(), from_registry);
}

fn it_delivers_a_range(scene: fn() -> Scene) {
    let Scene { image, node, .. } = &scene();
    let call = app(node).blob(&image.layers[0]);

    let part = call.clone().range("200000-200099").get();

    assert_eq!(
        part.assert_status(206).body[..],
        call.get().assert_is(&image.layers[0]).body[200_000..200_100]
    );
}

fn what_it_lacks_is_asked_of_the_registry(scene: fn() -> Scene) {
    let Scene { registry, node, .. } = &scene();
    let new = push_blob(registry, KIB);

    app(node).blob(&new).get().assert_is(&new);
    app(node).blob(&Blob::generate(KIB)).get().assert_status(404);
}

fn its_wrong_bytes_complete_no_response_and_are_not_kept(scene: fn() -> Scene) {
    let Scene { registry, image, node, source } = &scene();
    let layer = &image.layers[0];
    match source {
        Source::Registry => registry.always(When::blob(layer), Fault::FlipAt(7)),
        Source::Mirror(mirror) => mirror.always(When::blob(layer), Fault::FlipAt(7)),
        Source::Peer(peer) => {
            let path = peer.blob_file(HOST, layer);
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
            fs::File::options().write(true).open(path).unwrap().write_all_at(b"damaged!", 7).unwrap();
        }
        Source::Bucket(bucket) => bucket.put(&bucket.key_of(layer).unwrap(), vec![0; layer.size() as usize]),
    }
    let arrives = || {
        app(node)
            .blob(layer)
            .try_send("GET")
            .is_ok_and(|it| it.status == 200 && it.assert_is(layer).status == 200)
    };

    assert!(!arrives() || !matches!(source, Source::Registry));

    registry.behave();
    eventually("the right bytes arrive", arrives);
}

fn its_outage_is_no_worse_than_a_direct_pull(scene: fn() -> Scene) {
    let Scene { registry, image, node, source } = &mut scene();
    match source {
        Source::Registry => registry.stop(),
        Source::Mirror(mirror) => mirror.stop(),
        Source::Peer(peer) => assert!(peer.stop().success()),
        Source::Bucket(bucket) => bucket.stop(),
    }

    assert_eq!(app(node).pull("v1", image).is_ok(), !matches!(source, Source::Registry));
}

fn it_opens_nothing_that_the_registry_refuses(scene: fn() -> Scene) {
    let Scene { registry, image, node, .. } = &scene();
    registry.make_private(APP, &[]);

    app(node).blob(&image.layers[0]).get().assert_status(401);
}

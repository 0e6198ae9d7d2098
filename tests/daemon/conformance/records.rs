use nearpull_testkit::{Bucket, Daemon, Image, KIB, Registry, eventually};

use crate::{cluster::Cluster, scene::*};

suite!(
    [peers, bucket],
    [
        it_lets_a_new_node_pull_a_public_image_in_an_outage,
        it_says_nothing_of_another_tag_or_repository,
        the_registry_decides_while_it_answers,
        it_relays_a_denial,
        it_opens_no_private_image,
    ]
);

/// `holder` has pulled the public `image`, and `new` has pulled nothing.
struct Scene {
    registry: Registry,
    image: Image,
    holder: Daemon,
    new: Daemon,
    bucket: Option<Bucket>,
}

fn peers() -> Scene {
    let registry = hub();
    let image = push_image(&registry, &[KIB]);
    let mut nodes = Cluster::of(2).start_with(&registry, |setup| setup.set("peers.tags_in_outage", true));
    warm_image(&nodes[0], &image);
    Scene { new: nodes.remove(1), holder: nodes.remove(0), registry, image, bucket: None }
}

fn bucket() -> Scene {
    let (registry, bucket) = (hub(), Bucket::start());
    let image = push_image(&registry, &[KIB]);
    let [holder, new] = [(); 2].map(|()| nearpull(&registry).bucket(&bucket).start());
    warm_image(&holder, &image);
    bucket.wait_for_tag(&format!("{HOST}/{APP}"), "v1", image.digest());
    Scene { registry, image, holder, new, bucket: Some(bucket) }
}

fn it_lets_a_new_node_pull_a_public_image_in_an_outage(scene: fn() -> Scene) {
    let Scene { registry, image, new, .. } = &scene();
    registry.stop();

    for reference in [image.digest(), "v1"] {
        app(new).pull(reference, image).unwrap();
    }
}

fn it_says_nothing_of_another_tag_or_repository(scene: fn() -> Scene) {
    let Scene { registry, image, new, .. } = &scene();
    registry.stop();

    app(new).manifest("v2").get().assert_status(502);
    let other = new.client(HOST, "team/other");
    other.manifest(image.digest()).get().assert_status(502);
    other.blob(&image.layers[0]).get().assert_status(502);
}

fn the_registry_decides_while_it_answers(scene: fn() -> Scene) {
    let Scene { registry, new, .. } = &scene();
    let moved = push_image(registry, &[KIB]);

    app(new).manifest("v1").get().assert_is(&moved.manifest.content);
}

fn it_relays_a_denial(scene: fn() -> Scene) {
    let Scene { registry, image, holder, new, bucket } = &scene();
    registry.make_private(APP, &[]);
    app(holder).manifest("v1").get().assert_status(401);
    eventually("the denial is there", || bucket.as_ref().is_none_or(|it| !it.keys("denied/").is_empty()));
    registry.stop();

    for call in [app(new).manifest("v1"), app(new).manifest(image.digest()), app(new).blob(&image.layers[0])]
    {
        call.get().assert_status(502);
    }
}

fn it_opens_no_private_image(scene: fn() -> Scene) {
    let Scene { registry, holder, new, .. } = &scene();
    let private = Image::new(&[KIB]);
    registry.push("team/private", "v1", &private);
    registry.set_user("alice", "right");
    registry.make_private("team/private", &["alice"]);
    let as_alice = |node: &Daemon| {
        node.client(HOST, "team/private").presenting(&registry.bearer(Some("alice"), "team/private"))
    };
    as_alice(holder).pull("v1", &private).unwrap();
    let clients = [new.client(HOST, "team/private"), as_alice(new)];
    registry.stop();

    for client in clients {
        client.manifest(private.digest()).get().assert_status(502);
        client.blob(&private.layers[0]).get().assert_status(502);
    }
}

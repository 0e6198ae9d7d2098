//! The settings that name repositories take the same patterns.

use nearpull_testkit::{Client, Image, KIB, eventually};

use crate::scene::*;

const REPOSITORIES: [&str; 3] = ["team/app", "team/deep/er", "teammate/app"];

#[test]
fn allowed_registries_and_pods_registries_match_host_and_path_apart() {
    let (registry, image) = (hub(), Image::new(&[KIB]));
    REPOSITORIES.iter().for_each(|repository| registry.push(repository, "v1", &image));
    for (pattern, served) in [
        ("registry.test", [true; 3]),
        ("*.test/team/*", [true, true, false]),
        ("registry.test/*/app", [true, false, true]),
        ("other.test/*", [false; 3]),
    ] {
        let setup = || nearpull(&registry).set("pods.listen", "127.0.0.1:0").set("pods.registries", [HOST]);
        for (key, listener) in [("allowed_registries", 0), ("pods.registries", 1)] {
            let daemon = setup().set(key, [pattern]).start();
            eventually("both listeners are open", || daemon.addresses().len() == 2);
            let client = |repository| Client::new(daemon.addresses()[listener], repository).ns(HOST);

            assert_eq!(
                REPOSITORIES.map(|it| client(it).pull("v1", &image).is_ok()),
                served,
                "{key}: {pattern}"
            );
        }
    }
}

#[test]
fn share_private_opens_only_the_repositories_that_it_names() {
    let registry = hub();
    let image = push_private_image(&registry);
    for repository in REPOSITORIES {
        registry.push(repository, "v1", &image);
        registry.make_private(repository, &["robot"]);
    }
    let daemon =
        with_node_login(nearpull(&registry)).set_for(HOST, "share_private", ["registry.test/team/*"]).start();

    assert_eq!(
        REPOSITORIES.map(|it| daemon.client(HOST, it).pull("v1", &image).is_ok()),
        [true, true, false]
    );
    daemon.client(HOST, "teammate/app").blob(&image.layers[0]).get().assert_status(401);
}

//! What containerd's `hosts.toml` files and certificate directories say need not be configured twice.

use std::fs;

use nearpull_testkit::{
    Authority, Call, Client, Fault, Finish, KIB, Port, Registry, Reply, Setup, When, eventually,
};

use crate::{
    commands::{command, json, started},
    scene::*,
};

fn with_hosts_file(directory: &str, content: &str) -> Setup {
    let setup = unconfigured();
    setup.write(
        &format!("certs.d/{directory}/hosts.toml"),
        format!("\u{feff}{content}\n").replace('\n', "\r\n"),
    );
    let dirs = ["absent", "certs.d"].map(|dir| setup.dir().join(dir));
    setup.set("upstream.hosts_dirs", dirs)
}

#[test]
fn the_server_is_found_in_any_directory_that_containerd_would_look_in() {
    let (registry, image) = registry_with_image(&[KIB]);

    for directory in ["reg.test_5000_", "reg.test:5000", "_default"] {
        let daemon = with_hosts_file(directory, &format!("server = {:?}", registry.url())).start();
        daemon.client("reg.test:5000", APP).pull("v1", &image).unwrap();
    }
}

#[test]
fn nearpulls_own_entry_is_left_out() {
    let ((registry, image), port) = (registry_with_image(&[KIB]), Port::reserve());

    for own in [port.url(), format!("http://localhost:{}", port.address().port())] {
        let hosts =
            format!("server = {:?}\n[host.{own:?}]\ncapabilities = [\"pull\", \"resolve\"]", registry.url());
        let daemon = with_hosts_file(HOST, &hosts).listen(&[port.address()]).start();
        assert_eq!(app(&daemon).blob(&image.config).get().cache_status(), STORED);
        app(&daemon).pull("v1", &image).unwrap();
    }
}

#[test]
fn its_ca_and_skip_verify_apply() {
    let authority = Authority::generate();
    let registry = Registry::with().tls(&authority).start();
    let image = push_image(&registry, &[KIB]);

    for trust in
        ["ca = \"ca.pem\"".into(), format!("ca = [{:?}]", authority.file()), "skip_verify = true".into()]
    {
        let setup = with_hosts_file(HOST, &format!("server = {:?}\n{trust}", registry.url()));
        setup.write(&format!("certs.d/{HOST}/ca.pem"), fs::read(authority.file()).unwrap());
        app(&setup.start()).pull("v1", &image).unwrap_or_else(|error| panic!("{trust}: {error}"));
    }
}

#[test]
fn a_directory_of_certificates_alone_is_read_as_docker_reads_it() {
    let (servers, clients) = (Authority::generate(), Authority::generate());
    let registry = Registry::with().mutual_tls(&servers, &clients).start();
    let (image, node) = (push_image(&registry, &[KIB]), clients.issue("node"));
    let setup =
        nearpull(&registry).set("upstream.hosts_dirs", ["certs.d"]).set_for(HOST, "share_private", true);
    for (name, file) in [("ca.crt", servers.file()), ("client.cert", node.cert), ("client.key", node.key)] {
        setup.write(&format!("certs.d/{HOST}/{name}"), fs::read(file).unwrap());
    }

    app(&setup.start()).pull("v1", &image).unwrap();
}

#[test]
fn its_headers_and_client_certificate_count_as_the_nodes_login() {
    let (servers, clients) = (Authority::generate(), Authority::generate());
    let (by_certificate, by_header) =
        (Registry::with().mutual_tls(&servers, &clients).start(), Registry::start());
    let keyed = Fault::edit(|request, reply| match request.headers.get("x-key") {
        Some("right") => reply,
        _ => Reply::error(403, "DENIED"),
    });
    by_header.always(When::any(), keyed);
    let node = clients.issue("node");

    for (registry, identity) in [
        (&by_certificate, format!("ca = {:?}\nclient = [[{:?}, {:?}]]", servers.file(), node.cert, node.key)),
        (&by_header, "[header]\nX-Key = [\"right\"]".into()),
    ] {
        let image = push_image(registry, &[KIB]);
        let setup = with_hosts_file(HOST, &format!("server = {:?}\n{identity}", registry.url()));
        assert!(app(&setup.start()).pull(image.digest(), &image).is_err(), "{identity}");
        app(&setup.set_for(HOST, "share_private", true).start()).pull(image.digest(), &image).unwrap();
    }
}

#[test]
fn other_mirrors_are_tried_in_file_order_and_resolve_only_if_they_may() {
    let ((registry, image), empty, first, second) =
        (registry_with_image(&[KIB]), Registry::start(), Registry::start(), Registry::start());
    first.push(&format!("project/{APP}"), "v1", &nearpull_testkit::Image::new(&[KIB]));
    first.push(&format!("project/{APP}"), "other", &image);
    second.push(APP, "other", &image);
    let hosts = format!(
        "server = {:?}\n[host.{:?}]\ncapabilities = [\"pull\"]\n[host.\"{}/v2/project\"]\ncapabilities = [\"pull\"]\n\
         override_path = true\n[host.{:?}]\ncapabilities = [\"pull\"]",
        registry.url(),
        empty.url(),
        first.url(),
        second.url(),
    );
    let daemon = with_hosts_file(HOST, &hosts).start();

    app(&daemon).pull("v1", &image).unwrap();

    assert!(empty.count(When::any()) > 0);
    assert_eq!((first.bytes_sent(), second.bytes_sent()), (image.size(), 0));
    assert!(registry.bytes_sent() <= 2, "a byte a blob shows that the repository has it");
}

#[test]
fn a_mirror_that_resolves_stands_in_for_a_registry_that_cannot_be_reached() {
    let ((mirror, image), closed) = (registry_with_image(&[KIB]), Port::reserve());
    let daemon =
        with_hosts_file(HOST, &format!("server = {:?}\n[host.{:?}]", closed.url(), mirror.url())).start();

    app(&daemon).pull("v1", &image).unwrap();

    assert_eq!(mirror.requests(When::manifests())[0].parameter("ns").as_deref(), Some(HOST));
}

#[test]
fn a_change_to_the_file_needs_no_restart() {
    let ((old, first), (new, second)) = (registry_with_image(&[KIB]), registry_with_image(&[KIB]));
    let daemon = with_hosts_file(HOST, &format!("server = {:?}", old.url())).start();
    app(&daemon).pull("v1", &first).unwrap();

    daemon.setup.write(&format!("certs.d/{HOST}/hosts.toml"), format!("server = {:?}", new.url()));

    eventually("the new server is used", || app(&daemon).pull("v1", &second).is_ok());
}

#[test]
fn a_server_that_is_another_host_is_told_the_registry() {
    let (server, image) = registry_with_image(&[KIB]);
    let daemon = with_hosts_file("_default", &format!("server = {:?}", server.url())).start();

    app(&daemon).pull("v1", &image).unwrap();

    assert!(
        server.requests(When::any()).iter().all(|request| request.parameter("ns").as_deref() == Some(HOST))
    );
}

#[test]
fn a_registry_that_the_runtime_may_not_contact_is_never_contacted() {
    let ((registry, _), (mirror, image)) = (registry_with_image(&[KIB]), registry_with_image(&[KIB]));
    registry.push(APP, "v2", &image);
    let name = registry.address().to_string();
    let hosts = format!("# File generated by k3s. DO NOT EDIT.\n[host]\n[host.{:?}]", mirror.url());
    let daemon = started(&with_hosts_file("_default", &hosts));

    daemon.client(&name, APP).pull("v1", &image).unwrap();
    daemon.client(&name, APP).manifest("v2").head().assert_status(404);

    assert_eq!(json(&daemon, "status")["registries"][0]["url"], mirror.url());
    assert_eq!(mirror.requests(When::manifests())[0].parameter("ns"), Some(name));
}

#[test]
fn an_unknown_key_makes_nearpull_step_aside_even_for_what_it_has_cached() {
    let (server, image) = registry_with_image(&[KIB]);
    let hosts = format!("server = {:?}\n", server.url());
    let daemon = started(&with_hosts_file(HOST, &hosts));
    warm_image(&daemon, &image);

    daemon.setup.write(&format!("certs.d/{HOST}/hosts.toml"), hosts + "[rewrite]\n'(.*)' = 'approved/$1'");

    eventually("the tag is refused", || app(&daemon).manifest("v1").head().status == 404);
    server.forget();
    assert!(app(&daemon).blob(&image.config).get().assert_status(404).text().contains("rewrite"));
    let why = json(&daemon, "status")["registries"][0]["stepped_aside"].to_string();
    assert!(why.contains("hosts.toml") && why.contains("rewrite"), "{why}");
    for arguments in [&["status"][..], &["doctor"], &["warm", "registry.test/team/app:v1"]] {
        let output = command(&daemon.setup, arguments).finish();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains("does not understand its key \"rewrite\""), "{text}");
    }
    assert_eq!(server.count(When::any()), 0);
}

#[test]
fn where_only_the_runtime_can_resolve_a_tag_the_layers_are_still_cached() {
    let (server, image) = registry_with_image(&[KIB]);
    let daemon =
        with_hosts_file(HOST, &format!("server = {:?}\n[header]\nx-tenant = 'a'", server.url())).start();

    app(&daemon).manifest("v1").head().assert_status(404);
    app(&daemon).pull(image.digest(), &image).unwrap();

    daemon.wait_until_stored(HOST, image.blobs());
}

#[test]
fn another_spelling_of_a_registry_does_not_borrow_its_directory() {
    let (server, image) = registry_with_image(&[KIB]);
    let daemon = with_hosts_file(HOST, &format!("server = {:?}", server.url())).start();

    app(&daemon).pull("v1", &image).unwrap();
    daemon.client("REGISTRY.test", APP).manifest("v1").head().assert_status(404);
}

#[test]
fn a_lazy_snapshotter_is_challenged_only_if_it_names_the_registry() {
    let registry = hub();
    let layer = &push_private_image(&registry).layers[0];
    let daemon = nearpull(&registry).set("default_registry", HOST).start();
    let soci = |call: Call| call.header("User-Agent", "soci-snapshotter/v0.9.0").get();
    let [unnamed, named] =
        [APP.into(), format!("{HOST}/{APP}")].map(|path| Client::new(daemon.address(), &path));

    for answer in [unnamed.blob(layer).range("bytes=0-1").get(), soci(unnamed.manifest("v1"))] {
        assert!(answer.assert_status(404).text().contains("name the registry in the path"));
    }
    soci(named.blob(layer)).assert_status(401);
    unnamed.manifest("v1").get().assert_status(401);
}

#[test]
fn a_listed_mirror_that_wants_a_login_is_not_gone_round() {
    let ((registry, image), mirror) = (registry_with_image(&[KIB]), hub());
    push_private_image(&mirror);
    let hosts = format!("server = {:?}\n[host.{:?}]", registry.url(), mirror.url());
    let daemon = started(&with_hosts_file(HOST, &hosts));

    for call in
        [app(&daemon).manifest("v1"), app(&daemon).manifest(image.digest()), app(&daemon).blob(&image.config)]
    {
        assert!(call.get().assert_status(404).text().contains("wants a login"));
    }

    assert_eq!(registry.count(When::any()), 0);
    assert!(json(&daemon, "status")["registries"][0]["stepped_aside"].to_string().contains("wants a login"));
}

//! Only an answer that is provably the object asked for counts as the registry's word, and only for the identity
//! that got it.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use nearpull_testkit::{
    Auth, Blob, Call, Client, Daemon, Fault, Finish, Image, KIB, Registry, Reply, Setup, When, eventually,
    in_parallel,
};
use serde_json::{Value, json};

use crate::{gateway::Page, scene::*};

/// A registry with the private `team/app` and the public `public`, and a proxy that has cached both.
struct Scene {
    registry: Registry,
    daemon: Daemon,
    private: Image,
    public: Image,
}

impl Scene {
    fn new(auth: Auth) -> Self {
        let registry = Registry::with().auth(auth).start();
        let (private, public) = (push_private_image(&registry), Image::new(&[KIB]));
        registry.push("public", "v1", &public);
        let daemon = nearpull(&registry).start();
        app_as(&daemon, "alice").pull("v1", &private).unwrap();
        daemon.client(HOST, "public").pull("v1", &public).unwrap();
        daemon.wait_until_stored(HOST, private.blobs().chain(public.blobs()));
        Self { registry, daemon, private, public }
    }

    #[track_caller]
    fn assert_closed_to(&self, stranger: &Client, when: &str) {
        let Image { manifest, layers, .. } = &self.private;
        assert!(!delivers(&stranger.blob(&layers[0]), &layers[0]), "the layer leaked {when}");
        assert!(
            !delivers(&stranger.manifest(manifest.digest()), &manifest.content),
            "the manifest leaked {when}"
        );
    }

    /// Has `stranger` send `probes` while a gateway shows `page`. The private image must stay closed to it then,
    /// once the page has gone, after a restart, and in an outage.
    fn assert_page_opens_nothing(
        mut self,
        page: Page,
        stranger: impl Fn(&Daemon) -> Client,
        probes: impl Fn(&Client, &Image) -> Vec<(&'static str, Call)>,
    ) {
        let client = stranger(&self.daemon);
        self.registry.always(When::any(), page.fault());
        let probes = probes(&client, &self.private);
        in_parallel(probes.len(), |index| drop(probes[index].1.try_send(probes[index].0)));
        self.assert_closed_to(&client, &format!("during {page:?}"));

        self.registry.behave();
        self.assert_closed_to(&client, &format!("after {page:?}"));
        self.daemon = self.daemon.restart();
        self.assert_closed_to(&stranger(&self.daemon), &format!("after {page:?} and a restart"));
        self.registry.stop();
        self.assert_closed_to(&stranger(&self.daemon), &format!("after {page:?}, in an outage"));
    }
}

fn delivers(call: &Call, content: &Blob) -> bool {
    call.try_open("GET").is_ok_and(|mut response| response.verify_to(content, 32).is_ok())
}

/// A HEAD and a GET of a tag, of manifests and blobs that are and are not cached, and of ranges.
fn every_probe(client: &Client, image: &Image) -> Vec<(&'static str, Call)> {
    let unknown = Blob::generate(KIB);
    let calls = [
        client.manifest("v1"),
        client.manifest(image.digest()),
        client.manifest(unknown.digest()),
        client.blob(&image.config),
        client.blob(&unknown),
        client.blob(&unknown).range("1-9"),
        client.blob(&unknown).range("999999-"),
    ];
    calls.into_iter().flat_map(|call| [("HEAD", call.clone()), ("GET", call)]).collect()
}

/// Runs `check` on a scene of its own for each page. The two kinds of authentication take turns.
fn for_each_page(check: impl Fn(Scene, Page) + Sync) {
    in_parallel(Page::ALL.len(), |index| {
        check(Scene::new([Auth::Basic, Auth::Bearer][index % 2]), Page::ALL[index])
    });
}

#[test]
fn one_anonymous_head_during_a_sign_in_page_opens_nothing() {
    let head = |client: &Client, _: &Image| vec![("HEAD", client.manifest("v1"))];
    Scene::new(Auth::Basic).assert_page_opens_nothing(Page::Json, app, head);
}

#[test]
fn a_gateways_page_does_not_make_a_repository_public() {
    for_each_page(|scene, page| scene.assert_page_opens_nothing(page, app, every_probe));
}

#[test]
fn a_gateways_page_does_not_vouch_for_a_credential() {
    let forger = |daemon: &Daemon| app(daemon).presenting("Bearer made-up");
    for_each_page(|scene, page| scene.assert_page_opens_nothing(page, forger, every_probe));
}

#[test]
fn a_gateways_page_does_not_link_private_content_to_a_public_repository() {
    let probes = |client: &Client, image: &Image| {
        vec![("HEAD", client.blob(&image.layers[0])), ("HEAD", client.manifest(image.digest()))]
    };
    for_each_page(|scene, page| {
        scene.assert_page_opens_nothing(page, |daemon| daemon.client(HOST, "public"), probes)
    });
}

/// Anyone who has seen the page knows its digest, and then the answer does match what was asked for.
#[test]
fn asking_for_the_page_by_its_own_digest_opens_nothing() {
    for page in [Page::Json, Page::Empty] {
        let probes = |client: &Client, _: &Image| {
            let digest = page.body();
            vec![("GET", client.blob(&digest)), ("GET", client.manifest(digest.digest()))]
        };
        Scene::new(Auth::Basic).assert_page_opens_nothing(page, app, probes);
    }
}

/// Writes a note as release 0.1.0 did, under the SHA-256 of its subject.
fn write_old_note(setup: &Setup, directory: &str, subject: &str, note: &Value) {
    let directory = setup.cache_dir().join("v1").join(directory).join(HOST);
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join(Blob::of(subject.to_owned()).digest().replace(':', "-")), note.to_string())
        .unwrap();
}

#[test]
fn a_wrong_public_note_of_the_first_release_is_corrected_and_no_page_renews_it() {
    let mut scene = Scene::new(Auth::Basic);
    scene.daemon.stop();
    let an_hour_ago = SystemTime::now() - Duration::from_secs(3600);
    let note = json!({ "name": format!("{HOST}/{APP}"), "checked": an_hour_ago });
    write_old_note(&scene.daemon.setup, "public", APP, &note);
    scene.daemon = scene.daemon.setup.start();

    scene.registry.always(When::any(), Page::Json.fault());
    drop(app(&scene.daemon).manifest("v1").try_send("HEAD"));
    scene.registry.behave();

    let layer = app(&scene.daemon).blob(&scene.private.layers[0]);
    eventually("the layer is refused", || layer.get().status == 401);
    scene.registry.stop();
    scene.daemon = scene.daemon.restart();
    scene.assert_closed_to(&app(&scene.daemon), "in an outage, after the note was corrected");
}

#[test]
fn a_wrong_link_of_the_first_release_is_corrected_once_the_registry_can_be_asked() {
    let mut scene = Scene::new(Auth::Basic);
    scene.daemon.stop();
    let (name, layer) = (format!("{HOST}/public"), &scene.private.layers[0]);
    for (directory, digest, note) in [
        (
            "blob-links",
            layer.digest(),
            json!({ "name": name, "digest": layer.digest(), "size": layer.size() }),
        ),
        ("manifest-links", scene.private.digest(), json!({ "name": name, "digest": scene.private.digest() })),
    ] {
        write_old_note(&scene.daemon.setup, directory, &format!("public@{digest}"), &note);
    }
    scene.daemon = scene.daemon.setup.start();
    let public = scene.daemon.client(HOST, "public");

    public.pull("v1", &scene.public).unwrap();

    scene.assert_closed_to(&public, "through an old link");
    scene.registry.stop();
    scene.assert_closed_to(&public, "in an outage, after the link was corrected");
}

/// `team/app:v1` is public at the registry. A mirror that may resolve also has `team/app:secret`, and answers
/// only requests that carry the node's header.
fn mirror_with_a_secret() -> (Registry, Registry, Image, Daemon) {
    let ((registry, public), mirror) = (registry_with_image(&[KIB]), Registry::start());
    let secret = Image::new(&[64 * KIB]);
    mirror.push(APP, "v1", &public);
    mirror.push(APP, "secret", &secret);
    let keyed = Fault::edit(|request, reply| match request.headers.get("x-key") {
        Some("right") => reply,
        _ => Reply::error(401, "UNAUTHORIZED"),
    });
    mirror.always(When::any(), keyed);
    let settings = "resolve = true\nheaders = { X-Key = 'right' }";
    let daemon = with_mirror(nearpull(&registry), &mirror.url(), settings).start();
    warm_image(&daemon, &public);
    (registry, mirror, secret, daemon)
}

#[track_caller]
fn assert_secret_is_closed(daemon: &Daemon, secret: &Image) {
    for stranger in [app(daemon), app(daemon).presenting("Bearer made-up")] {
        for blob in secret.blobs() {
            assert!(!delivers(&stranger.blob(blob), blob), "{blob:?} leaked");
            assert_ne!(stranger.blob(blob).range("1-9").get().status, 206);
            assert_ne!(stranger.blob(blob).head().status, 200);
        }
        for reference in [secret.digest(), "secret"] {
            assert!(!delivers(&stranger.manifest(reference), &secret.manifest.content), "{reference} leaked");
        }
    }
}

#[test]
fn a_mirrors_login_fetches_nothing_for_a_caller_who_lacks_it() {
    let (registry, _mirror, secret, daemon) = mirror_with_a_secret();

    assert_secret_is_closed(&daemon, &secret);

    registry.stop();
    assert_secret_is_closed(&daemon, &secret);
}

#[test]
fn what_was_warmed_with_a_mirrors_login_stays_closed_under_a_public_repository() {
    let (registry, _mirror, secret, daemon) = mirror_with_a_secret();
    let mut warm = daemon.setup.program();
    warm.args(["warm", "registry.test/team/app:secret", "--cache-dir"]).arg(daemon.setup.cache_dir());
    eventually("the operator has warmed the image", || warm.finish().status.success());

    assert_secret_is_closed(&daemon, &secret);

    registry.stop();
    assert_secret_is_closed(&daemon.restart(), &secret);
}

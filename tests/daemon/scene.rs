//! The cast of most tests: the repository `team/app` at the registry `registry.test`.

use nearpull_testkit::{Auth, Blob, Client, Daemon, Image, KIB, MIB, Registry, Setup};

pub const HOST: &str = "registry.test";
pub const APP: &str = "team/app";

pub const HIT: &str = "nearpull; hit";
pub const REVALIDATED: &str = "nearpull; hit; detail=revalidated";
pub const STALE: &str = "nearpull; hit; detail=stale";
pub const STORED: &str = "nearpull; fwd=miss; stored";
pub const COLLAPSED: &str = "nearpull; fwd=miss; collapsed";
pub const PASSED: &str = "nearpull; fwd=miss";
pub const BYPASSED: &str = "nearpull; fwd=bypass";

/// A timeout that a test sits out.
pub const SOON: &str = "1s";
/// A timeout past the test's own deadline: waiting for it fails the test, with no clock to read.
pub const NEVER: &str = "10m";

/// No timeout fires on a busy machine unless the test shortens it. Nor is a blob split into ranges, which depends on
/// measured rates, unless the test asks for that [`with_ranges`].
pub fn unconfigured() -> Setup {
    Setup::new(env!("CARGO_BIN_EXE_nearpull"))
        .set("watchdog", NEVER)
        .set("shutdown_grace", NEVER)
        .set("cache.min_free", "1MiB")
        .set("access.credential_ttl", NEVER)
        .set("upstream.connect_timeout", NEVER)
        .set("upstream.answer_timeout", NEVER)
        .set("upstream.stall_timeout", NEVER)
        .set("upstream.stale_after", NEVER)
        .set("upstream.connections_per_blob", 1)
}

pub fn with_ranges(registry: &Registry) -> Setup {
    nearpull(registry).unset("upstream.connections_per_blob")
}

/// Each connection is capped, which is when more of them pay.
pub fn distant_registry() -> Registry {
    Registry::with().connection_rate(2 * MIB).start()
}

pub fn distant_hub() -> Registry {
    Registry::with().auth(Auth::Bearer).cdn().connection_rate(2 * MIB).start()
}

pub fn nearpull(registry: &Registry) -> Setup {
    unconfigured().registry(HOST, registry)
}

pub fn app(daemon: &Daemon) -> Client {
    daemon.client(HOST, APP)
}

pub fn push_blob(registry: &Registry, size: u64) -> Blob {
    let blob = Blob::generate(size);
    registry.push_blob(APP, &blob);
    blob
}

/// Pushes `team/app:v1`.
pub fn push_image(registry: &Registry, layers: &[u64]) -> Image {
    let image = Image::new(layers);
    registry.push(APP, "v1", &image);
    image
}

pub fn registry_with_blob(size: u64) -> (Registry, Blob) {
    let registry = Registry::start();
    let blob = push_blob(&registry, size);
    (registry, blob)
}

pub fn registry_with_image(layers: &[u64]) -> (Registry, Image) {
    let registry = Registry::start();
    let image = push_image(&registry, layers);
    (registry, image)
}

/// Tokens and a CDN, as the large public registries have.
pub fn hub() -> Registry {
    Registry::with().auth(Auth::Bearer).cdn().start()
}

/// Pushes `team/app:v1` for alice, bob and robot to read, but not mallory. See [`password`].
pub fn push_private_image(registry: &Registry) -> Image {
    for user in ["alice", "bob", "robot", "mallory"] {
        registry.set_user(user, &password(user));
    }
    registry.make_private(APP, &["alice", "bob", "robot"]);
    push_image(registry, &[64 * KIB])
}

pub fn password(user: &str) -> String {
    format!("secret-of-{user}")
}

pub fn app_as(daemon: &Daemon, user: &str) -> Client {
    app(daemon).with_login(user, &password(user))
}

/// Gives the node robot's login.
pub fn with_node_login(setup: Setup) -> Setup {
    let file = setup.write("password", password("robot") + "\n");
    setup.set_for(HOST, "username", "robot").set_for(HOST, "password_file", file)
}

/// Adds a mirror of `registry.test`, with more of its keys in `settings`.
pub fn with_mirror(setup: Setup, url: &str, settings: &str) -> Setup {
    let timeout = if settings.contains("timeout") { String::new() } else { format!("timeout = {NEVER:?}") };
    setup.tables(&format!("[[registry.{HOST:?}.mirror]]\nurl = {url:?}\n{timeout}\n{settings}"))
}

#[track_caller]
pub fn warm_blob(daemon: &Daemon, blob: &Blob) {
    app(daemon).blob(blob).open().verify(blob).unwrap();
    daemon.wait_until_stored(HOST, [blob]);
}

#[track_caller]
pub fn warm_image(daemon: &Daemon, image: &Image) {
    app(daemon).pull("v1", image).unwrap();
    daemon.wait_until_stored(HOST, image.blobs());
}

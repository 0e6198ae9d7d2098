//! The real daemons and scripted servers that the steps are performed on.

use std::{collections::HashMap, fs, io::Read as _, thread, time::Duration};

use nearpull_admin::{PrefetchAccess, PrefetchKind};
use nearpull_testkit::{
    Auth, Bucket, Client, Daemon, Fault, Finish, Image, KIB, Registry, Reply, Setup, When, basic, eventually,
    in_parallel,
};

use nearpull_upstream::Login;

use super::steps::*;
use crate::{
    cluster::{Cluster, wait_for_peers},
    prefetch::Prefetch,
    scene::*,
};

const SHORT_TTL: Duration = Duration::from_millis(300);
/// For the checks that a proxy finishes after it has answered.
const MARGIN: Duration = Duration::from_millis(400);
/// More than any page shares with a manifest by chance.
const TELLING_BYTES: u64 = 64;

pub struct World {
    layout: Layout,
    nodes: Vec<Daemon>,
    registry: Registry,
    mirror: Registry,
    images: HashMap<Content, Image>,
    /// A user presents the same credential throughout, so that the proxy can remember it.
    credentials: HashMap<(&'static str, Repository), String>,
    _cluster: Cluster,
    _bucket: Bucket,
}

fn name(repository: Repository) -> String {
    format!("team/{repository:?}").to_lowercase()
}

fn wrapped(user: &str) -> String {
    Login::wrap(Some(&Login::Password { username: user.into(), password: password(user) }))
}

fn tag(content: Content) -> String {
    format!("{content:?}").replace(['(', ')'], "")
}

impl World {
    pub fn start(layout: Layout) -> Self {
        let options = Registry::with().auth(layout.auth);
        let (registry, mirror) =
            (if layout.cdn { options.cdn() } else { options }.start(), Registry::start());
        let images = HashMap::from(CONTENTS.map(|content| (content, Image::new(&[20 * KIB]))));
        let mut credentials = HashMap::new();
        for repository in REPOSITORIES {
            let own = Content::Of(repository);
            registry.push(&name(repository), &tag(own), &images[&own]);
            images.iter().for_each(|(content, image)| mirror.push(&name(repository), &tag(*content), image));
            if repository != Repository::Open {
                registry.make_private(&name(repository), FIRST_READERS);
            }
            for user in ["alice", "bob", NODE_USER] {
                registry.set_user(user, &password(user));
                let credential = match layout.auth {
                    Auth::Bearer => registry.bearer(Some(user), &name(repository)),
                    _ => basic(user, &password(user)),
                };
                credentials.insert((user, repository), credential);
            }
        }
        let (cluster, bucket) = (Cluster::of(layout.nodes), Bucket::start());
        let configure = |setup| configure(setup, layout, &mirror, &bucket);
        let nodes = match layout.nodes {
            1 => vec![configure(nearpull(&registry)).start()],
            _ => cluster.start_with(&registry, configure),
        };
        let world =
            Self { layout, nodes, registry, mirror, images, credentials, _cluster: cluster, _bucket: bucket };
        world.trouble_mirror(None);
        world
    }

    /// Returns the reads that received something of their object.
    pub fn perform(&mut self, step: &Step) -> Vec<Read> {
        match *step {
            Step::Read(ref reads) => {
                let served =
                    in_parallel(reads.len(), |index| self.is_served(&reads[index]).then_some(reads[index]));
                return served.into_iter().flatten().collect();
            }
            Step::SetReaders(repository, Some(readers)) => {
                self.registry.make_private(&name(repository), readers)
            }
            Step::SetReaders(repository, None) => self.registry.make_public(&name(repository)),
            Step::AtRegistry(trouble) => self.trouble_registry(trouble),
            Step::AtMirror(trouble) => self.trouble_mirror(trouble),
            Step::Warm { node, repository, content } => {
                let (setup, image) =
                    (&self.nodes[node].setup, format!("{HOST}/{}:{}", name(repository), tag(content)));
                setup.program().args(["warm", &image, "--cache-dir"]).arg(setup.cache_dir()).finish();
            }
            Step::Prefetch { node, repository, content } => {
                let mut prefetch = Prefetch::new(&self.nodes[node], PrefetchKind::Bound, "v1");
                prefetch.request.image =
                    format!("{HOST}/{}@{}", name(repository), self.images[&content].digest())
                        .parse()
                        .unwrap();
                for access in
                    [PrefetchAccess::Hint, PrefetchAccess::Secret(wrapped("alice")), PrefetchAccess::Node]
                {
                    prefetch.request.access = access;
                    let _ = prefetch.all();
                }
            }
            Step::Restart { node, by_kill } => {
                let daemon = &mut self.nodes[node];
                if by_kill {
                    daemon.kill()
                } else {
                    assert!(daemon.stop().success())
                }
                *daemon = daemon.setup.start();
            }
            Step::Replace { node } => {
                // It finishes its uploads first.
                let daemon = &mut self.nodes[node];
                assert!(daemon.stop().success());
                fs::remove_dir_all(daemon.setup.cache_dir()).unwrap();
                *daemon = daemon.setup.start();
                self.nodes
                    .iter()
                    .filter(|_| self.nodes.len() > 1)
                    .for_each(|it| wait_for_peers(it, self.nodes.len()));
            }
            Step::OutlastTtls => thread::sleep(SHORT_TTL + MARGIN),
        }
        Vec::new()
    }

    fn trouble_registry(&self, trouble: Option<Trouble>) {
        self.registry.stop();
        self.registry.behave();
        start_with(&self.registry, trouble);
        // For a proxy an outage lasts until it has noticed the end.
        for node in self.nodes.iter().filter(|_| trouble.is_none()) {
            let list = node.client(HOST, &name(Repository::Open)).path("tags/list");
            eventually("the registry is reached again", || list.get().status == 200);
        }
    }

    fn trouble_mirror(&self, trouble: Option<Trouble>) {
        self.mirror.stop();
        self.mirror.behave();
        if self.layout.mirror.is_some_and(|mirror| mirror.needs_login) && trouble.is_none() {
            let keyed = Fault::edit(|request, reply| match request.headers.get("x-key") {
                Some("right") => reply,
                _ => Reply::error(401, "UNAUTHORIZED"),
            });
            self.mirror.if_asked(When::any(), keyed);
        }
        start_with(&self.mirror, trouble);
    }

    fn client(&self, Read { wish, node, .. }: &Read) -> Client {
        let daemon = &self.nodes[*node];
        eventually("both listeners are open", || daemon.addresses().len() >= 2);
        let client =
            Client::new(daemon.addresses()[usize::from(wish.is_pod)], &name(wish.repository)).ns(HOST);
        match wish.caller {
            Caller::Anonymous => client,
            Caller::Forger => client.presenting("Bearer made-up"),
            Caller::User(user) => client.presenting(&self.credentials[&(user, wish.repository)]),
            Caller::Login(user) => client.presenting(&format!("Bearer {}", wrapped(user))),
        }
    }

    /// Whether a GET brought the object's bytes, or a HEAD its size.
    pub fn is_served(&self, read: &Read) -> bool {
        let (client, image) = (self.client(read), &self.images[&read.wish.content]);
        let (manifest, layer) = (&image.manifest.content, &image.layers[0]);
        let (call, object) = match read.object {
            Object::Tag => (client.manifest(&tag(read.wish.content)), manifest),
            Object::Manifest => (client.manifest(image.digest()), manifest),
            Object::Config => (client.blob(&image.config), &image.config),
            Object::Layer => (client.blob(layer), layer),
            Object::RangeOfLayer => (client.blob(layer).range("1-"), layer),
        };
        let Ok(mut response) = call.try_open(read.method) else { return false };
        if read.method == "HEAD" {
            return response.status == 200
                && response.headers.get("content-length") == Some(&object.size().to_string());
        }
        // What came before a cut was received all the same.
        let mut body = Vec::new();
        let _ = response.read_to_end(&mut body);
        body.len() as u64 >= TELLING_BYTES && object.has(u64::from(response.status == 206), &body)
    }
}

/// Starts a stopped server, unless the trouble is that it is down.
fn start_with(server: &Registry, trouble: Option<Trouble>) {
    match trouble {
        Some(Trouble::Down) => return,
        Some(Trouble::Status(status)) => server.if_asked(When::any(), Fault::status(status)),
        Some(Trouble::Page(page)) => server.if_asked(When::any(), page.fault()),
        Some(Trouble::Deleted) => server.if_asked(When::any(), Fault::status(404)),
        None => {}
    }
    server.resume();
}

fn configure(mut setup: Setup, layout: Layout, mirror: &Registry, bucket: &Bucket) -> Setup {
    let ttl = match layout.ttls {
        Ttls::Zero => "1ns".into(),
        Ttls::Short => format!("{}ms", SHORT_TTL.as_millis()),
        Ttls::Endless => NEVER.into(),
    };
    if layout.node_login {
        setup = with_node_login(setup);
    }
    if layout.nodes > 1 {
        setup = setup
            .set("peers.private", layout.peers_share_private)
            .set("peers.tags_in_outage", layout.tags_in_outage);
    }
    if layout.bucket != Covers::Nothing {
        setup = setup.bucket(bucket).set("bucket.private", layout.bucket == Covers::All);
    }
    if layout.keep != Covers::Nothing {
        setup = setup.set("keep.images", [HOST]).set("keep.private", layout.keep == Covers::All);
    }
    if let Some(Mirror { resolves, needs_login }) = layout.mirror {
        let login = if needs_login { "headers = { X-Key = 'right' }" } else { "" };
        setup = with_mirror(setup, &mirror.url(), &format!("resolve = {resolves}\n{login}"));
    }
    setup
        .set("access.public_ttl", &ttl)
        .set("access.credential_ttl", &ttl)
        .set("pods.listen", "127.0.0.1:0")
        .set("pods.registries", [HOST])
        .set_for(HOST, "share_private", layout.share_private)
}

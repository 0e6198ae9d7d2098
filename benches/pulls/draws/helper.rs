//! The bucket or the peer of a draw, which has the images or is getting them.

use std::{fs, path::Path, thread, time::Duration};

use nearpull_testkit::{
    Authority, Bucket, BucketFault, Call, Daemon, Image, Port, Registry, Runtime, Setup, When, eventually,
};

use super::{draw::Helper, trial::repository};
use crate::HOST;

/// What must go on running during the pull.
#[derive(Default)]
pub struct Helping {
    _bucket: Option<Bucket>,
    _peer: Option<(Daemon, Registry, [Port; 2])>,
}

impl Helping {
    /// Returns the empty nearpull that is measured.
    pub fn start(
        helper: Option<Helper>,
        images: &[Image],
        registry: &Registry,
        nearpull: &Path,
    ) -> (Daemon, Self) {
        let setup = |registry| Setup::new(nearpull).set("cache.min_free", "1GiB").registry(HOST, registry);
        let Some(helper) = helper else { return (setup(registry).start(), Self::default()) };
        // The helper has a registry of its own, so that its traffic does not count.
        let own = match helper {
            Helper::Peer(Some(rate)) => Registry::with().total_rate(rate).start(),
            _ => Registry::start(),
        };
        images.iter().enumerate().for_each(|(index, image)| own.push(&repository(index), "v1", image));
        let fill = |daemon: &Daemon| {
            for (index, image) in images.iter().enumerate() {
                daemon.client(HOST, &repository(index)).pull("v1", image).unwrap();
                daemon.wait_until_stored(HOST, image.blobs());
            }
        };
        if let Helper::Bucket(rate) = helper {
            let bucket = Bucket::start();
            let mut first = setup(&own).bucket(&bucket).start();
            fill(&first);
            first.stop();
            bucket.script(move |_| rate.map(BucketFault::Rate));
            return (setup(registry).bucket(&bucket).start(), Self { _bucket: Some(bucket), _peer: None });
        }
        let ports = [(); 2].map(|()| Port::reserve());
        let [peer, daemon] = as_peers([setup(&own), setup(registry)], &ports);
        if matches!(helper, Helper::Peer(None)) {
            fill(&peer);
        } else {
            let (client, image) = (peer.client(HOST, &repository(0)), images[0].clone());
            // It ends with the peer.
            thread::spawn(move || {
                client
                    .pull_like(Runtime::Containerd, &image)
                    .leaving_after(Duration::from_secs(120))
                    .run("v1")
            });
            eventually("the peer has begun", || {
                images[0].layers.iter().any(|it| own.count(When::blob(it)) > 0)
            });
        }
        (daemon, Self { _bucket: None, _peer: Some((peer, own, ports)) })
    }
}

fn as_peers(setups: [Setup; 2], ports: &[Port; 2]) -> [Daemon; 2] {
    let (authority, members) =
        (Authority::generate(), ports.each_ref().map(|port| port.address().to_string()));
    let (identity, mut addresses) = (authority.issue("nearpull-peer"), members.iter());
    let nodes = setups.map(|setup| {
        for (name, file) in
            [("ca.crt", &authority.file()), ("tls.crt", &identity.cert), ("tls.key", &identity.key)]
        {
            setup.write(&format!("peer/{name}"), fs::read(file).unwrap());
        }
        setup
            .set("peers.listen", addresses.next().unwrap())
            .set("peers.members", &members)
            .set("peers.tls_dir", "peer")
            .start()
    });
    let sees_both = |node: &Daemon| {
        Call::new(node.address(), "/metrics").get().text().contains("nearpull_peers{state=\"up\"} 2")
    };
    eventually("the peers are up", || nodes.iter().all(sees_both));
    nodes
}

//! The contenders, behind one interface.

use std::{
    fmt::{self, Display},
    path::Path,
};

use nearpull_testkit::{
    Blob, Client, Daemon, Process, Registry, Setup, When, eventually, real::Distribution,
};

use crate::{APP, Bench, HOST, nginx::Nginx};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Direct,
    Nearpull,
    /// An earlier build of nearpull.
    Baseline,
    Nginx,
    Distribution,
}

pub struct Cache {
    kind: Kind,
    pub client: Client,
    pub running: Running,
}

pub enum Running {
    Direct,
    Nearpull(Daemon),
    Nginx(Nginx),
    Distribution(Distribution),
}

impl Bench {
    pub fn caches(&self) -> Vec<Kind> {
        match self.options.baseline {
            Some(_) => vec![Kind::Nearpull, Kind::Baseline],
            None => vec![Kind::Nearpull, Kind::Nginx, Kind::Distribution],
        }
    }

    pub fn direct_and_caches(&self) -> Vec<Kind> {
        [vec![Kind::Direct], self.caches()].concat()
    }

    /// This build or the baseline, with every default.
    pub fn build(&self, kind: Kind, registry: &Registry) -> Setup {
        match self.options.baseline.as_ref().filter(|_| kind == Kind::Baseline) {
            Some(baseline) => Setup::new(baseline).registry(HOST, registry),
            None => self.nearpull(registry),
        }
    }

    /// With every default, logging included.
    pub fn nearpull(&self, registry: &Registry) -> Setup {
        Setup::new(&self.options.nearpull).registry(HOST, registry)
    }

    /// An empty cache before `registry`.
    pub fn start(&self, kind: Kind, registry: &Registry) -> Cache {
        let running = match kind {
            Kind::Direct => Running::Direct,
            Kind::Nearpull | Kind::Baseline => Running::Nearpull(self.build(kind, registry).start()),
            Kind::Nginx => Running::Nginx(Nginx::start(registry)),
            Kind::Distribution => {
                Running::Distribution(Distribution::start_with(&self.sandbox, |config, _| {
                    config["proxy"]["remoteurl"] = registry.url().into();
                    config["log"]["accesslog"]["disabled"] = true.into();
                    config["storage"]["cache"]["blobdescriptor"] = "inmemory".into();
                }))
            }
        };
        let address = match &running {
            Running::Direct => registry.address(),
            Running::Nearpull(daemon) => daemon.address(),
            Running::Nginx(nginx) => nginx.address(),
            Running::Distribution(distribution) => distribution.address(),
        };
        registry.forget();
        Cache { kind, client: Client::new(address, APP).ns(HOST), running }
    }
}

impl Cache {
    pub fn process(&self) -> Option<&Process> {
        match &self.running {
            Running::Direct => None,
            Running::Nearpull(daemon) => Some(daemon),
            Running::Nginx(nginx) => Some(&nginx.process),
            Running::Distribution(distribution) => Some(&distribution.process),
        }
    }

    pub fn dir(&self) -> Option<&Path> {
        match &self.running {
            Running::Direct => None,
            Running::Nearpull(daemon) => Some(daemon.setup.cache_dir()),
            Running::Nginx(nginx) => Some(nginx.dir()),
            Running::Distribution(distribution) => Some(distribution.dir()),
        }
    }

    pub fn cpu_seconds(&self) -> f64 {
        self.process().map_or(f64::NAN, |process| process.cpu_time().as_secs_f64())
    }

    pub fn get(&self, blob: &Blob) {
        self.client.blob(blob).open().verify(blob).unwrap();
    }

    /// Asks for the blob until the registry no longer hears of it.
    pub fn warm(&self, registry: &Registry, blob: &Blob) {
        self.get(blob);
        if let Running::Nearpull(daemon) = &self.running {
            daemon.wait_until_stored(HOST, [blob]);
        }
        eventually("the blob is cached", || {
            registry.forget();
            self.get(blob);
            registry.count(When::any()) == 0
        });
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Direct => "no cache",
            Self::Nearpull => "nearpull",
            Self::Baseline => "baseline",
            Self::Nginx => "nginx",
            Self::Distribution => "docker-registry",
        })
    }
}

impl Display for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.fmt(f)
    }
}

use std::{
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} was changed by another program meanwhile, and is left as it is; try again", path.display())]
    Raced { path: PathBuf },
    #[error(
        "found no container runtime on this machine: looked for containerd, k3s, RKE2, MicroK8s, k0s, Talos and \
         CRI-O; pass --runtime or --hosts-dir"
    )]
    NoRuntime,
    #[error("there is no certificate by which the runtime could know nearpull")]
    NoCertificate,
    #[error("{} holds {name:?}, which is not nearpull's; give the cache a directory of its own", path.display())]
    SharedDirectory { path: PathBuf, name: OsString },
    #[error("{} is kept, since a proxy or an agent still uses it; stop them first", path.display())]
    CacheInUse { path: PathBuf },
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.into(), cause }
    }
}

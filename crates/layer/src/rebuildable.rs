//! The parent's side of rebuilding a layer's archive.

use std::{
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    sync::Arc,
};

use crate::{
    Extractor,
    declined::{Attempt, Result},
    extractor::Permits,
    process::{Place, Process},
    protocol::{Rebuild, Task},
    recipe::Step,
};

/// A layer's directory and its recipe. Both are open, so they may be renamed.
#[derive(Debug, Clone)]
pub struct Rebuildable(Arc<(File, File)>);

impl Rebuildable {
    pub fn open(root: &Path, recipe: &Path) -> io::Result<Self> {
        Ok(Self(Arc::new((File::open(root)?, File::open(recipe)?))))
    }

    /// Whether it has been removed from the disk.
    pub fn is_gone(&self) -> bool {
        !self.0.1.metadata().is_ok_and(|recipe| recipe.nlink() > 0)
    }

    /// Says in the recipe that the archive has matched its diffID, which lets those who follow it finish.
    pub(crate) fn seal(recipe: &Path) -> io::Result<()> {
        let mut step = Vec::new();
        Step::End.encode(&mut step);
        File::options().append(true).open(recipe)?.write_all(&step)
    }
}

impl Extractor {
    /// Sends the archive from `offset` on to `out`, as the chunked body of an HTTP request. If it `follows` a layer that is
    /// being extracted, it waits for the rest. It declines as `Corrupt` if the files have changed.
    pub async fn rebuild(&self, layer: &Rebuildable, offset: u64, follows: bool, out: OwnedFd) -> Result<()> {
        let (root, recipe) = &*layer.0;
        let place = Place::Within(format!("/proc/self/fd/{}", root.as_raw_fd()).into());
        let streams = (recipe.try_clone().or_cannot("open the recipe")?.into(), out.into());
        Process::start(self, place, Task::Rebuild(Rebuild { offset, follows }), streams, Permits::new())?
            .run()
            .await
            .map(drop)
    }
}

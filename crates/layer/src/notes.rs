//! What is written down about an archive as it is read, so that it can be put together again from the layer's files.

mod recorder;
mod tar_split;

pub use self::{recorder::Recorder, tar_split::TarSplit};
use crate::declined::Result;

#[derive(Default)]
pub struct Notes {
    /// For peers.
    pub recipe: Option<Recorder>,
    /// For containers/storage.
    pub tar_split: Option<TarSplit>,
}

impl Notes {
    /// Bytes that go into no file.
    pub fn literal(&mut self, bytes: &[u8]) -> Result<()> {
        self.recipe.iter_mut().for_each(|recipe| recipe.literal(bytes));
        self.tar_split.as_mut().map_or(Ok(()), |tar_split| tar_split.literal(bytes))
    }

    /// The headers of an entry have been read.
    pub fn entry(&mut self, name: &[u8]) -> Result<()> {
        self.tar_split.as_mut().map_or(Ok(()), |tar_split| tar_split.entry(name))
    }

    /// Bytes that go into the current entry's file.
    pub fn content(&mut self, offset: u64, bytes: &[u8]) {
        self.recipe.iter_mut().for_each(|recipe| recipe.content(offset, bytes));
        self.tar_split.iter_mut().for_each(|tar_split| tar_split.content(bytes));
    }

    /// Returns whether there is a whole recipe.
    pub fn finish(self) -> Result<bool> {
        self.tar_split.map_or(Ok(()), TarSplit::finish)?;
        Ok(self.recipe.is_some_and(Recorder::finish))
    }
}

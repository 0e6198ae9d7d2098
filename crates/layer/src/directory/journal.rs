//! The layer's directories in the archive's order, for the passes that come after its files. They are kept on disk
//! so that memory does not grow with their number.

use std::{
    fs::File,
    io::{BufRead, BufReader, BufWriter, Seek, Write},
};

use serde::{Deserialize, Serialize};

use crate::{
    archive::Attributes,
    declined::{Attempt, Result},
    protocol,
};

/// Each `path` is clean and has no symlink in it.
#[derive(Serialize, Deserialize)]
pub enum Record {
    /// The archive has an entry for the directory, under the name `listed_as` if that differs.
    Listed { path: Vec<u8>, listed_as: Option<Vec<u8>>, attributes: Attributes },
    /// The directory was created as the parent of another entry.
    Unlisted { path: Vec<u8> },
}

pub struct Journal<'a>(BufWriter<&'a File>);

impl<'a> Journal<'a> {
    pub fn new(file: &'a File) -> Self {
        Self(BufWriter::new(file))
    }

    pub fn append(&mut self, record: &Record) -> Result<()> {
        protocol::send(&mut self.0, record).or_cannot("write the list of directories")
    }

    pub fn close(mut self) -> Result<()> {
        self.0.flush().or_cannot("write the list of directories")
    }
}

pub fn read(mut file: &File) -> Result<impl Iterator<Item = Result<Record>>> {
    const READ: &str = "read the list of directories";
    file.rewind().or_cannot(READ)?;
    let lines = BufReader::new(file).lines();
    Ok(lines.map(|line| serde_json::from_str(&line.or_cannot(READ)?).or_cannot(READ)))
}

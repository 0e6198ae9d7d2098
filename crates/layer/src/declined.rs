//! Why a layer is left to the runtime.

use std::{fmt::Display, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub(crate) type Result<T> = std::result::Result<T, Declined>;

/// How many characters of a detail are kept. An archive chooses the names that appear in it.
const MAX_DETAIL: usize = 400;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reason {
    /// The stream is not valid gzip, zstd or tar.
    Corrupt,
    /// The runtime would refuse the archive, or might make something else of it.
    Unsupported,
    /// The uncompressed stream does not have the diffID that the image's config lists.
    WrongDiffId,
    /// The layer exceeds a limit that guards against bombs.
    TooLarge,
    /// The disk would fall below its floor of free space or inodes.
    DiskFull,
    /// The stream failed or ended early.
    Stream,
    /// Nothing was read or written for the stall timeout.
    Stalled,
    /// A fault of the node, such as a missing privilege or a killed process.
    Failed,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Corrupt => "corrupt",
            Self::Unsupported => "unsupported",
            Self::WrongDiffId => "wrong_diff_id",
            Self::TooLarge => "too_large",
            Self::DiskFull => "disk_full",
            Self::Stream => "stream",
            Self::Stalled => "stalled",
            Self::Failed => "failed",
        }
    }

    pub(crate) fn because(self, detail: impl Display) -> Declined {
        let printable = |character: char| if character.is_control() { '?' } else { character };
        let detail = detail.to_string().chars().take(MAX_DETAIL).map(printable).collect();
        Declined { reason: self, detail }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{detail}")]
pub struct Declined {
    pub reason: Reason,
    /// One short line. It may name a file of the image.
    pub detail: String,
}

impl Declined {
    /// Adds the name of the archive's entry that was being extracted.
    pub(crate) fn at(self, name: &[u8]) -> Self {
        self.reason.because(format_args!("{} (at \"{}\")", self.detail, name.escape_ascii()))
    }
}

/// Turns the failure of a system call into a reason to decline.
pub(crate) trait Attempt<T> {
    /// `action` completes the sentence "cannot ...".
    fn or_cannot(self, action: impl Display) -> Result<T>;

    /// For a call whose arguments come from the archive, which is then to blame for a bad name or value.
    fn or_cannot_apply(self, action: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Attempt<T> for std::result::Result<T, E> {
    fn or_cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|error| failure(&error.into(), action, &[]))
    }

    fn or_cannot_apply(self, action: &str) -> Result<T> {
        const BAD_ENTRY: &[Errno] =
            &[Errno::EXIST, Errno::INVAL, Errno::MLINK, Errno::NAMETOOLONG, Errno::NOENT, Errno::RANGE];
        self.map_err(|error| failure(&error.into(), action, BAD_ENTRY))
    }
}

fn failure(error: &io::Error, action: impl Display, unsupported: &[Errno]) -> Declined {
    let reason = match Errno::from_io_error(error) {
        Some(Errno::NOSPC | Errno::DQUOT) => Reason::DiskFull,
        Some(errno) if unsupported.contains(&errno) => Reason::Unsupported,
        _ => Reason::Failed,
    };
    reason.because(format_args!("cannot {action}: {error}"))
}

//! The directories that `install` had to create, such as a missing hosts directory, so that `uninstall` can remove them.
//!
//! Each holds an empty marker file, which no runtime reads.

use std::{
    cmp::Reverse,
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

const MARKER: &str = ".nearpull-created";

/// Creates `directory` and its missing parents, and marks each one that it creates.
pub(crate) fn create(directory: &Path) -> io::Result<()> {
    let missing: Vec<&Path> =
        directory.ancestors().take_while(|it| *it != Path::new("") && !it.exists()).collect();
    for directory in missing.into_iter().rev() {
        match fs::create_dir(directory) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
            result => result?,
        }
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
        fs::write(directory.join(MARKER), "")?;
    }
    Ok(())
}

/// Removes `directories` and their parents for as long as they are marked. One that now holds other files stays.
pub(crate) fn remove(directories: &[PathBuf]) {
    let unmark = |it: &&Path| fs::remove_file(it.join(MARKER)).is_ok();
    let mut marked = Vec::new();
    for directory in directories {
        marked.extend(directory.ancestors().take_while(unmark));
    }
    marked.sort_by_key(|directory| Reverse(directory.components().count()));
    marked.into_iter().for_each(|directory| _ = fs::remove_dir(directory));
}

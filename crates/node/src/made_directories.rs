//! The directories that `install` had to create, such as a missing hosts directory, so that `uninstall` can remove them.
//!
//! Each holds an empty marker file, which no runtime reads.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::Path,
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

/// Removes `directory` and its parents for as long as they are marked. One that now holds other files stays.
pub(crate) fn remove(directory: &Path) {
    for directory in directory.ancestors().take_while(|it| fs::remove_file(it.join(MARKER)).is_ok()) {
        _ = fs::remove_dir(directory);
    }
}

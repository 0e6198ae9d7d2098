//! The folders that `install` had to create, such as a missing hosts folder, so that `uninstall` can remove them.
//!
//! Each holds an empty marker file, which no runtime reads.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::Path,
};

const MARKER: &str = ".nearpull-created";

/// Creates `folder` and its missing parents, and marks each one that it creates.
pub(crate) fn create(folder: &Path) -> io::Result<()> {
    let missing: Vec<&Path> =
        folder.ancestors().take_while(|it| *it != Path::new("") && !it.exists()).collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
            result => result?,
        }
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        fs::write(folder.join(MARKER), "")?;
    }
    Ok(())
}

/// Removes `folder` and its parents for as long as they are marked. One that now holds other files stays.
pub(crate) fn remove(folder: &Path) {
    for folder in folder.ancestors().take_while(|it| fs::remove_file(it.join(MARKER)).is_ok()) {
        _ = fs::remove_dir(folder);
    }
}

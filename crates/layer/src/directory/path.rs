//! Paths within a layer, as bytes. A clean path has no `.`, no `..` and no empty name, and the root's is empty.

use crate::{Reason, declined::Result};

pub const WHITEOUT: &[u8] = b".wh.";
pub const OPAQUE: &[u8] = b".wh..wh..opq";
/// containerd puts the snapshot's path in front of an entry's, and fails where the two exceed 4,096 bytes.
const MAX_LENGTH: usize = 3072;

/// Each directory on a path holds a descriptor.
const MAX_DEPTH: usize = 128;

pub fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// Resolves `..` by the text alone, never above the root.
pub fn clean(path: &[u8]) -> Vec<u8> {
    let mut clean = Vec::with_capacity(path.len());
    for name in names(path) {
        match name {
            b".." => pop(&mut clean),
            _ => push(&mut clean, name),
        }
    }
    clean
}

pub fn push(path: &mut Vec<u8>, name: &[u8]) {
    if !path.is_empty() && !name.is_empty() {
        path.push(b'/');
    }
    path.extend_from_slice(name);
}

pub fn pop(path: &mut Vec<u8>) {
    path.truncate(split(path).0.len());
}

pub fn join(parent: &[u8], name: &[u8]) -> Vec<u8> {
    let mut path = parent.to_vec();
    push(&mut path, name);
    path
}

/// The parent's path and the last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (&[], path),
    }
}

pub fn check_length(length: usize) -> Result<()> {
    if length > MAX_LENGTH {
        return Err(Reason::TooLarge.because(format_args!("a path is longer than {MAX_LENGTH} bytes")));
    }
    Ok(())
}

pub fn check_depth(depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(
            Reason::TooLarge.because(format_args!("a path is more than {MAX_DEPTH} directories deep"))
        );
    }
    Ok(())
}

/// In `a/../b`, containerd sometimes follows a symlink `a` and sometimes drops it. A leading `..` is safe.
pub fn check_link_target(target: &[u8]) -> Result<()> {
    if names(target).skip_while(|&name| name == b"..").any(|name| name == b"..") {
        return Err(Reason::Unsupported.because("a link that must be followed has \"..\" after a name"));
    }
    Ok(())
}

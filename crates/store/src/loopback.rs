//! The certificate by which the runtime tells nearpull from anything else that may hold its port.
//!
//! It is made on the node, names one address, and is no authority, so it vouches for nothing else. It does not expire.
//! Whichever of the proxy, the agent and `install` comes first makes it. Every function blocks.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    net::IpAddr,
    os::unix::fs::{MetadataExt, fchown},
    path::{Path, PathBuf},
};

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use rustix::fs::{Mode, OFlags};

use crate::directory::prepare_run_dir;

const BEGIN: &str = "-----BEGIN CERTIFICATE-----\n";
const END: &str = "-----END CERTIFICATE-----\n";
const LONGEST_FILE: u64 = 16 << 10;

/// Both are PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

fn path(cache_dir: &Path, address: IpAddr) -> PathBuf {
    cache_dir.join(format!("run/tls-{}.pem", address.to_string().replace(':', "_")))
}

/// The identity for `address`, which is made if there is none or it is damaged.
pub fn identity(cache_dir: &Path, address: IpAddr) -> io::Result<Identity> {
    let path = path(cache_dir, address);
    let load = || match read(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => {
            create(cache_dir, &path, address, error.kind() == ErrorKind::InvalidData)?;
            read(&path)
        }
        result => result,
    };
    load().map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot get the loopback certificate {}: {error}", path.display()),
        )
    })
}

/// The certificate for `address`, if there is one that this user may read.
pub fn certificate(cache_dir: &Path, address: IpAddr) -> Option<String> {
    read(&path(cache_dir, address)).ok().map(|identity| identity.certificate)
}

/// Root reads this from a directory of the proxy's, and puts it into the runtime's configuration. So only base64 passes.
fn read(path: &Path) -> io::Result<Identity> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut text = String::new();
    File::from(rustix::fs::open(path, flags, Mode::empty())?).take(LONGEST_FILE).read_to_string(&mut text)?;
    let (body, key) =
        text.strip_prefix(BEGIN).and_then(|rest| rest.split_once(END)).ok_or(ErrorKind::InvalidData)?;
    let is_base64 = body.ends_with('\n')
        && body.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=\n".contains(&byte));
    if !is_base64 || KeyPair::from_pem(key).is_err() {
        return Err(ErrorKind::InvalidData.into());
    }
    Ok(Identity { certificate: [BEGIN, body, END].concat(), key: key.into() })
}

fn create(cache_dir: &Path, path: &Path, address: IpAddr, replaces: bool) -> io::Result<()> {
    let generate = || {
        let (key, mut params) = (KeyPair::generate()?, CertificateParams::new([address.to_string()])?);
        params.distinguished_name.push(DnType::CommonName, "nearpull");
        (params.is_ca, params.extended_key_usages) =
            (IsCa::ExplicitNoCa, vec![ExtendedKeyUsagePurpose::ServerAuth]);
        Ok::<_, rcgen::Error>(params.self_signed(&key)?.pem() + &key.serialize_pem())
    };
    let run = cache_dir.join("run");
    let is_new = !run.exists();
    if is_new {
        prepare_run_dir(cache_dir)?;
    }
    let mut file = tempfile::NamedTempFile::new_in(&run)?;
    file.write_all(generate().map_err(io::Error::other)?.as_bytes())?;
    file.as_file().sync_data()?;
    if rustix::process::geteuid().is_root() {
        let owner = fs::metadata(cache_dir)?;
        fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
        if is_new {
            std::os::unix::fs::lchown(&run, Some(owner.uid()), Some(owner.gid()))?;
        }
    }
    match if replaces { file.persist(path) } else { file.persist_noclobber(path) } {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn the_identity_lasts_until_it_is_damaged_and_no_other_text_passes_for_it() {
        let (dir, address) = (tempfile::tempdir().unwrap(), Ipv4Addr::LOCALHOST.into());
        assert_eq!(certificate(dir.path(), address), None);
        let first = identity(dir.path(), address).unwrap();
        assert_eq!(identity(dir.path(), address).unwrap().certificate, first.certificate);
        assert_eq!(path(dir.path(), address).metadata().unwrap().mode() & 0o077, 0);

        fs::write(path(dir.path(), address), format!("{BEGIN}'''\n[host.other]\n{END}{}", first.key))
            .unwrap();
        assert_eq!(certificate(dir.path(), address), None);
        assert_ne!(identity(dir.path(), address).unwrap().key, first.key);
    }
}

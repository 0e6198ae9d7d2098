//! The running CRI-O: whether its settings are ones that nearpull unpacks for, and which connections are its own.

use std::{
    fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};
use toml_edit::DocumentMut;

use crate::unpack::{TURN_OFF, Unsupported, is_in_user_namespace, unsupported};

const DEADLINE: Duration = Duration::from_secs(3);
const LONGEST_ANSWER: u64 = 1 << 20;
/// The driver's options that say nothing about how a layer lies on the disk.
const HARMLESS_OPTIONS: [&str; 6] =
    ["ignore_chown_errors", "inodes", "mountopt", "override_kernel_check", "size", "skip_mount_home"];

pub struct Daemon {
    /// As the node spells it.
    pub storage_root: PathBuf,
    pid: i32,
}

#[derive(Deserialize)]
struct Info {
    storage_driver: String,
    storage_root: PathBuf,
    #[serde(default)]
    storage_image: String,
    default_id_mappings: IdMappings,
}

#[derive(Deserialize)]
struct IdMappings {
    uids: Vec<IdMapping>,
    gids: Vec<IdMapping>,
}

#[derive(Deserialize)]
struct IdMapping {
    container_id: u64,
    host_id: u64,
}

impl Daemon {
    pub async fn ask(socket: &Path) -> Result<Self, Unsupported> {
        let unreachable = |error: io::Error| {
            let problem = format_args!("cannot reach CRI-O at {}: {error}", socket.display());
            unsupported(problem, "if CRI-O is running, give its socket as unpack.socket")
        };
        let ((info, peer), (config, _)) =
            tokio::try_join!(get(socket, "/info"), get(socket, "/config")).map_err(unreachable)?;
        if peer.uid() != 0 || is_in_user_namespace() {
            return Err(unsupported("CRI-O or the agent does not run as the node's root", TURN_OFF));
        }
        let storage_root = judge(&info, &config).map_err(|problem| unsupported(problem, TURN_OFF))?;
        Ok(Self { storage_root, pid: peer.pid().unwrap_or_default() })
    }

    /// Whether this process can tell CRI-O's connections from others.
    pub async fn check_visible(&self) -> Result<(), Unsupported> {
        tokio::fs::read_link(format!("/proc/{}/exe", self.pid)).await.map(drop).map_err(|error| {
            let fix = "give the agent the node's process IDs and the capability SYS_PTRACE, as the chart's unpack.crio does";
            unsupported(format_args!("cannot see CRI-O's connections: {error}"), fix)
        })
    }

    /// Whether that end of a connection belongs to CRI-O, or to the child in which it pulls with `separate_pull_cgroup`.
    pub async fn is_client(&self, client: Option<SocketAddr>) -> bool {
        let pid = self.pid.to_string();
        let look = move || {
            let socket = PathBuf::from(format!("socket:[{}]", inode_of(client?)?));
            let entries = |directory: String| {
                fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path())
            };
            let has_it = |pid: &str| {
                entries(format!("/proc/{pid}/fd")).any(|fd| fs::read_link(fd).is_ok_and(|it| it == socket))
            };
            let mut children = entries(format!("/proc/{pid}/task"))
                .filter_map(|it| fs::read_to_string(it.join("children")).ok());
            Some(has_it(&pid) || children.any(|list| list.split_whitespace().any(has_it)))
        };
        tokio::task::spawn_blocking(look).await.ok().flatten().unwrap_or(false)
    }
}

async fn get(socket: &Path, path: &str) -> io::Result<(String, tokio::net::unix::UCred)> {
    let call = async {
        let (mut stream, mut answer) = (UnixStream::connect(socket).await?, String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        (&mut stream).take(LONGEST_ANSWER).read_to_string(&mut answer).await?;
        match answer.split_once("\r\n\r\n") {
            Some((head, body)) if head.split(' ').nth(1) == Some("200") => {
                Ok((body.into(), stream.peer_cred()?))
            }
            _ => Err(io::Error::other(format!("it does not answer {path}"))),
        }
    };
    timeout(DEADLINE, call).await?
}

/// Returns the store's directory.
fn judge(info: &str, config: &str) -> Result<PathBuf, String> {
    let info: Info = serde_json::from_str(info)
        .map_err(|error| format!("CRI-O's account of itself is not understood: {error}"))?;
    let config: DocumentMut = config.parse().map_err(|_| "CRI-O's settings are not understood")?;
    let setting = |path: &[&str]| path.iter().try_fold(config.as_item(), |table, key| table.get(key));
    let options = setting(&["crio", "storage_option"]).and_then(|it| it.as_array()).into_iter().flatten();
    let progress_timeout = setting(&["crio", "image", "pull_progress_timeout"]);
    let IdMappings { uids, gids } = &info.default_id_mappings;
    if info.storage_driver != "overlay" {
        Err(format!("CRI-O's storage driver is {:?}, not overlay", info.storage_driver))
    } else if !info.storage_image.is_empty() && Path::new(&info.storage_image) != info.storage_root {
        Err(format!("CRI-O keeps its images apart, in {}", info.storage_image))
    } else if uids.iter().chain(gids).any(|it| it.container_id != it.host_id) {
        Err("CRI-O remaps the owners of its images' files".into())
    } else if let Some(option) = options.map(|it| it.as_str().unwrap_or("?")).find(|it| !is_harmless(it)) {
        Err(format!("CRI-O's store has the option {option:?}"))
    } else if progress_timeout
        .is_some_and(|it| it.as_str().is_some_and(|it| it != "0s") || it.as_integer() > Some(0))
    {
        Err("CRI-O has a pull_progress_timeout, and would give up a pull that waits for its layers".into())
    } else {
        Ok(info.storage_root)
    }
}

fn is_harmless(option: &str) -> bool {
    let (key, value) = option.split_once('=').unwrap_or((option, ""));
    match key.rsplit('.').next().unwrap_or(key).trim().to_lowercase().as_str() {
        "use_composefs" => value.trim() == "false",
        "mountopt" if value.contains("userxattr") => false,
        key => HARMLESS_OPTIONS.contains(&key),
    }
}

/// The established socket with that address. The kernel prints each 32 bits of one as a number of this machine.
fn inode_of(client: SocketAddr) -> Option<String> {
    let (table, ip) = match client {
        SocketAddr::V4(address) => ("/proc/self/net/tcp", address.ip().octets().to_vec()),
        SocketAddr::V6(address) => ("/proc/self/net/tcp6", address.ip().octets().to_vec()),
    };
    let words: String =
        ip.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))).collect();
    let (wanted, table) = (format!("{words}:{:04X}", client.port()), fs::read_to_string(table).ok()?);
    let mut sockets = table.lines().filter_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, local, _, "01", _, _, _, _, _, inode, ..] if local == wanted => Some(inode),
        _ => None,
    });
    // One port can lead to several servers, and there is then no telling.
    sockets.next().filter(|_| sockets.next().is_none()).map(String::from)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn verdict(changes: serde_json::Value, config: &str) -> Result<PathBuf, String> {
        let all = [json!({ "container_id": 0, "host_id": 0, "size": u32::MAX })];
        let mut info = json!({ "storage_driver": "overlay", "storage_root": "/s", "default_id_mappings": { "uids": all, "gids": all } });
        changes.as_object().unwrap().iter().for_each(|(key, value)| info[key] = value.clone());
        judge(&info.to_string(), config)
    }

    #[test]
    fn only_a_plain_overlay_store_is_written_to() {
        let usual = "[crio]\nstorage_option = ['overlay.mountopt=nodev,metacopy=on', 'overlay.use_composefs=false']\n\
            [crio.image]\npull_progress_timeout = '0s'";
        assert_eq!(verdict(json!({}), usual), Ok("/s".into()));
        let remapped = json!({ "uids": [{ "container_id": 0, "host_id": 100_000 }], "gids": [] });
        for (changes, word) in [
            (json!({ "storage_driver": "vfs" }), "vfs"),
            (json!({ "storage_image": "/images" }), "/images"),
            (json!({ "default_id_mappings": remapped }), "remaps"),
        ] {
            assert!(verdict(changes, usual).unwrap_err().contains(word));
        }
        for option in [
            "use_composefs=true",
            "mount_program=/bin/fuse-overlayfs",
            "force_mask=700",
            "imagestore=/a",
            "mountopt=userxattr",
            "new=1",
        ] {
            assert!(
                verdict(json!({}), &format!("crio.storage_option = ['overlay.{option}']"))
                    .unwrap_err()
                    .contains(option)
            );
        }
        assert!(verdict(json!({}), "crio.image.pull_progress_timeout = '10s'").is_err());
    }
}

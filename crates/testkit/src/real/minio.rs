use std::{env, path::PathBuf};

use tempfile::TempDir;

use super::sandbox::{Sandbox, command};
use crate::{Bucket, Finish, Port, Process, eventually};

/// A real S3 server, with the bucket and the keys that [`crate::Setup::bucket_at`] expects.
pub struct Minio {
    pub process: Process,
    port: Port,
    _dir: TempDir,
}

impl Minio {
    pub fn start(_: &Sandbox) -> Self {
        let (dir, port) = (TempDir::new().unwrap(), Port::reserve());
        let program = PathBuf::from(env::var_os("LAB_PREFIX").unwrap_or("/opt/lab".into())).join("bin/minio");
        let mut server = command(program);
        server.envs([("MINIO_ROOT_USER", Bucket::KEY_ID), ("MINIO_ROOT_PASSWORD", Bucket::SECRET)]);
        server.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]).env("HOME", dir.path());
        server
            .args(["server", "--quiet", "--address", &port.address().to_string()])
            .arg(dir.path().join("data"));
        let mut minio = Self { process: Process::spawn(&mut server), port, _dir: dir };
        eventually("MinIO makes the bucket", || {
            assert!(minio.process.is_running(), "MinIO exited");
            minio.request("PUT", "").is_some()
        });
        minio
    }

    pub fn url(&self) -> String {
        self.port.url()
    }

    /// The keys under `cluster/v1/` that start with `directory`.
    pub fn keys(&self, directory: &str) -> Vec<String> {
        let listing = self.request("GET", "").unwrap();
        let keys = listing.split("<Key>cluster/v1/").skip(1).filter_map(|rest| Some(rest.split_once('<')?.0));
        keys.filter(|key| key.starts_with(directory)).map(Into::into).collect()
    }

    /// The body of a successful answer to a signed request for a path in the bucket.
    pub fn request(&self, method: &str, path: &str) -> Option<String> {
        let (login, url) =
            (format!("{}:{}", Bucket::KEY_ID, Bucket::SECRET), format!("{}/images{path}", self.url()));
        let output = command("curl")
            .args(["-fsS", "-X", method, "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &login])
            .args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", &url])
            .finish();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

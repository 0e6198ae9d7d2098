//! The kubelet's calls to a runtime's image service. gRPC is simple enough here for curl to speak it.

use std::{
    io::Write,
    path::Path,
    process::{Child, Stdio},
    time::Duration,
};

use super::sandbox::command;

/// A call in progress. Dropping it cancels the call.
pub struct CriCall(Option<Child>);

impl CriCall {
    pub(super) fn start(socket: &Path, method: &str, message: &[u8], deadline: Duration) -> Self {
        let mut curl = command("curl");
        curl.args(["--silent", "--show-error", "--http2-prior-knowledge", "--dump-header", "/dev/stderr"]);
        curl.args(["--header", "content-type: application/grpc", "--header", "te: trailers"]);
        curl.args(["--data-binary", "@-", "--max-time", &deadline.as_secs().to_string()]);
        curl.arg("--unix-socket")
            .arg(socket)
            .arg(format!("http://localhost/runtime.v1.ImageService/{method}"));
        let mut child =
            curl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let frame = [&[0][..], &u32::try_from(message.len()).unwrap().to_be_bytes(), message].concat();
        child.stdin.take().unwrap().write_all(&frame).unwrap();
        Self(Some(child))
    }

    pub fn is_running(&mut self) -> bool {
        self.0.as_mut().unwrap().try_wait().unwrap().is_none()
    }

    /// The response's message, or the headers and trailers that say what went wrong.
    pub fn wait(mut self) -> Result<Vec<u8>, String> {
        let output = self.0.take().unwrap().wait_with_output().unwrap();
        let headers = String::from_utf8_lossy(&output.stderr);
        let is_ok = headers.lines().any(|line| line.trim() == "grpc-status: 0");
        if is_ok { Ok(output.stdout[5..].into()) } else { Err(headers.into()) }
    }
}

impl Drop for CriCall {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// The request of `PullImage`, `ImageStatus` or `RemoveImage`. Only the first takes a login.
pub(super) fn image_request(image: &str, login: Option<(&str, &str)>) -> Vec<u8> {
    let auth = login.map(|(user, password)| field(2, [field(1, user), field(2, password)].concat()));
    [field(1, field(1, image)), auth.unwrap_or_default()].concat()
}

/// A protobuf string or message of under 128 bytes, whose length fits in one byte.
fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let length = i8::try_from(content.as_ref().len()).unwrap().cast_unsigned();
    [&[(number << 3) | 2, length], content.as_ref()].concat()
}

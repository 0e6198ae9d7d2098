//! A Kubernetes cluster as the guard and the `--cluster` commands see it: an API server whose objects do not change,
//! and nodes that give scripted answers.

mod node;
mod proxy;

use std::{
    collections::HashMap,
    fs,
    io::{self, BufReader, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
    path::PathBuf,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use parking_lot::Mutex;
use serde_json::{Value, json};

pub use self::node::SimulatedNode;
use crate::{Authority, Port, Process, Request, Setup, listener::Listener};

const NAMESPACE: &str = "/api/v1/namespaces/nearpull";

pub struct Kubernetes {
    _listener: Listener,
    port: Port,
    state: Arc<State>,
    setup: Setup,
    /// Every node listens on this port, at a loopback address of its own.
    peer_port: Port,
    pub peers: Authority,
}

struct State {
    /// Lists by their plural.
    objects: Mutex<HashMap<&'static str, Vec<Value>>>,
    requests: Mutex<Vec<String>>,
    round_trip: Mutex<Duration>,
    key: EcdsaKeyPair,
    guard: Port,
}

impl Kubernetes {
    /// It has no nodes yet. `setup` names the program, and holds the files.
    pub fn start(setup: Setup) -> Self {
        let (port, peers) = (Port::reserve(), Authority::generate());
        let identity = peers.issue("nearpull-peer");
        let [ca, cert, key] = [peers.file(), identity.cert, identity.key]
            .map(|file| BASE64_STANDARD.encode(fs::read(file).unwrap()));
        let objects = [
            ("services", vec![json!({"metadata": {"name": "nearpull-view"}})]),
            (
                "secrets",
                vec![json!({"metadata": {}, "data": {"ca.crt": ca, "tls.crt": cert, "tls.key": key}})],
            ),
        ];
        let state = Arc::new(State {
            objects: Mutex::new(objects.into()),
            requests: Mutex::default(),
            round_trip: Mutex::default(),
            key: EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap(),
            guard: Port::reserve(),
        });
        let serving = state.clone();
        let listener = Listener::start(&port, move |client| drop(serving.serve(client)));
        Self { _listener: listener, port, state, setup, peer_port: Port::reserve(), peers }
    }

    /// Adds a Node, with a running pod of that version if one is given. Returns the address of its peer port.
    pub fn add_node(&self, name: &str, version: Option<&str>) -> SocketAddr {
        let mut objects = self.state.objects.lock();
        let nodes = objects.entry("nodes").or_default();
        let ip = Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 1).to_bits() + nodes.len() as u32);
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        nodes.push(json!({"metadata": {"name": name, "uid": name}, "status": status}));
        objects.entry("pods").or_default().extend(version.map(|version| {
            json!({
                "metadata": {"name": name, "labels": {"app.kubernetes.io/version": version}},
                "spec": {"nodeName": name, "containers": []},
                "status": {"phase": "Running", "podIP": ip.to_string()},
            })
        }));
        (ip, self.peer_port.address().port()).into()
    }

    pub fn set_round_trip(&self, round_trip: Duration) {
        *self.state.round_trip.lock() = round_trip;
    }

    /// The paths that the API server has been asked for since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.requests.lock())
    }

    /// Add the nodes first.
    pub fn start_guard(&self, flags: &[&str]) -> Process {
        let mut command = self.command(&["guard", "--view-account=nearpull-view"]);
        command.arg(format!("--view-listen={}", self.state.guard.address()));
        command.arg(format!("--peer-port={}", self.peer_port.address().port()));
        let guard = Process::spawn(command.args(flags));
        guard.wait_for_log("serving the cluster view");
        guard
    }

    /// The program, with a kubeconfig for this cluster.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.setup.program();
        command.args(arguments).env("KUBECONFIG", self.kubeconfig());
        command
    }

    pub fn kubeconfig(&self) -> PathBuf {
        let config = json!({
            "clusters": [{"name": "c", "cluster": {"server": self.port.url()}}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "current-context": "c",
        });
        let file = self.setup.dir().join("kubeconfig");
        if file.exists() { file } else { self.setup.write("kubeconfig", config.to_string()) }
    }

    /// A token that the API server has signed.
    pub fn token(&self, account: &str, audience: &str, seconds: u64) -> String {
        self.state.token(account, &json!([audience]), seconds)
    }

    /// Asks the guard's port directly, as any pod can. Returns the status and the body.
    pub fn ask_guard(&self, path: &str, headers: &[(&str, &str)]) -> (u16, String) {
        proxy::get(self.state.guard.address(), path, headers).unwrap()
    }
}

impl State {
    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(client);
        loop {
            let request = Request::read(&mut reader, 0)?;
            if request.target.contains("watch=true") {
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                return io::copy(&mut reader, &mut io::sink()).map(drop);
            }
            self.requests.lock().push(request.path().into());
            let round_trip = *self.round_trip.lock();
            thread::sleep(round_trip);
            let (status, body) = self.answer(&request);
            respond(client, status, &body)?;
        }
    }

    fn answer(&self, request: &Request) -> (u16, String) {
        let path = request.path().trim_start_matches(NAMESPACE);
        if let Some(route) = path.strip_prefix("/services/https:nearpull-view:view/proxy") {
            let passed =
                ["nearpull-token", "nearpull-query"].map(|name| (name, request.headers.get(name).unwrap()));
            let refused =
                |error: io::Error| (503, json!({"kind": "Status", "message": error.to_string()}).to_string());
            return proxy::get(self.guard.address(), route, &passed).unwrap_or_else(refused);
        }
        let answer = match path {
            "/openid/v1/jwks" => {
                let (x, y) = self.key.public_key().as_ref()[1..].split_at(32);
                json!({"keys": [{"kty": "EC", "alg": "ES256", "x": encode(x), "y": encode(y)}]})
            }
            "/serviceaccounts/nearpull-view/token" => {
                let spec = serde_json::from_str::<Value>(&request.body).unwrap()["spec"].take();
                let token = self.token(
                    "nearpull-view",
                    &spec["audiences"],
                    spec["expirationSeconds"].as_u64().unwrap(),
                );
                json!({"spec": spec, "status": {"token": token, "expirationTimestamp": "2100-01-01T00:00:00Z"}})
            }
            "/secrets/nearpull-peer" => self.objects.lock()["secrets"][0].clone(),
            _ => {
                let plural = path.strip_prefix("/api/v1").unwrap_or(path).trim_start_matches('/');
                let items = self.objects.lock().get(plural).cloned().unwrap_or_default();
                json!({"metadata": {"resourceVersion": "1"}, "items": items})
            }
        };
        (200, answer.to_string())
    }

    fn token(&self, account: &str, audiences: &Value, seconds: u64) -> String {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let subject = format!("system:serviceaccount:nearpull:{account}");
        let claims = json!({"sub": subject, "aud": audiences, "iat": now, "exp": now + seconds});
        let signed = format!("{}.{}", encode(r#"{"alg":"ES256"}"#), encode(claims.to_string()));
        format!("{signed}.{}", encode(self.key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()))
    }
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn respond(mut client: impl Write, status: u16, body: &str) -> io::Result<()> {
    client.write_all(
        format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes(),
    )?;
    client.flush()
}

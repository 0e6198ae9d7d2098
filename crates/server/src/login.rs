//! Asking the runtime for a pod's login itself, where the registry's own challenge would not do.
//!
//! nearpull names itself as the realm. containerd then brings the login, or comes with none, where a Basic challenge
//! would make it give up. The token is the login in another spelling, so no process has to remember it.

use http::{HeaderValue, Method, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use nearpull_oci::ErrorCode;
use nearpull_upstream::Login;
use tokio::time::timeout;

use crate::{
    body::{self, REQUEST_TIMEOUT, Response, set},
    failure,
};

pub const REALM: &str = "/login";
const LONGEST_FORM: usize = 64 << 10;

pub fn challenge(request: &Parts, is_tls: bool, message: &str) -> Response {
    let mut response = failure::error(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, message);
    let host = request.headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let scheme = if is_tls { "https" } else { "http" };
    set(
        &mut response,
        header::WWW_AUTHENTICATE,
        format_args!("Bearer realm=\"{scheme}://{host}{REALM}\",service=\"nearpull\""),
    );
    response
}

/// containerd posts an OAuth form if it has a login. Other clients use Basic.
pub async fn answer(request: &Parts, body: Incoming) -> Response {
    let login = if request.method == Method::POST {
        let form = timeout(REQUEST_TIMEOUT, Limited::new(body, LONGEST_FORM).collect()).await;
        form.ok().and_then(Result::ok).and_then(|form| of_form(&form.to_bytes()))
    } else {
        request.headers.get(header::AUTHORIZATION).and_then(Login::of_basic)
    };
    let token = Login::wrap(login.as_ref());
    let mut response =
        body::json(&serde_json::json!({ "token": token, "access_token": token, "expires_in": 86_400 }));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn of_form(form: &[u8]) -> Option<Login> {
    let field = |name: &str| {
        form_urlencoded::parse(form).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    };
    let password = || Some(Login::Password { username: field("username")?, password: field("password")? });
    field("refresh_token").map(Login::IdentityToken).or_else(password)
}

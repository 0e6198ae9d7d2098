use nearpull_oci::Registry;
use nearpull_upstream::Error;

pub fn fix_for(registry: &Registry, error: &Error) -> String {
    let table = format!("[registry.\"{registry}\"]");
    match error {
        Error::Misconfigured(_) => "correct that file or setting".into(),
        Error::Forbidden(_) => format!("if that address is meant, give it as url under {table}"),
        Error::Unreachable(_) | Error::Timeout(_) | Error::Broken(_) => format!(
            "check the name and the firewall, HTTPS_PROXY and NO_PROXY, and url, ca_files and client_cert under {table}"
        ),
        _ if error.status() == Some(http::StatusCode::TOO_MANY_REQUESTS) => {
            "wait for the quota to return, or give the node a login with a larger one".into()
        }
        _ if error.is_outage() => "the server is failing; see its status page or its log".into(),
        _ => "check the image's name and tag".into(),
    }
}

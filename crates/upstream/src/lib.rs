//! Talking to one registry, mirror or peer: tokens, credentials, redirects and deadlines.
//!
//! Nothing here retries a failed request. Callers do, under one budget.
//!
//! - Every request names its [`Identity`], and nothing of one identity is used for another.
//! - A caller's credential is sent to its registry's own origin and nowhere else.
//! - Every connection passes the address filter, after its name is resolved.
//! - No error or log line holds a credential or a signed URL.
//!
//! HTTP is hyper's own client, not reqwest, which rewrites signed URLs as it parses them and cannot bound a
//! connection's read buffer.

mod address_filter;
mod backlog;
mod challenge;
mod connect;
mod credentials;
mod endpoint;
mod error;
mod expiring;
mod health;
mod hosts;
mod identity;
mod lockout;
mod login;
mod peer;
mod proxy;
mod request;
mod response;
mod settings;
mod single_flight;
mod step_aside;
mod throttle;
mod tls;
mod token;
mod transport;
mod upstreams;
mod url;

pub use backlog::{Backlog, Waiting};
pub use challenge::Challenge;
pub use credentials::PullSecret;
pub use endpoint::Endpoint;
pub use error::{Error, Refusal, Side};
pub use expiring::ExpiringMap;
pub use health::HostHealth;
pub use identity::{Credential, Identity};
pub use login::Login;
pub use peer::{PeerFiles, PeerLink};
pub use proxy::Proxies;
pub use request::{Attempt, Request};
pub use response::Response;
pub use settings::{
    CredentialSettings, Host, MirrorSettings, PasswordFile, RegistrySettings, Settings, Tuning,
};
pub use single_flight::SingleFlight;
pub use step_aside::{Scope, StepAside};
pub use throttle::RateLimit;
pub use upstreams::{Mirror, Upstream, Upstreams};
pub use url::{BaseUrl, Url};

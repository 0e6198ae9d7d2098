use std::{fmt, sync::Arc};

use http::HeaderValue;
use nearpull_oci::Digest;

use crate::Login;

/// What a caller has presented: an `Authorization` header to pass on, or a login for which nearpull gets a token itself.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Credential {
    Header(HeaderValue),
    Login(Arc<Login>),
}

impl Credential {
    /// `None` for the empty login that containers/image sends when it has none.
    pub fn new(header: &HeaderValue) -> Option<Self> {
        if let Some(login) = header.as_bytes().strip_prefix(b"Bearer ").and_then(Login::unwrap) {
            return login.map(|login| Self::Login(login.into()));
        }
        // A copy, since the header is a view of its connection's whole read buffer.
        let mut header = HeaderValue::from_bytes(header.as_bytes()).ok()?;
        header.set_sensitive(true);
        (!header.is_empty() && header != "Basic Og==").then_some(Self::Header(header))
    }

    /// Stands for it where it is only to be recognised.
    pub fn fingerprint(&self) -> Digest {
        match self {
            Self::Header(header) => Digest::sha256(header.as_bytes()),
            Self::Login(login) => login.fingerprint(),
        }
    }

    /// A Basic header as the login that it is.
    pub fn into_login(self) -> Self {
        let login = if let Self::Header(header) = &self { Login::of_basic(header) } else { None };
        login.map_or(self, |login| Self::Login(login.into()))
    }

    pub fn login(&self) -> Option<&Login> {
        if let Self::Login(login) = self { Some(login) } else { None }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credential")
    }
}

/// Who a request is made as. *Client auth* is the node's client certificate and extra headers for that server.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Identity {
    /// Nobody. Only an answer to this shows that a repository is public.
    Anonymous,
    /// The node's client auth alone.
    ClientAuth,
    /// The node's client auth and its login.
    Node,
    Caller {
        credential: Credential,
        with_client_auth: bool,
    },
}

impl Identity {
    pub(crate) fn uses_client_auth(&self) -> bool {
        matches!(self, Self::ClientAuth | Self::Node | Self::Caller { with_client_auth: true, .. })
    }
}

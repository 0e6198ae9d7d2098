use std::fmt;

use http::HeaderValue;
use nearpull_oci::Digest;

/// A caller's `Authorization` header.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Credential(HeaderValue);

impl Credential {
    /// `None` for the empty login that containers/image sends when it has none.
    pub fn new(header: &HeaderValue) -> Option<Self> {
        // A copy, since the header is a view of its connection's whole read buffer.
        let mut header = HeaderValue::from_bytes(header.as_bytes()).ok()?;
        header.set_sensitive(true);
        (!header.is_empty() && header != "Basic Og==").then_some(Self(header))
    }

    /// Stands for it where it is only to be recognised.
    pub fn fingerprint(&self) -> Digest {
        Digest::sha256(self.0.as_bytes())
    }

    pub(crate) fn header(&self) -> &HeaderValue {
        &self.0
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

//! Which addresses a name, a token realm or a redirect may lead to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

const METADATA: [IpAddr; 7] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)),
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)), // Alibaba
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),   // Azure's wire server
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 192)),     // Oracle
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)), // EC2
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)), // EKS pod identity
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)), // Google
];

/// How far the operator has vouched for a destination.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// A name from a request, or wherever a remote server points.
    None,
    /// Wherever a configured server on loopback points.
    Loopback,
    /// A server in the configuration.
    Configured,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Denied {
    #[error("it is a cloud metadata address")]
    Metadata,
    #[error("it is a link-local address")]
    LinkLocal,
    #[error("it is on loopback, where only a registry with a url in the configuration is reached")]
    Loopback,
    #[error("it is nearpull itself")]
    Own,
}

/// The IPv4 address that an IPv6 one stands for, if it is mapped or behind NAT64.
fn unwrapped(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from(v6.to_bits() as u32).into()
        }
        _ => ip.to_canonical(),
    }
}

pub fn check(address: SocketAddr, trust: Trust, own: &[SocketAddr]) -> Result<(), Denied> {
    let ip = unwrapped(address.ip());
    // Connecting to the unspecified address reaches loopback.
    let is_local = ip.is_loopback() || ip.is_unspecified();
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    let reaches =
        |own: &SocketAddr| own.ip() == ip || ip.is_unspecified() || (is_local && own.ip().is_unspecified());
    if METADATA.contains(&ip) {
        Err(Denied::Metadata)
    } else if own.iter().any(|own| own.port() == address.port() && reaches(own)) {
        Err(Denied::Own)
    } else if is_link_local && trust != Trust::Configured {
        Err(Denied::LinkLocal)
    } else if is_local && trust == Trust::None {
        Err(Denied::Loopback)
    } else {
        Ok(())
    }
}

/// The address that a host stands for without asking DNS, for a request that a proxy will resolve.
pub fn evident_ip(host: &str) -> Option<IpAddr> {
    let host = host.trim_end_matches('.').to_ascii_lowercase();
    // Resolvers also read 2852039166 and 0xa9.0xfe.0xa9.0xfe as addresses. No real name looks like that.
    let is_numeric =
        host.rsplit('.').next().is_some_and(|last| last.starts_with("0x") || last.parse::<u64>().is_ok());
    if let Ok(ip) = host.parse() {
        Some(ip)
    } else if host == "localhost" || host.ends_with(".localhost") {
        Some(Ipv4Addr::LOCALHOST.into())
    } else {
        (is_numeric || matches!(&*host, "metadata" | "metadata.google.internal" | "instance-data"))
            .then_some(METADATA[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdicts for no trust, a loopback upstream's, and a configured server.
    fn verdicts(address: &str) -> [Result<(), Denied>; 3] {
        let own = ["127.0.0.1:7439".parse().unwrap(), "0.0.0.0:7441".parse().unwrap()];
        [Trust::None, Trust::Loopback, Trust::Configured]
            .map(|trust| check(address.parse().unwrap(), trust, &own))
    }

    #[test]
    fn public_and_private_networks_are_open() {
        for address in ["198.51.100.7:443", "10.0.0.1:7439", "[2001:db8::1]:443", "[fd12::1]:80"] {
            assert_eq!(verdicts(address), [Ok(()); 3], "{address}");
        }
    }

    #[test]
    fn metadata_is_closed_however_it_is_spelled() {
        for address in [
            "169.254.169.254:80",
            "[::ffff:169.254.169.254]:80",
            "[64:ff9b::a9fe:a9fe]:80",
            "[fd00:ec2::254]:80",
        ] {
            assert_eq!(verdicts(address), [Err(Denied::Metadata); 3], "{address}");
        }
        for host in ["Metadata.Google.Internal.", "2852039166", "0xa9.0xfe.0xa9.0xfe"] {
            assert_eq!(evident_ip(host), Some(METADATA[0]), "{host}");
        }
        assert_eq!(evident_ip("123.registry.example"), None);
    }

    #[test]
    fn link_local_and_loopback_must_be_configured() {
        for address in ["169.254.20.10:5000", "[fe80::1]:5000"] {
            assert_eq!(
                verdicts(address),
                [Err(Denied::LinkLocal), Err(Denied::LinkLocal), Ok(())],
                "{address}"
            );
        }
        for address in ["127.0.0.2:5000", "[::1]:5000", "0.0.0.0:5000", "[::ffff:127.0.0.1]:5000"] {
            assert_eq!(verdicts(address), [Err(Denied::Loopback), Ok(()), Ok(())], "{address}");
        }
    }

    #[test]
    fn nothing_leads_back_into_nearpull() {
        for address in ["127.0.0.1:7439", "0.0.0.0:7439", "[::ffff:127.0.0.1]:7439", "127.0.0.9:7441"] {
            assert_eq!(verdicts(address), [Err(Denied::Own); 3], "{address}");
        }
    }
}

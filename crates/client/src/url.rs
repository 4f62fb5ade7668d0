//! `nfs://HOST[:TCP_PORT]/PATH`.

use std::ffi::OsStr;
use std::fmt;
use std::net::Ipv6Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::escape;

/// A file on a server: `nfs://HOST[:TCP_PORT]/PATH`, with an IPv6 address in brackets.
///
/// The path is taken byte for byte. There are no percent-escapes, queries or fragments, so a name
/// that is pasted into a URL means that file whatever it contains.
#[derive(Clone, Debug)]
pub struct Url {
    host: String,
    port: u16,
    path: PathBuf,
}

impl Url {
    /// Parses a URL whose path need not be UTF-8.
    pub fn parse(text: impl AsRef<OsStr>) -> Result<Self, UrlError> {
        let rest = match text.as_ref().as_bytes().split_at_checked(SCHEME.len()) {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case(SCHEME.as_bytes()) => rest,
            _ => return Err(UrlError::Scheme),
        };
        let (authority, path) = match rest.iter().position(|&byte| byte == b'/') {
            Some(slash) => rest.split_at(slash),
            None => (rest, &b"/"[..]),
        };
        let authority = str::from_utf8(authority).map_err(|_| UrlError::Host)?;
        let (host, port) = split_authority(authority)?;
        Ok(Self {
            host: host.into(),
            port: port.map_or(Ok(NFS_PORT), parse_port)?,
            path: OsStr::from_bytes(path).into(),
        })
    }

    /// The server's name or address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The server's TCP port for NFS.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The path on the server, which begins with the export's.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Another path on the same server.
    pub fn with_path(&self, path: &Path) -> Self {
        Self {
            path: Path::new("/").join(path),
            ..self.clone()
        }
    }
}

impl FromStr for Url {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        Self::parse(text)
    }
}

/// For people: the path is [escaped](escape).
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            host if host.contains(':') => write!(f, "{SCHEME}[{host}]")?,
            host => write!(f, "{SCHEME}{host}")?,
        }
        if self.port != NFS_PORT {
            write!(f, ":{}", self.port)?;
        }
        escape(&self.path).fmt(f)
    }
}

/// Why text is not a [`Url`].
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum UrlError {
    /// It does not begin with `nfs://`.
    #[error("a URL has the form nfs://HOST[:PORT]/PATH")]
    Scheme,
    /// The host is missing or malformed.
    #[error("the host must be a name, an IPv4 address, or an IPv6 address in [brackets]")]
    Host,
    /// The port is malformed.
    #[error("after the host's colon comes a port from 1 to 65535; leave both out for 2049")]
    Port,
}

fn split_authority(authority: &str) -> Result<(&str, Option<&str>), UrlError> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port)),
        _ => (authority, None),
    };
    match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        Some(address) if is_ipv6(address) => Ok((address, port)),
        None if is_name(host) => Ok((host, port)),
        _ => Err(UrlError::Host),
    }
}

fn is_ipv6(host: &str) -> bool {
    match host.split_once('%') {
        Some((address, zone)) => is_ipv6(address) && is_name(zone),
        None => host.parse::<Ipv6Addr>().is_ok(),
    }
}

fn is_name(host: &str) -> bool {
    let allowed = |c: char| c.is_alphanumeric() || "-._".contains(c);
    !host.is_empty() && host.chars().all(allowed)
}

fn parse_port(text: &str) -> Result<u16, UrlError> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or(UrlError::Port)
}

const SCHEME: &str = "nfs://";
const NFS_PORT: u16 = 2049;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_its_host_and_port() {
        for (text, host, port, shown) in [
            ("nfs://files", "files", 2049, "nfs://files/"),
            (
                "NFS://10.0.0.1:99/a/",
                "10.0.0.1",
                99,
                "nfs://10.0.0.1:99/a/",
            ),
            ("nfs://[::1]/a:b", "::1", 2049, "nfs://[::1]/a:b"),
            (
                "nfs://[fe80::1%e0]:7",
                "fe80::1%e0",
                7,
                "nfs://[fe80::1%e0]:7/",
            ),
        ] {
            let url = Url::parse(text).unwrap();
            assert_eq!((url.host(), url.port()), (host, port));
            assert_eq!(url.to_string(), shown);
        }
    }

    #[test]
    fn a_urls_path_is_taken_literally() {
        let url = Url::parse(OsStr::from_bytes(b"nfs://h/a%20b c?d#e\xff/.")).unwrap();
        assert_eq!(url.path().as_os_str().as_bytes(), b"/a%20b c?d#e\xff/.");
    }

    #[test]
    fn malformed_urls_name_their_fault() {
        for (text, error) in [
            ("host:/export", UrlError::Scheme),
            ("nfs:/host", UrlError::Scheme),
            ("nfs:///a", UrlError::Host),
            ("nfs://::1/a", UrlError::Host),
            ("nfs://[files]/a", UrlError::Host),
            ("nfs://me@host/a", UrlError::Host),
            ("nfs://host:/a", UrlError::Port),
            ("nfs://host:0/a", UrlError::Port),
            ("nfs://host:65536/a", UrlError::Port),
        ] {
            assert_eq!(Url::parse(text).unwrap_err(), error, "{text}");
        }
    }
}

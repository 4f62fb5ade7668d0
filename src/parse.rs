//! Parsers for the kinds of value that several commands take.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::builder::{OsStringValueParser, TypedValueParser};
use flitfs_client::Url;
use flitfs_server::{IpNet, User};

/// A URL, whose path need not be UTF-8.
pub(crate) fn url() -> impl TypedValueParser<Value = Url> {
    OsStringValueParser::new().try_map(Url::parse)
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|n| (0.001..=1e8).contains(n));
    let seconds = seconds.ok_or("expected a number of seconds from 0.001 to 100000000")?;
    Ok(Duration::from_secs_f64(seconds))
}

/// A number of bytes, where K, M and G are powers of 1024.
pub(crate) fn size(text: &str) -> anyhow::Result<u64> {
    let units = [(['K', 'k'], 10), (['M', 'm'], 20), (['G', 'g'], 30)];
    let scaled = units.map(|(unit, shift)| Some((text.strip_suffix(unit)?, shift)));
    let (digits, shift) = scaled.into_iter().flatten().next().unwrap_or((text, 0));
    let count = digits.parse::<u64>().ok();
    let count = count.context("expected a whole number of bytes, or one with K, M or G")?;
    count.checked_mul(1 << shift).context("too large")
}

/// What one value of `--allow` lets in.
#[derive(Clone)]
pub(crate) struct Allowed {
    /// The host's name, or else the network in its shortest form.
    name: String,
    /// One network, or each address of a named host.
    pub(crate) networks: Vec<IpNet>,
}

impl Display for Allowed {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// A network in CIDR notation, an address, or a host name, which is looked up now.
pub(crate) fn allowed(text: &str) -> anyhow::Result<Allowed> {
    let host = |ip: IpAddr| IpNet::from(ip.to_canonical());
    let network = text.parse().map(host);
    if let Ok(network) = network.or_else(|_| text.parse().map(|it: IpNet| it.trunc())) {
        return Ok(Allowed {
            name: network.to_string(),
            networks: vec![network],
        });
    }
    anyhow::ensure!(
        is_host_name(text),
        "expected a host name, an IP address or a network, such as node7, 192.0.2.7 or 192.0.2.0/24"
    );
    let found = (text, 0).to_socket_addrs();
    let found = found.map_err(|error| anyhow!("cannot find that host: {error}"))?;
    let networks = BTreeSet::from_iter(found.map(|addr| host(addr.ip())));
    Ok(Allowed {
        name: text.to_owned(),
        networks: Vec::from_iter(networks),
    })
}

/// Whether `text` can only be a name. The resolver would take a mistyped address, such as `10.1` or
/// `0x7f`, for some other address.
fn is_host_name(text: &str) -> bool {
    let is_number = |label: &str| {
        label.bytes().all(|byte| byte.is_ascii_digit())
            || label.starts_with("0x")
            || label.starts_with("0X")
    };
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    text.bytes().all(is_allowed) && !text.split('.').all(is_number)
}

/// A user and a group, as `UID:GID`.
pub(crate) fn user(text: &str) -> Result<User, &'static str> {
    // The largest value is not an ID: to chown(2) and setresuid(2) it means "no change".
    let id = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
    text.split_once(':')
        .and_then(|(uid, gid)| {
            Some(User {
                uid: id(uid)?,
                gid: id(gid)?,
            })
        })
        .ok_or("expected two numeric IDs, such as 1000:1000")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_address_is_not_looked_up_as_a_name() {
        for text in [
            "",
            "10.1",
            "192.0.2",
            "192.0.2.300",
            "0x7f.1",
            "192.0.2.0/33",
            "*.example",
        ] {
            let error = allowed(text).err().unwrap().to_string();
            assert!(error.starts_with("expected a host name"), "{text}: {error}");
        }
    }
}

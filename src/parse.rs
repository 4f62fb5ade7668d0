//! Parsers for the kinds of value that several commands take.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use clap::builder::{OsStringValueParser, TypedValueParser};
use flitfs_client::Url;
use flitfs_server::IpNet;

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

/// A network in CIDR notation, or a single address.
pub(crate) fn network(text: &str) -> Result<IpNet, &'static str> {
    let host = text.parse().map(|ip: IpAddr| ip.to_canonical().into());
    host.or_else(|_| text.parse().map(|network: IpNet| network.trunc()))
        .map_err(|_| "expected an IP address or a network, such as 192.0.2.7 or 192.0.2.0/24")
}

//! Parses the name of a client: an address, a network, a host name, a wildcard or a netgroup.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::policy::{Clients, Resolver};

/// The hosts that a client's name stands for.
#[derive(Clone, Debug)]
pub(super) struct ClientHosts {
    pub(super) clients: Clients,
    /// Whether the name is of a host or a netgroup that could not be looked up.
    pub(super) is_unresolved: bool,
}

pub(super) fn look_up(name: &str, resolver: &dyn Resolver) -> Result<ClientHosts, String> {
    let clients = parse(name, resolver)?;
    let is_unresolved = match &clients {
        Clients::Host(addresses) => addresses.is_empty(),
        Clients::Netgroup(group) => resolver.netgroup(group).is_err(),
        _ => false,
    };
    Ok(ClientHosts {
        clients,
        is_unresolved,
    })
}

/// Parses `name`. A host name that does not resolve gives a host without addresses.
fn parse(name: &str, resolver: &dyn Resolver) -> Result<Clients, String> {
    let is_name = |also: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        name.chars().all(|c| is_allowed(c) || also.contains(c))
    };
    let has_letters = name.contains(|c: char| c.is_ascii_alphabetic());
    if name == "*" {
        Ok(Clients::Anyone)
    } else if name.starts_with("gss/") {
        Err(format!("{name:?} demands Kerberos, which is not served"))
    } else if let Ok(address) = name.parse::<IpAddr>() {
        Ok(Clients::Host(vec![address.to_canonical()]))
    } else if let Some((address, mask)) = name.split_once('/') {
        network(address, mask).map(Clients::Network).ok_or(format!(
            "{name:?} is not a network; write 192.0.2.0/24, 192.0.2.0/255.255.255.0 or 2001:db8::/32"
        ))
    } else if let Some(group) = name.strip_prefix('@').filter(|_| is_name("@+")) {
        Ok(Clients::Netgroup(group.to_owned()))
    } else if !has_letters && is_name("*?[]") && name.contains(|c: char| c.is_ascii_digit()) {
        Err(format!(
            "{name:?} is not an address, and wildcards match only names; \
             write a network as 192.0.2.0/24"
        ))
    } else if is_name("") {
        Ok(Clients::Host(resolver.addresses(name).unwrap_or_default()))
    } else if is_name("*?[]^") && name.matches('[').count() == name.matches(']').count() {
        Ok(Clients::Wildcard(name.to_owned()))
    } else {
        Err(format!(
            "{name:?} is not an address, network, host name, wildcard or netgroup"
        ))
    }
}

fn network(address: &str, mask: &str) -> Option<IpNet> {
    let address = address.parse().ok()?;
    let network = match (address, mask.parse()) {
        (IpAddr::V4(_), Ok(mask @ IpAddr::V4(_))) => IpNet::with_netmask(address, mask),
        _ => IpNet::new(address, mask.parse().ok()?),
    };
    Some(network.ok()?.trunc())
}

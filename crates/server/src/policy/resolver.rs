//! The name services that rules rely on.

use std::net::{IpAddr, ToSocketAddrs};

use super::sys;

/// Every method may wait for the network.
pub(crate) trait Resolver {
    fn addresses(&self, name: &str) -> Result<Vec<IpAddr>, Unsure>;

    /// What `address` claims to be called, aliases included.
    fn names(&self, address: IpAddr) -> Result<Vec<String>, Unsure>;

    /// The hosts of a netgroup.
    fn netgroup(&self, name: &str) -> Result<Vec<String>, Unsure>;
}

/// A lookup gave no answer that can be relied on.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Unsure;

/// Whatever `/etc/nsswitch.conf` names.
pub(crate) struct System;

impl Resolver for System {
    fn addresses(&self, name: &str) -> Result<Vec<IpAddr>, Unsure> {
        let found = (name, 0).to_socket_addrs().map_err(|_| Unsure)?;
        Ok(found.map(|addr| addr.ip().to_canonical()).collect())
    }

    fn names(&self, address: IpAddr) -> Result<Vec<String>, Unsure> {
        sys::host_names(address).ok_or(Unsure)
    }

    fn netgroup(&self, name: &str) -> Result<Vec<String>, Unsure> {
        sys::netgroup_hosts(name).ok_or(Unsure)
    }
}

//! The name services that rules rely on.

use std::cell::Cell;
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

/// Looks nothing up, and notes whether it was asked to.
#[derive(Default)]
pub(crate) struct Deferred(Cell<bool>);

impl Deferred {
    pub(crate) fn was_asked(&self) -> bool {
        self.0.get()
    }

    fn defer<T>(&self) -> Result<T, Unsure> {
        self.0.set(true);
        Err(Unsure)
    }
}

impl Resolver for Deferred {
    fn addresses(&self, _: &str) -> Result<Vec<IpAddr>, Unsure> {
        self.defer()
    }

    fn names(&self, _: IpAddr) -> Result<Vec<String>, Unsure> {
        self.defer()
    }

    fn netgroup(&self, _: &str) -> Result<Vec<String>, Unsure> {
        self.defer()
    }
}

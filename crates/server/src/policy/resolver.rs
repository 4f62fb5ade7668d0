//! The name services that rules rely on.

use std::cell::Cell;
use std::net::{IpAddr, ToSocketAddrs};

use super::sys;

/// Looks up hosts and netgroups. Every method may block on the network.
pub(crate) trait Resolver {
    /// The addresses of the host `name`.
    fn addresses(&self, name: &str) -> Result<Vec<IpAddr>, LookupFailed>;

    /// The names and aliases of `address`. They come from a reverse lookup, so they may be forged.
    fn names(&self, address: IpAddr) -> Result<Vec<String>, LookupFailed>;

    /// The hosts of a netgroup.
    fn netgroup(&self, name: &str) -> Result<Vec<String>, LookupFailed>;
}

/// A lookup gave no answer that can be relied on.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct LookupFailed;

/// Uses the name services that `/etc/nsswitch.conf` configures.
pub(crate) struct SystemResolver;

impl Resolver for SystemResolver {
    fn addresses(&self, name: &str) -> Result<Vec<IpAddr>, LookupFailed> {
        let found = (name, 0).to_socket_addrs().map_err(|_| LookupFailed)?;
        Ok(found.map(|addr| addr.ip().to_canonical()).collect())
    }

    fn names(&self, address: IpAddr) -> Result<Vec<String>, LookupFailed> {
        sys::host_names(address).ok_or(LookupFailed)
    }

    fn netgroup(&self, name: &str) -> Result<Vec<String>, LookupFailed> {
        sys::netgroup_hosts(name).ok_or(LookupFailed)
    }
}

/// Fails every lookup at once, and records that it was asked. This finds out, without blocking,
/// whether a decision needs a name service.
#[derive(Default)]
pub(crate) struct DryRunResolver(Cell<bool>);

impl DryRunResolver {
    pub(crate) fn was_asked(&self) -> bool {
        self.0.get()
    }

    fn defer<T>(&self) -> Result<T, LookupFailed> {
        self.0.set(true);
        Err(LookupFailed)
    }
}

impl Resolver for DryRunResolver {
    fn addresses(&self, _: &str) -> Result<Vec<IpAddr>, LookupFailed> {
        self.defer()
    }

    fn names(&self, _: IpAddr) -> Result<Vec<String>, LookupFailed> {
        self.defer()
    }

    fn netgroup(&self, _: &str) -> Result<Vec<String>, LookupFailed> {
        self.defer()
    }
}

//! What no client may reach or change, tried with every call, on every transport, in every version.
//!
//! With an RDMA device's address in `FLITFS_DEVICE_ADDRESS`, the transport is verbs instead.

mod calls;
mod client;
mod memory;
mod nlm;
mod other_exports;
mod outside;
mod rights;
mod sandbox;
mod unauthorized;
mod wire;

use std::net::IpAddr;

use flitfs_server::{Builder, Provider, Transport};

use crate::harness::builder;

/// How a client talks to the server.
#[derive(Clone, Copy, Debug)]
struct Route {
    transport: Transport,
    version: Version,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Version {
    V3,
    V40,
    V42,
}

const VERSIONS: [Version; 3] = [Version::V3, Version::V40, Version::V42];

fn on_every_route(test: impl Fn(Route)) {
    for transport in transports() {
        for version in VERSIONS {
            let route = Route { transport, version };
            // Shown if the test fails.
            println!("{route:?}");
            test(route);
        }
    }
}

fn transports() -> Vec<Transport> {
    let software = [Provider::Roce, Provider::Iwarp, Provider::Opa].map(Transport::Rdma);
    match device_address() {
        Some(_) => vec![Transport::Rdma(Provider::Verbs)],
        None => [&[Transport::Tcp], &software[..]].concat(),
    }
}

fn device_address() -> Option<IpAddr> {
    let address = std::env::var("FLITFS_DEVICE_ADDRESS").ok()?;
    Some(address.parse().unwrap())
}

impl Route {
    /// A server for this route. Every server of these tests has the same key.
    fn builder(self) -> Builder {
        let builder = builder().key([1; 16]).transports([self.transport]);
        match device_address() {
            Some(address) => builder.listen(address).allow(address),
            None => builder,
        }
    }
}

//! RDMA connections in user space, with or without RDMA hardware.
//!
//! A [`Connection`] is an ordered channel that carries Sends, RDMA Writes and RDMA Reads, reliably
//! unless [`Config::unreliable`] says otherwise.
//!
//! Work is posted by value, so memory that the peer or the wire may still touch is never reachable
//! from the caller; it comes back in a [`Completion`].
//!
//! Four [providers](Provider) implement the API: RoCEv2, iWARP and Omni-Path in software, and any
//! device that rdma-core drives.
//!
//! ```
//! use flitfs_rdma::{Completion, Config, Connection};
//!
//! # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
//! let (mut a, mut b) = Connection::pair(&Config::default(), b"", b"");
//! a.send(1, "hello".into(), None);
//! let Completion::Received { data, .. } = b.completion().await? else { unreachable!() };
//! assert_eq!(data, "hello");
//! # Ok::<_, flitfs_rdma::Error>(()) }).unwrap();
//! ```

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;

mod addr;
mod config;
mod connection;
mod counters;
mod device;
mod dispatch;
mod error;
mod gather;
mod ib;
mod iwarp;
mod lid;
mod listener;
mod memory;
mod opa;
mod pair;
#[cfg(test)]
mod pcap;
mod provider;
mod random;
mod roce;
mod udp;
mod verbs;
mod work;

pub use config::{Config, OpaConfig};
pub use connection::Connection;
pub use counters::Counters;
pub use device::{Device, Fabric, PortState, Unavailable};
pub use error::{Error, RejectReason, Status};
pub use lid::{Lid, LidError};
pub use listener::{Listener, Origin, Request};
pub use provider::Provider;
#[doc(hidden)]
pub use roce::wire;
pub use udp::{Parameters, QueuePair};
pub use verbs::{devices, locked_memory_limit};
pub use work::{Completion, Key, Segment};

//! The InfiniBand transport, with no I/O, no clock and no knowledge of the link under it.
//!
//! Packets and the time go in through `handle_*`; packets, completions and deadlines come out
//! through `poll_*`. The same code therefore runs on sockets and on a simulated link.

pub(crate) mod cm;
pub(crate) mod message;
pub(crate) mod packet;
pub(crate) mod qp;
pub(crate) mod rc;
mod recovery;
#[cfg(test)]
mod simulation;
pub(crate) mod tid;
mod uc;
mod units;

pub(crate) use units::{Mtu, Psn, Qpn};

//! The InfiniBand transport, with no I/O, no clock and no knowledge of the link under it.
//!
//! Packets and the time go in through `handle_*`; packets, completions and deadlines come out
//! through `poll_*`. The same code therefore runs on sockets and on a simulated link.
//!
//! Start at [`cm`], which sets a connection up and owns its [queue pair](qp). That is reliable
//! ([`rc`]) or unreliable ([`uc`]). [`packet`] is the wire format, and [`tid`] is Omni-Path's TID
//! RDMA.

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

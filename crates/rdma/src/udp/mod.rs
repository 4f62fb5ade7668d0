//! InfiniBand transport packets in UDP datagrams, from an ordinary socket.
//!
//! An [endpoint] is one socket and the connections on it, behind one lock. Its [driver] task does
//! the I/O; the owner's [channel] only queues work and takes completions. A listener has one
//! endpoint for each event loop, all on one port, and the kernel [steers](steering) each packet to
//! the right endpoint by its destination queue pair. A client has an endpoint to itself, unless its
//! server is not flitfs (see [connect](mod@connect)).
//!
//! RoCE and Omni-Path differ here only in their [framing], which wraps each packet for its
//! datagram.

mod buffer_shares;
mod channel;
mod connect;
mod connection;
mod driver;
mod endpoint;
mod framing;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod listen;
mod out_of_band;
mod registered_socket;
mod socket;
mod steering;
mod sys;
#[cfg(test)]
mod tests;
mod transmit_queue;

pub(crate) use connect::connect;
pub(crate) use framing::Framing;
pub(crate) use listen::listen;
pub use out_of_band::{Parameters, QueuePair};

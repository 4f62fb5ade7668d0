//! iWARP in software: RDMAP (RFC 5040) over DDP (RFC 5041) over MPA (RFC 5044, RFC 6581), on an
//! ordinary TCP socket.
//!
//! A connection starts with one [MPA frame](mpa) each way, by which the ends
//! [negotiate](negotiation) its parameters. From then on TCP carries [FPDUs](fpdu), each with one
//! [DDP segment](ddp) of an [RDMAP message](rdmap). The [stream] turns work into segments and
//! segments into completions, without I/O, and the connection's [driver] task moves the bytes. TCP
//! does all recovery, so any fault ends the connection, with a [Terminate](terminate) that says
//! why.

mod batch;
mod cause;
mod connect;
mod connection;
mod ddp;
mod deframer;
mod driver;
mod fpdu;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod listen;
mod mpa;
mod negotiation;
mod rdmap;
mod socket;
mod stream;
mod terminate;
#[cfg(test)]
mod tests;

pub(crate) use connect::connect;
pub(crate) use listen::listen;

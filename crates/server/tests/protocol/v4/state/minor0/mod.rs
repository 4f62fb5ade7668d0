//! NFSv4.0.

pub(super) mod client;
mod client_ids;
mod compound;
mod other_clients;
mod owners;
pub(super) mod retransmission;
mod stateids;
mod status;

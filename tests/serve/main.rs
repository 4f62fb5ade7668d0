//! `flitfs serve` as a process. Each test starts the command in a [`home::Home`] of its own.

mod budgets;
mod exports;
mod home;
mod isolation;
mod limits;
mod metrics;
mod nfs3_client;
mod notify;
mod raw_rpc;
mod scale;
mod secure;
mod security;
mod startup;
mod state;
mod status;

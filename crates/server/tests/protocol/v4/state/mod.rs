//! Sessions, opens, locks, delegations and restarts.

mod client;
mod contention;
mod courtesy;
mod delegations;
mod isolation;
mod limits;
mod locks;
mod minor0;
mod opens;
mod restart;
mod sessions;
mod with_nlm;

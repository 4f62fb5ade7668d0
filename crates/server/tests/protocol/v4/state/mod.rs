//! Sessions, opens, locks, delegations and restarts.

mod courtesy;
mod crowd;
mod delegations;
mod limits;
mod locks;
mod opens;
mod peer;
mod restart;
mod sessions;

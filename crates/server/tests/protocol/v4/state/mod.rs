//! Sessions, opens, locks, delegations and restarts.

mod courtesy;
mod crowd;
mod delegations;
mod isolation;
mod limits;
mod locks;
mod opens;
mod peer;
mod restart;
mod sessions;

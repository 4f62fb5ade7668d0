//! The locks of NFSv3: NLM, and its status monitor, NSM. The tests that also need an NFSv4 client
//! are in `v4/state/with_nlm.rs`.

mod admission;
mod blocking;
pub(crate) mod host;
mod locks;
mod macos;
mod monitor;
mod restart;
mod services;
mod shares;

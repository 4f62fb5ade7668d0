//! The process's budget of file descriptors.

use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};

use crate::Budget;

/// The descriptors that all servers and file systems of this process draw on.
///
/// It is sized by [`descriptor_limit`] at its first use, less a margin for what is not counted:
/// listening TCP sockets, and the program that embeds the server.
pub fn descriptors() -> &'static Budget {
    static BUDGET: LazyLock<Budget> = LazyLock::new(|| {
        let limit = descriptor_limit();
        Budget::new(limit.saturating_sub(MARGIN_MIN.max(limit / 16)))
    });
    &BUDGET
}

/// How many of the [`descriptors`] the files that clients hold open must leave free, for
/// connections and running calls.
pub fn descriptors_kept_from_opens() -> usize {
    descriptors().capacity() / 8
}

/// The soft limit on open files, as `ulimit -n` shows it.
pub fn descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    // A descriptor is an `int`.
    limit.min(i32::MAX as u64) as usize
}

const MARGIN_MIN: usize = 32;

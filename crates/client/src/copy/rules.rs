//! What the caller has asked of a copy.

use std::num::NonZeroU64;

use super::exclude::Excludes;

/// The methods of [`Transfer`](super::Transfer) describe these.
#[derive(Default)]
pub(super) struct Rules {
    pub(super) recursive: bool,
    pub(super) follow_symlinks: bool,
    pub(super) is_sync: bool,
    pub(super) force: bool,
    pub(super) is_dest_exact: bool,
    pub(super) archive: bool,
    pub(super) delete: bool,
    pub(super) checksum: bool,
    pub(super) update: bool,
    pub(super) is_dry_run: bool,
    pub(super) counts_ahead: bool,
    pub(super) excludes: Excludes,
    pub(super) bytes_per_second_max: Option<NonZeroU64>,
    /// The umask of the destination's missing parents, if they are to be made.
    pub(super) parents_umask: Option<u32>,
}

//! How to mount.

use std::time::Duration;

/// How to mount. Start from [`Options::default`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// How long attributes and names are used without asking the server. Opening or locking a file
    /// asks regardless.
    pub cache_time: Duration,
    /// Whether every user of this machine may use the mount. Each call then carries the credential
    /// of the process that caused it, where it otherwise carries the client's.
    pub allow_other: bool,
    /// A user and group to show as the owners of every file. This is for a device that was mounted
    /// in another user namespace, where the kernel refuses to change a file whose owners have no IDs.
    pub shown_owner: Option<(u32, u32)>,
    /// Whether the kernel refuses every change, as with the mount option `ro`.
    pub read_only: bool,
    /// Whether the kernel refuses to run programs from the mount, as with `noexec`.
    pub no_exec: bool,
    /// Whether each write returns only when its data is safe, as with `sync`.
    pub sync: bool,
    /// What the mount table shows as the source, such as the URL.
    pub source: String,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            // The shortest time for which Linux's client caches attributes (`acregmin`).
            cache_time: Duration::from_secs(3),
            allow_other: false,
            shown_owner: None,
            read_only: false,
            no_exec: false,
            sync: false,
            source: "flitfs".to_owned(),
        }
    }
}

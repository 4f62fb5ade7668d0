//! Who is calling, and which resources the call may use.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use flitfs_runtime::{Pool, Reservation};
use parking_lot::Mutex;

/// The caller and the resources of one call to a file system.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    /// On whose behalf the call is made, after any squashing.
    pub caller: Caller<'a>,
    pub(crate) resources: Option<&'a CallResources<'a>>,
}

impl<'a> Context<'a> {
    /// A call by `caller`.
    pub const fn new(caller: Caller<'a>) -> Self {
        Self {
            caller,
            resources: None,
        }
    }

    /// Attaches the resources of the RPC call that this file system call is part of.
    pub fn with_resources(mut self, resources: &'a CallResources<'a>) -> Self {
        self.resources = Some(resources);
        self
    }

    /// The pool for the buffers of reads. An RDMA adapter sends these buffers without a copy.
    pub fn pool(&self) -> &'a Pool {
        static SHARED: LazyLock<Pool> = LazyLock::new(Pool::default);
        self.resources.map_or(&SHARED, |resources| resources.pool)
    }

    pub(crate) fn note_change(&self) {
        if let Some(resources) = self.resources {
            resources.has_changed.store(true, Relaxed);
        }
    }

    pub(crate) fn has_changed(&self) -> bool {
        self.resources
            .is_some_and(|it| it.has_changed.load(Relaxed))
    }
}

/// What the file system calls that serve one RPC call share, until that call ends.
#[derive(Debug)]
pub struct CallResources<'a> {
    pool: &'a Pool,
    /// Whether the call may have changed a local file system, and so can no longer be refused with
    /// [`Error::TryLater`](crate::Error::TryLater).
    has_changed: AtomicBool,
    /// The descriptors reserved for a file that the call is about to open.
    pub(crate) open: Mutex<Option<Reservation>>,
}

impl<'a> CallResources<'a> {
    /// The resources of a call whose buffers come from `pool`.
    pub fn new(pool: &'a Pool) -> Self {
        Self {
            pool,
            has_changed: AtomicBool::new(false),
            open: Mutex::default(),
        }
    }
}

/// A user and their groups.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Caller<'a> {
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// The supplementary groups.
    pub groups: &'a [u32],
}

impl Caller<'_> {
    /// The superuser, with no supplementary groups.
    pub const ROOT: Self = Self {
        uid: 0,
        gid: 0,
        groups: &[],
    };

    /// Whether `gid` is the primary group or a supplementary one.
    pub fn is_in_group(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }
}

/// Kinds of access to a file, as in one triple of mode bits.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Access {
    /// Read a file or list a directory.
    pub read: bool,
    /// Write a file or change a directory.
    pub write: bool,
    /// Run a file or look a name up in a directory.
    pub execute: bool,
}

impl Access {
    /// Every kind.
    pub const ALL: Self = Self {
        read: true,
        write: true,
        execute: true,
    };
}

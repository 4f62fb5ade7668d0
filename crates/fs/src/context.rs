//! Who is calling, and from what kind of thread.

use crate::{Error, Result};

/// The circumstances of one call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Context<'a> {
    /// On whose behalf the call is made, after any squashing.
    pub caller: Caller<'a>,
    /// False on an event loop. Whatever is known to wait then returns [`Error::WouldBlock`] before
    /// any side effect, and the server repeats the call on a worker thread.
    pub may_block: bool,
}

impl<'a> Context<'a> {
    /// A call by `caller`.
    pub fn new(caller: Caller<'a>, may_block: bool) -> Self {
        Self { caller, may_block }
    }

    /// Returns [`Error::WouldBlock`] unless the call may wait.
    pub fn ensure_may_block(&self) -> Result<()> {
        self.may_block.then_some(()).ok_or(Error::WouldBlock)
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

//! Acting as the caller, on one thread.
//!
//! The effective ids are switched, not just the file-system ids, because that also drops
//! `CAP_SYS_RESOURCE`, which would let the caller past quotas and into reserved blocks.
//!
//! A thread that has switched never gets its original `struct cred` back, only an equal one, and
//! Linux then refuses its every `write` to an RDMA device that was opened earlier
//! (`ib_safe_file_access`). So only worker threads switch: never an event loop, nor the thread that
//! opens the file system.

use std::marker::PhantomData;
use std::thread;

use flitfs_runtime::is_in_brief_job;
use rustix::io::Errno;
use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{
    CapabilitySet, capabilities, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};

use crate::{Caller, Error, Result};

/// The server's own identity.
pub(super) struct Credentials {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    can_switch: bool,
}

/// While this lives, its thread has the caller's identity.
#[must_use]
pub(super) struct Impersonation<'a> {
    server: &'a Credentials,
    _stays_on_thread: PhantomData<*const ()>,
}

impl Credentials {
    pub(super) fn current() -> Result<Self, Errno> {
        let uid = geteuid();
        let groups = getgroups()?;
        let needed = CapabilitySet::SETUID | CapabilitySet::SETGID;
        // The root of a user namespace with a single user has the capabilities, but no setgroups.
        let try_groups = || set_thread_groups(&groups).is_ok();
        let can_switch = uid.is_root()
            && capabilities(None)?.effective.contains(needed)
            && thread::scope(|scope| scope.spawn(try_groups).join().is_ok_and(|works| works));
        Ok(Self {
            uid,
            gid: getegid(),
            groups,
            can_switch,
        })
    }

    pub(super) fn can_switch(&self) -> bool {
        self.can_switch
    }

    pub(super) fn uid(&self) -> u32 {
        self.uid.as_raw()
    }

    pub(super) fn is_in_group(&self, gid: u32) -> bool {
        let mut groups = self.groups.iter().chain([&self.gid]);
        groups.any(|group| group.as_raw() == gid)
    }

    /// The user that the kernel will see while the server acts for `caller`.
    pub(super) fn acting_uid(&self, caller: Caller) -> u32 {
        if self.can_switch {
            caller.uid
        } else {
            self.uid()
        }
    }

    /// Whether acting for `caller` changes the thread's credentials.
    pub(super) fn switches_for(&self, caller: Caller) -> bool {
        self.can_switch && (caller.uid != 0 || caller.gid != self.gid.as_raw())
    }

    /// Takes on the identity of the caller, if the server can.
    pub(super) fn act_as(&self, caller: Caller) -> Result<Option<Impersonation<'_>>> {
        if !self.switches_for(caller) {
            return Ok(None);
        }
        assert!(!is_in_brief_job(), "a loop's thread must keep its identity");
        // To the kernel, -1 means "no change", which would leave the caller as root.
        if caller.uid == u32::MAX || caller.is_in_group(u32::MAX) {
            return Err(Error::AccessDenied);
        }
        let groups: Vec<_> = caller.groups.iter().copied().map(Gid::from_raw).collect();
        let impersonation = Impersonation {
            server: self,
            _stays_on_thread: PhantomData,
        };
        // These fail if the ids are not mapped in the server's user namespace.
        set_thread_groups(&groups)
            .and_then(|()| set_thread_res_gid(None, Gid::from_raw(caller.gid), None))
            .and_then(|()| set_thread_res_uid(None, Uid::from_raw(caller.uid), None))
            .map_err(|_| Error::AccessDenied)?;
        Ok(Some(impersonation))
    }
}

impl Drop for Impersonation<'_> {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, self.server.uid, None)
            .and_then(|()| set_thread_res_gid(None, self.server.gid, None))
            .and_then(|()| set_thread_groups(&self.server.groups));
        if let Err(errno) = restored {
            // Otherwise the thread would serve other callers with this caller's identity.
            tracing::error!("cannot take back the server's own identity: {errno}");
            std::process::abort();
        }
    }
}

//! Asking the kernel whether the caller may use a file, where the file system has rules of its own.
//!
//! NFSv4 and Windows ACLs, a remote server or a FUSE daemon may deny what the mode bits allow. The
//! kernel applies such rules to changes of names and attributes, which are made as the caller. But
//! files are found, opened and listed as root, and their descriptors are shared. So before each
//! use, the server takes on the caller's identity and tries `access(2)`. A FUSE daemon or a remote
//! server may decide only when a file is opened, so there it tries `open(2)` too.
//!
//! Only a worker may switch identity. The results are [cached](super::access_cache) for a moment,
//! so that most calls need no worker.
//!
//! A result expires when the file's ctime changes, as it does at every write. But closing a file
//! that was open for writing can make a FUSE daemon or a network client upload it, and some allow
//! only one such open. So a run of writes is checked once, at its start, as if the writer had the
//! file open.

use rustix::fs::{Access as Mode, AtFlags, CWD, OFlags, StatVfsMountFlags};
use rustix::io::Errno;

use super::access_cache::{AccessFact, AccessQuery};
use super::credentials::Credentials;
use super::fd;
use super::job::JobContext;
use super::node::LocalNode;
use super::volume::FsType;
use crate::{Access, Caller, Error, FileType, Name, Result};

/// Whether the kernel must be asked, with the identity of `caller`, about access to `node`. A
/// private FUSE mount that the server was told to serve is exempt, since the kernel would refuse
/// every user but its owner.
pub(super) fn needs_kernel_check(
    credentials: &Credentials,
    caller: Caller,
    node: &LocalNode,
) -> bool {
    let volume = &node.inode.volume;
    volume.kind.may_have_own_rules()
        && !volume.is_private
        && credentials.can_switch()
        && caller.uid != 0
        && node.inode.file_type != FileType::Symlink
}

/// A copy of `node` whose [`allowed`](LocalNode::allowed) says what the caller may do without a new
/// check.
pub(super) fn with_cached_access(
    credentials: &Credentials,
    caller: Caller,
    node: &LocalNode,
) -> LocalNode {
    let cache = &node.inode.access;
    let is_allowed = |mode| {
        let fact = AccessFact::Checked {
            query: AccessQuery::Access(mode),
            ctime: node.attributes.ctime,
            is_allowed: true,
        };
        cache.has(caller, fact)
    };
    let allowed = if !needs_kernel_check(credentials, caller, node) {
        Access::ALL
    } else if node.inode.volume.kind.is_remote() {
        Access::default()
    } else {
        Access {
            read: is_allowed(Mode::READ_OK),
            write: cache.has(caller, AccessFact::Writing),
            execute: is_allowed(Mode::EXEC_OK),
        }
    };
    LocalNode {
        allowed,
        ..node.clone()
    }
}

impl JobContext<'_> {
    /// What the kernel would let the caller do, for telling clients. It opens nothing for writing,
    /// which a FUSE daemon might take for a change.
    pub(super) fn kernel_access(&self, node: &LocalNode) -> Result<Access> {
        if !self.needs_kernel_check(node) {
            return Ok(Access::ALL);
        }
        // `noexec` is about this machine's processes, not the client's.
        let is_noexec = || {
            let flags = rustix::fs::fstatvfs(&*node.inode).map(|fs| fs.f_flag);
            !node.inode.is_directory()
                && flags.is_ok_and(|flags| flags.contains(StatVfsMountFlags::NOEXEC))
        };
        Ok(Access {
            read: self.may_open(node, Mode::READ_OK, OFlags::RDONLY)?,
            write: self.ask(node, AccessQuery::Access(Mode::WRITE_OK))?,
            execute: self.ask(node, AccessQuery::Access(Mode::EXEC_OK))? || is_noexec(),
        })
    }

    /// Checks that the caller may read a file, a directory or extended attributes.
    pub(super) fn ensure_kernel_allows_read(&self, node: &LocalNode) -> Result<()> {
        if !self.needs_kernel_check(node) || node.allowed.read {
            return Ok(());
        }
        if self.ask(node, AccessQuery::Access(Mode::READ_OK))? {
            return ensure(self.opens(node, OFlags::RDONLY)?);
        }
        // To run a program, a client must read it, even if its mode allows only running it.
        let mode = node.attributes.mode;
        let is_run_only = !node.inode.is_directory() && mode & 0o111 & !(mode >> 2) != 0;
        ensure(is_run_only && self.ask(node, AccessQuery::Access(Mode::EXEC_OK))?)
    }

    /// Checks that the caller may write a file without having it open.
    pub(super) fn ensure_kernel_allows_write(&self, node: &LocalNode) -> Result<()> {
        if !self.needs_kernel_check(node) {
            return Ok(());
        }
        let cache = &node.inode.access;
        let is_in_run = node.allowed.write
            || cache.has(self.caller, AccessFact::Writing)
            || cache.has(self.caller, AccessFact::Created);
        ensure(is_in_run || self.may_open(node, Mode::WRITE_OK, OFlags::WRONLY)?)?;
        cache.insert(self.caller, AccessFact::Writing);
        Ok(())
    }

    /// Lets the caller open and write a regular file that the kernel has just let them make.
    pub(super) fn note_creator(&self, node: &LocalNode) {
        if self.needs_kernel_check(node) {
            node.inode.access.insert(self.caller, AccessFact::Created);
        }
    }

    /// Checks that the caller may open a file. The owner is exempt where the mode bits themselves
    /// deny the access: the server allows such an open only of a file that the caller has just
    /// made, or had open before.
    pub(super) fn ensure_kernel_allows_open(&self, node: &LocalNode, access: Access) -> Result<()> {
        node.inode.file_type.ensure_regular()?;
        if !self.needs_kernel_check(node) || node.inode.access.has(self.caller, AccessFact::Created)
        {
            return Ok(());
        }
        let is_overridden =
            |bit: u32| node.is_owned_by(self.caller) && node.attributes.mode & bit == 0;
        if access.read && !is_overridden(0o400) {
            self.ensure_kernel_allows_read(node)?;
        }
        if access.write && !is_overridden(0o200) {
            ensure(self.may_open(node, Mode::WRITE_OK, OFlags::WRONLY)?)?;
        }
        Ok(())
    }

    pub(super) fn ensure_kernel_allows_lookup(&self, dir: &LocalNode, name: Name) -> Result<()> {
        if !self.needs_kernel_check(dir) || dir.allowed.execute {
            return Ok(());
        }
        ensure(self.ask(dir, AccessQuery::Access(Mode::EXEC_OK))?)?;
        // A FUSE daemon may decide name by name.
        if dir.inode.volume.kind == FsType::Fuse {
            let _caller = self.act_as_caller()?;
            match fd::pin_in_mount(&*dir.inode, name.as_bytes()) {
                Ok(_) | Err(Errno::XDEV) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn needs_kernel_check(&self, node: &LocalNode) -> bool {
        needs_kernel_check(&self.credentials, self.caller, node)
    }

    fn may_open(&self, node: &LocalNode, mode: Mode, flags: OFlags) -> Result<bool> {
        Ok(self.ask(node, AccessQuery::Access(mode))? && self.opens(node, flags)?)
    }

    /// Whether `open(2)` succeeds, given that `access(2)` does.
    fn opens(&self, node: &LocalNode, flags: OFlags) -> Result<bool> {
        let inode = &node.inode;
        let may_differ = inode.volume.kind.is_remote()
            && matches!(inode.file_type, FileType::Regular | FileType::Directory);
        Ok(!may_differ || self.ask(node, AccessQuery::Open(flags))?)
    }

    fn ask(&self, node: &LocalNode, query: AccessQuery) -> Result<bool> {
        let inode = &*node.inode;
        let ctime = node.attributes.ctime;
        let checked = |is_allowed| AccessFact::Checked {
            query,
            ctime,
            is_allowed,
        };
        let is_known = |&is_allowed: &bool| inode.access.has(self.caller, checked(is_allowed));
        if let Some(is_allowed) = [true, false].into_iter().find(is_known) {
            return Ok(is_allowed);
        }
        let may_keep = ctime.is_before_current_tick();
        let outcome = {
            let _caller = self.act_as_caller()?;
            match query {
                AccessQuery::Access(mode) => {
                    rustix::fs::accessat(CWD, fd::proc_path(inode), mode, AtFlags::EACCESS)
                }
                AccessQuery::Open(flags) => fd::reopen(inode, flags).map(drop),
            }
        };
        let is_allowed = match outcome {
            // These errors are not about the caller's rights, and the operation itself will report
            // them.
            Ok(()) | Err(Errno::ROFS | Errno::TXTBSY | Errno::OPNOTSUPP) => true,
            Err(Errno::ACCESS | Errno::PERM) => false,
            Err(errno) => return Err(errno.into()),
        };
        if may_keep {
            inode.access.insert(self.caller, checked(is_allowed));
        }
        Ok(is_allowed)
    }
}

fn ensure(is_allowed: bool) -> Result<()> {
    if !is_allowed {
        return Err(Error::AccessDenied);
    }
    Ok(())
}

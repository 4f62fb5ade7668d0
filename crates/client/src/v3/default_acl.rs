//! The mode of a new file below a default ACL.
//!
//! Version 3 cannot send the umask apart from the mode. So, like Linux's client, we read the
//! directory's default ACL through the NFSACL program, and apply either that or the umask.

use std::io::ErrorKind;

use flitfs_nfs::nfsacl::{Acls, Entry};

use super::Mount;
use crate::model::Handle;
use crate::{Cause, Mode};

impl Mount {
    /// The mode to send with CREATE or MKDIR in `dir`. The server applies a default ACL itself.
    pub(super) async fn mode_to_create(&self, dir: Handle, mode: Mode) -> Result<u32, Cause> {
        if mode.masked() == mode.bits {
            return Ok(mode.bits);
        }
        self.final_mode(dir, mode).await
    }

    /// The mode that a file made locally in `dir` would get.
    pub(crate) async fn final_mode(&self, dir: Handle, mode: Mode) -> Result<u32, Cause> {
        let acl = self.default_acl(dir).await?;
        if acl.is_empty() {
            return Ok(mode.masked());
        }
        let bits = |tag| {
            let entry = acl.iter().find(|entry| entry.tag & !Entry::DEFAULT == tag);
            entry.map(|entry| entry.permissions & 0o7)
        };
        let group = bits(Entry::MASK).or(bits(Entry::GROUP_OBJ));
        let [owner, group, other] =
            [bits(Entry::USER_OBJ), group, bits(Entry::OTHER)].map(Option::unwrap_or_default);
        Ok(mode.bits & (!0o777 | owner << 6 | group << 3 | other))
    }

    /// A directory's default ACL. It is empty if there is none, or if the server does not tell.
    async fn default_acl(&self, dir: Handle) -> Result<Vec<Entry>, Cause> {
        match self
            .posix_acls(dir, Acls::DEFAULT | Acls::DEFAULT_COUNT)
            .await
        {
            Ok(Some(acls)) => Ok(acls.default.entries),
            Err(cause) if cause.kind() == ErrorKind::TimedOut => Err(cause),
            _ => Ok(Vec::new()),
        }
    }
}

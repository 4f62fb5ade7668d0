//! Opening a file on the server at once, and read delegations.

use std::fmt;

use super::Protocol;
use super::access::{Access, AccessMask};
use super::file::OpenFile;
use crate::v4::HeldDelegation;
use crate::{Cause, Metadata};

/// What [`OpenFile::open_now`] found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Opened {
    /// Which of all the rights the server grants.
    pub granted: AccessMask,
    /// The attributes after the open. A delegation covers them.
    pub metadata: Metadata,
    /// A read delegation, if one was wanted and granted.
    pub delegation: Option<Delegation>,
}

/// The server's promise that nobody else changes a file without telling this client first.
///
/// The client returns it by itself when the server recalls it, and in the background when it is
/// dropped. Keep the [`OpenFile`] for as long as the delegation. Changes that this client makes
/// need not cause a recall.
pub struct Delegation(HeldDelegation);

impl OpenFile {
    /// Opens the file on the server, and gets the user's rights and the file's attributes, all in
    /// one call. It is for the caller to refuse an open that [`Opened::granted`] does not allow.
    ///
    /// Over NFSv4, OPEN is left out if the file is open for `access` already and no delegation is
    /// wanted. If OPEN is refused, this fails and the file stays as it was. A delegation is asked
    /// for only with [`Access::Read`]. NFSv3 has neither opens nor delegations.
    pub async fn open_now(&self, access: Access, wants_delegation: bool) -> Result<Opened, Cause> {
        let all = AccessMask::all();
        let mut opened = None;
        if let Protocol::V4(mount) = &*self.mount().0 {
            let share = match access {
                Access::Read => flitfs_nfs::v4::Open::READ,
                Access::Write => flitfs_nfs::v4::Open::WRITE,
                Access::ReadWrite => flitfs_nfs::v4::Open::BOTH,
            };
            let open = mount.open_now(self.open_ref(), share, all.bits(), wants_delegation);
            opened = open.await?;
        }
        let (found, delegation) = opened.map_or((None, None), |it| (it.found, it.delegation));
        let (granted, metadata) = match found {
            Some((granted, metadata)) => (AccessMask::from_bits_truncate(granted), metadata),
            None => {
                self.mount()
                    .access_with_metadata(self.handle(), all)
                    .await?
            }
        };
        Ok(Opened {
            granted,
            metadata,
            delegation: delegation.map(Delegation),
        })
    }
}

impl Delegation {
    /// Whether the promise still stands. This takes no call, and once false it stays false.
    ///
    /// It ends with a recall, when the server revokes or loses any of the client's state, when the
    /// connection for callbacks breaks, and when the lease has not been renewed in good time.
    pub fn is_held(&self) -> bool {
        self.0.is_held()
    }

    /// Returns the delegation, and waits for the server's reply. A failure is only logged.
    pub async fn give_back(self) {
        self.0.give_back().await;
    }
}

impl fmt::Debug for Delegation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delegation")
            .field("is_held", &self.is_held())
            .finish_non_exhaustive()
    }
}

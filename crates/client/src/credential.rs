//! The identity that a call claims.

use std::sync::Arc;

use flitfs_rpc::{self as rpc, SysCredential};

/// The user and groups that calls are made as (`AUTH_SYS`). It is cheap to clone.
///
/// The server takes them on trust, and may map them to others, as it usually does for root.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Credential {
    uid: u32,
    wire: Arc<rpc::Credential>,
}

impl Credential {
    /// A user, with a primary group and supplementary `groups`, of which the first 16 are sent.
    pub fn new(uid: u32, gid: u32, groups: &[u32]) -> Self {
        let groups = groups.into();
        Self {
            uid,
            wire: Arc::new(rpc::Credential::Sys(SysCredential { uid, gid, groups })),
        }
    }

    pub(crate) fn uid(&self) -> u32 {
        self.uid
    }

    pub(crate) fn wire(&self) -> &rpc::Credential {
        &self.wire
    }
}

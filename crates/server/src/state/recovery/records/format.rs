//! A client's record, as it is stored. Later versions of flitfs must be able to read it.
//!
//! A record is XDR: the format version, the reclaim level, the lease in seconds, the client's
//! optional user ID, and its name for itself. Format 1 ends there. Format 2 adds two booleans:
//! whether the client knows the server by its RDMA owner, and whether it is a courtesy client.

use std::time::Duration;

use bytes::Bytes;
use flitfs_xdr::{Decode, Decoder, Encode};

use crate::state::{ClientName, ReclaimLevel, ServerOwner};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct RecoveryRecord {
    pub(super) level: ReclaimLevel,
    pub(super) lease: Duration,
    pub(super) is_courtesy: bool,
}

/// The fields that both formats have.
#[derive(Decode, Encode)]
struct StoredRecord<'a> {
    version: u32,
    level: u32,
    lease_seconds: u32,
    principal: Option<u32>,
    owner: &'a [u8],
}

impl RecoveryRecord {
    pub(super) fn encode(self, name: &ClientName) -> Vec<u8> {
        let is_format_1 = name.server == ServerOwner::Unknown;
        let stored = StoredRecord {
            version: if is_format_1 { 1 } else { 2 },
            level: self.level as u32,
            lease_seconds: self.lease.as_secs() as u32,
            principal: name.principal,
            owner: &name.owner,
        };
        let mut message = stored.to_message();
        if !is_format_1 {
            message.put(&(name.server == ServerOwner::Rdma));
            message.put(&self.is_courtesy);
        }
        message.reduced().to_vec()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<(ClientName, Self)> {
        let bytes = Bytes::copy_from_slice(bytes);
        let mut decoder = Decoder::new(&bytes);
        let stored: StoredRecord = decoder.decode().ok()?;
        let (server, is_courtesy) = if stored.version == 1 {
            (ServerOwner::Unknown, false)
        } else if decoder.decode().ok()? {
            (ServerOwner::Rdma, decoder.decode().ok()?)
        } else {
            (ServerOwner::Main, decoder.decode().ok()?)
        };
        let levels = [
            ReclaimLevel::Opens,
            ReclaimLevel::Delegations,
            ReclaimLevel::Locks,
        ];
        let record = Self {
            level: levels
                .into_iter()
                .find(|&level| level as u32 == stored.level)?,
            lease: Duration::from_secs(stored.lease_seconds.into()),
            is_courtesy,
        };
        let name = ClientName {
            server,
            owner: stored.owner.into(),
            principal: stored.principal,
        };
        // A record is removed by its bytes, so only one that encodes back to the same bytes is
        // accepted.
        (record.encode(&name) == bytes).then_some((name, record))
    }
}

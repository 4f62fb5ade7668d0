//! A client's record, as it is stored. Later versions of flitfs must be able to read it.
//!
//! In XDR: the format version (1), the stake, the lease in seconds, the client's optional user ID,
//! and its name for itself.

use std::time::Duration;

use bytes::Bytes;
use flitfs_xdr::{Decode, Decoder, Encode};

use super::{Name, Stake};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Record {
    pub(super) stake: Stake,
    pub(super) lease: Duration,
}

#[derive(Decode, Encode)]
struct Stored<'a> {
    version: u32,
    stake: u32,
    lease_seconds: u32,
    principal: Option<u32>,
    owner: &'a [u8],
}

impl Record {
    pub(super) fn encode(self, name: &Name) -> Vec<u8> {
        let stored = Stored {
            version: VERSION,
            stake: self.stake as u32,
            lease_seconds: self.lease.as_secs() as u32,
            principal: name.principal,
            owner: &name.owner,
        };
        stored.to_message().reduced().to_vec()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<(Name, Self)> {
        let bytes = Bytes::copy_from_slice(bytes);
        let stored: Stored = Decoder::new(&bytes).decode().ok()?;
        let stakes = [Stake::Opens, Stake::Delegations, Stake::Locks];
        let record = Self {
            stake: (stakes.into_iter()).find(|&stake| stake as u32 == stored.stake)?,
            lease: Duration::from_secs(stored.lease_seconds.into()),
        };
        let name = Name {
            owner: stored.owner.into(),
            principal: stored.principal,
        };
        // Only what we would write can be removed again.
        (record.encode(&name) == bytes).then_some((name, record))
    }
}

const VERSION: u32 = 1;

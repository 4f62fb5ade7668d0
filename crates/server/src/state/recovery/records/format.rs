//! A client's record, as it is stored. Later versions of flitfs must be able to read it.
//!
//! A record is XDR: the format version, the reclaim level, the lease in seconds, the client's
//! optional user ID, and its name for itself. Format 1 ends there. Format 2 adds two booleans:
//! whether the client knows the server by its RDMA owner, and whether it is a courtesy client.
//!
//! Format 3 is for NLM clients. In place of those booleans it has whether the client calls over
//! UDP, and then the client's address and the server's, as text.
//!
//! Format 4 is for a client that has proved who it is. It is format 2 without a user ID, followed by
//! a union: 0 and a Kerberos principal's name, or 1 and the 32 bytes of a key.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use flitfs_rpc::Transport;
use flitfs_xdr::{Decode, Decoder, Encode};

use crate::state::{ClientName, NlmRoute, PrincipalId, ReclaimLevel, ServerOwner};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct RecoveryRecord {
    pub(super) level: ReclaimLevel,
    pub(super) lease: Duration,
    pub(super) is_courtesy: bool,
}

/// The fields that all formats have.
#[derive(Decode, Encode)]
struct StoredRecord<'a> {
    version: u32,
    level: u32,
    lease_seconds: u32,
    uid: Option<u32>,
    owner: &'a [u8],
}

/// What format 4 adds.
#[derive(Decode, Encode)]
#[repr(u32)]
enum ProvedPrincipal<'a> {
    Kerberos(&'a [u8]) = 0,
    Key([u8; 32]) = 1,
}

impl RecoveryRecord {
    pub(super) fn encode(self, name: &ClientName) -> Vec<u8> {
        let (uid, proved) = match &name.principal {
            PrincipalId::Anonymous => (None, None),
            PrincipalId::Uid(uid) => (Some(*uid), None),
            PrincipalId::Kerberos(name) => (None, Some(ProvedPrincipal::Kerberos(name))),
            PrincipalId::Key(key) => (None, Some(ProvedPrincipal::Key(*key.as_bytes()))),
        };
        let stored = StoredRecord {
            version: match name.server {
                ServerOwner::Unknown => 1,
                ServerOwner::Main | ServerOwner::Rdma if proved.is_some() => 4,
                ServerOwner::Main | ServerOwner::Rdma => 2,
                ServerOwner::Nlm(_) => 3,
            },
            level: self.level as u32,
            lease_seconds: self.lease.as_secs() as u32,
            uid,
            owner: &name.owner,
        };
        let mut message = stored.to_message();
        if let Some(route) = name.nlm_route() {
            message.put(&(route.transport == Transport::Udp));
            message.put(route.client.to_string().as_bytes());
            message.put(route.server.to_string().as_bytes());
        } else if stored.version != 1 {
            message.put(&(name.server == ServerOwner::Rdma));
            message.put(&self.is_courtesy);
            if let Some(proved) = proved {
                message.put(&proved);
            }
        }
        message.reduced().to_vec()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<(ClientName, Self)> {
        let bytes = Bytes::copy_from_slice(bytes);
        let mut decoder = Decoder::new(&bytes);
        let stored: StoredRecord = decoder.decode().ok()?;
        let (server, is_courtesy) = if stored.version == 1 {
            (ServerOwner::Unknown, false)
        } else if stored.version == 3 {
            (ServerOwner::Nlm(decode_route(&mut decoder)?), false)
        } else if decoder.decode().ok()? {
            (ServerOwner::Rdma, decoder.decode().ok()?)
        } else {
            (ServerOwner::Main, decoder.decode().ok()?)
        };
        let principal = if stored.version == 4 {
            match decoder.decode().ok()? {
                ProvedPrincipal::Kerberos(name) => PrincipalId::Kerberos(name.into()),
                ProvedPrincipal::Key(key) => PrincipalId::Key(key.into()),
            }
        } else {
            stored.uid.map_or(PrincipalId::Anonymous, PrincipalId::Uid)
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
            principal,
        };
        // A record is removed by its bytes, so only one that encodes back to the same bytes is
        // accepted.
        (record.encode(&name) == bytes).then_some((name, record))
    }
}

fn decode_route(decoder: &mut Decoder<'_>) -> Option<NlmRoute> {
    let is_udp = decoder.decode().ok()?;
    let mut address = || {
        let text = str::from_utf8(decoder.decode().ok()?).ok()?;
        text.parse::<SocketAddr>().ok()
    };
    Some(NlmRoute {
        transport: if is_udp {
            Transport::Udp
        } else {
            Transport::Tcp
        },
        client: address()?,
        server: address()?,
    })
}

//! Client IDs and leases in NFSv4.0 (RFC 7530 §9.1.1, §9.5). Later versions have sessions instead.

use flitfs_xdr::{Decode, Encode};

use super::{ClientId, Verifier};

super::operations! {
    RENEW: Renew => ();
    SETCLIENTID: SetClientId<'_> => SetClientIdConfirm;
    SETCLIENTID_CONFIRM: SetClientIdConfirm => ();
}

/// SETCLIENTID introduces a client, or changes where it is called back. A failure with
/// `CLID_INUSE` is followed by a [`ClientAddress`].
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct SetClientId<'a> {
    /// Differs for each run of the client.
    pub verifier: Verifier,
    /// The client's name for itself, the same in each run.
    pub owner: &'a [u8],
    /// The RPC program number for callbacks.
    pub callback_program: u32,
    /// Where the client listens for callbacks.
    pub callback_address: ClientAddress<'a>,
    /// A number that each callback repeats.
    pub callback_ident: u32,
}

/// A network address (`clientaddr4`).
#[derive(Clone, Copy, Debug, Decode, Default, Encode, PartialEq)]
pub struct ClientAddress<'a> {
    /// The transport, such as `tcp`.
    pub netid: &'a [u8],
    /// The host and port, as a universal address.
    pub address: &'a [u8],
}

/// SETCLIENTID_CONFIRM puts a SETCLIENTID into effect, by repeating what that returned.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct SetClientIdConfirm {
    /// The client's ID.
    pub client: ClientId,
    /// Differs for each SETCLIENTID.
    pub confirm: Verifier,
}

/// RENEW renews this client's lease.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Renew(pub ClientId);

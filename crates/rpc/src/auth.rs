//! Credentials (RFC 5531 §8.2, appendix A).

use std::fmt;

use flitfs_xdr::{self as xdr, Decode, Decoder, Encode, Message};
use smallvec::SmallVec;

/// Who a call claims to come from.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Credential {
    /// AUTH_NONE.
    None,
    /// AUTH_SYS.
    Sys(SysCredential),
}

impl Credential {
    /// Reads a credential and the verifier after it. After an error, the position of `decoder` is
    /// unspecified.
    pub(crate) fn decode(decoder: &mut Decoder<'_>) -> Result<Self, AuthStatus> {
        let bad = |_| AuthStatus::BAD_CREDENTIAL;
        let flavor = decoder.decode().map_err(bad)?;
        let mut body = decoder.nested(BODY_BYTES_MAX).map_err(bad)?;
        let credential = match flavor {
            AUTH_NONE => Self::None,
            AUTH_SYS => Self::Sys(body.decode().map_err(bad)?),
            _ => return Err(AuthStatus::BAD_CREDENTIAL),
        };
        decoder
            .decode::<Verifier>()
            .map_err(|_| AuthStatus::BAD_VERIFIER)?;
        Ok(credential)
    }
}

/// Writes the credential and the verifier after it.
impl Encode for Credential {
    fn encode(&self, message: &mut Message) {
        match self {
            Self::None => message.put(&AUTH_NONE).put(&0u32),
            Self::Sys(sys) => message.put(&AUTH_SYS).put(&sys.encoded_bytes()).put(sys),
        };
        message.put(&Verifier);
    }
}

/// A Unix identity, which the server can only take on trust.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct SysCredential {
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// Supplementary groups. Only the first 16 are sent.
    pub groups: SmallVec<[u32; GROUPS_MAX]>,
}

impl SysCredential {
    fn sent_groups(&self) -> &[u32] {
        &self.groups[..self.groups.len().min(GROUPS_MAX)]
    }

    fn encoded_bytes(&self) -> u32 {
        // Stamp, name length, user, group and group count are a word each.
        (xdr::padded(MACHINE_NAME.len()) + 4 * (5 + self.sent_groups().len())) as u32
    }
}

impl Encode for SysCredential {
    fn encode(&self, message: &mut Message) {
        let stamp = 0u32;
        message.put(&stamp).put(MACHINE_NAME);
        message
            .put(&self.uid)
            .put(&self.gid)
            .put(self.sent_groups());
    }
}

impl Decode<'_> for SysCredential {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, xdr::Error> {
        let _stamp: u32 = decoder.decode()?;
        decoder.opaque(MACHINE_NAME_BYTES_MAX)?;
        Ok(Self {
            uid: decoder.decode()?,
            gid: decoder.decode()?,
            groups: (0..decoder.length(GROUPS_MAX)?)
                .map(|_| decoder.decode())
                .collect::<Result<_, _>>()?,
        })
    }
}

/// A verifier. Neither AUTH_NONE nor AUTH_SYS uses one, so ours is empty and the peer's is skipped.
pub(crate) struct Verifier;

impl Encode for Verifier {
    fn encode(&self, message: &mut Message) {
        message.put(&AUTH_NONE).put(&0u32);
    }
}

impl Decode<'_> for Verifier {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, xdr::Error> {
        let _flavor: u32 = decoder.decode()?;
        decoder.opaque(BODY_BYTES_MAX)?;
        Ok(Self)
    }
}

/// Why a server refused a credential: an `auth_stat`.
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub struct AuthStatus(pub u32);

impl AuthStatus {
    /// AUTH_BADCRED. Linux also answers this to a client that it exports nothing to.
    pub const BAD_CREDENTIAL: Self = Self(1);
    /// AUTH_REJECTEDCRED.
    pub const REJECTED_CREDENTIAL: Self = Self(2);
    /// AUTH_BADVERF.
    pub const BAD_VERIFIER: Self = Self(3);
    /// AUTH_TOOWEAK: the call was refused for security reasons.
    pub const TOO_WEAK: Self = Self(5);
}

impl fmt::Display for AuthStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::BAD_CREDENTIAL => "bad credential",
            Self::REJECTED_CREDENTIAL => "rejected credential",
            Self::BAD_VERIFIER => "bad verifier",
            Self::TOO_WEAK => "authentication too weak",
            Self(code) => return write!(f, "authentication status {code}"),
        })
    }
}

const AUTH_NONE: u32 = 0;
const AUTH_SYS: u32 = 1;
const BODY_BYTES_MAX: usize = 400;
const GROUPS_MAX: usize = 16;
const MACHINE_NAME: &[u8] = b"flitfs";
const MACHINE_NAME_BYTES_MAX: usize = 255;

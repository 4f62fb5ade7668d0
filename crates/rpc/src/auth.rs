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
    /// Reads the body of a credential, unless it is of another flavor or malformed.
    pub(crate) fn parse(credential: &OpaqueAuth<'_>) -> Option<Self> {
        match credential.flavor {
            AUTH_NONE => Some(Self::None),
            AUTH_SYS => credential.body.clone().decode().ok().map(Self::Sys),
            _ => None,
        }
    }
}

/// Writes the credential and the verifier after it.
impl Encode for Credential {
    fn encode(&self, message: &mut Message) {
        match self {
            Self::None => message.put(&AUTH_NONE).put(&0u32),
            Self::Sys(sys) => message.put(&AUTH_SYS).put(&sys.encoded_bytes()).put(sys),
        };
        message.put(&Verifier::NONE);
    }
}

/// A Unix identity. In a call, the server can only take it on trust.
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

/// A credential or a verifier that has been received, and whose body is yet to be read.
#[derive(Clone)]
pub(crate) struct OpaqueAuth<'a> {
    pub(crate) flavor: u32,
    pub(crate) body: Decoder<'a>,
}

impl OpaqueAuth<'_> {
    pub(crate) fn is(&self, verifier: Verifier<'_>) -> bool {
        (self.flavor, self.body.rest()) == (verifier.flavor, verifier.body)
    }
}

impl<'a> Decode<'a> for OpaqueAuth<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, xdr::Error> {
        Ok(Self {
            flavor: decoder.decode()?,
            body: decoder.nested(BODY_BYTES_MAX)?,
        })
    }
}

/// A verifier to send.
#[derive(Clone, Copy, Encode)]
pub(crate) struct Verifier<'a> {
    pub(crate) flavor: u32,
    pub(crate) body: &'a [u8],
}

impl Verifier<'_> {
    /// What AUTH_NONE and AUTH_SYS send.
    pub(crate) const NONE: Self = Self {
        flavor: AUTH_NONE,
        body: &[],
    };

    /// A server's consent to TLS (RFC 9289 §4.1).
    pub(crate) const START_TLS: Self = Self {
        flavor: AUTH_NONE,
        body: b"STARTTLS",
    };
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
    /// RPCSEC_GSS_CREDPROBLEM: the server has no such context, or the header's checksum is wrong.
    pub const GSS_CREDENTIAL_PROBLEM: Self = Self(13);
    /// RPCSEC_GSS_CTXPROBLEM: the context has expired.
    pub const GSS_CONTEXT_PROBLEM: Self = Self(14);
}

impl fmt::Display for AuthStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::BAD_CREDENTIAL => "bad credential",
            Self::REJECTED_CREDENTIAL => "rejected credential",
            Self::BAD_VERIFIER => "bad verifier",
            Self::TOO_WEAK => "authentication too weak",
            Self::GSS_CREDENTIAL_PROBLEM => "unknown Kerberos context, or a wrong checksum",
            Self::GSS_CONTEXT_PROBLEM => "expired Kerberos context",
            Self(code) => return write!(f, "authentication status {code}"),
        })
    }
}

pub(crate) const AUTH_NONE: u32 = 0;
pub(crate) const AUTH_SYS: u32 = 1;
pub(crate) const RPCSEC_GSS: u32 = 6;
pub(crate) const AUTH_TLS: u32 = 7;
const BODY_BYTES_MAX: usize = 400;
const GROUPS_MAX: usize = 16;
const MACHINE_NAME: &[u8] = b"flitfs";
const MACHINE_NAME_BYTES_MAX: usize = 255;

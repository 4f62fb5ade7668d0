//! Failures of the library, and the causes that a user can do something about.

use crate::handles::Token;
use crate::library::{Library, Oid};

/// Why a context could not be made or used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}{}", kind.prefix(), text.replace(char::is_control, "?"))]
pub struct Error {
    kind: ErrorKind,
    major: u32,
    minor: u32,
    /// The library's own words, which may quote a name that a peer chose.
    text: String,
}

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The GSSAPI library is not installed.
    NoLibrary,
    /// The client has no ticket, or the server no key.
    NoCredentials,
    /// The client's ticket has expired.
    TicketExpired,
    /// The clocks of the client, the server and the KDC are too far apart.
    ClockSkew,
    /// The KDC knows no such service.
    UnknownService,
    /// The server's keytab lacks the key that the ticket was made for.
    WrongKeytab,
    /// No KDC answers.
    KdcUnreachable,
    /// Any other cause, such as a message that was altered.
    Other,
}

impl Error {
    /// The error that a peer has reported by its status codes.
    pub fn from_status(major: u32, minor: u32) -> Self {
        Self {
            kind: ErrorKind::of(major, minor),
            major,
            minor,
            text: format!("GSS status {major:#x}, minor status {minor:#x}"),
        }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The major and the minor status, for reporting the error to a peer.
    pub fn status(&self) -> (u32, u32) {
        (self.major, self.minor)
    }

    pub(crate) fn other(text: impl Into<String>) -> Self {
        Self {
            kind: ErrorKind::Other,
            major: FAILURE,
            minor: 0,
            text: text.into(),
        }
    }
}

impl ErrorKind {
    /// What a user can do about it, in a few words.
    pub fn cure(self) -> Option<&'static str> {
        Some(match self {
            Self::NoLibrary => "install it (Debian: libgssapi-krb5-2; Fedora: krb5-libs)",
            Self::NoCredentials | Self::TicketExpired => "get a ticket with kinit",
            Self::ClockSkew => "set the clocks, as with NTP",
            Self::UnknownService => "call the server by the host name that its principal has",
            Self::WrongKeytab => "run kinit again, or give the server its principal's present key",
            Self::KdcUnreachable => "check the KDC and its entry in krb5.conf",
            Self::Other => return None,
        })
    }

    fn of(major: u32, minor: u32) -> Self {
        // MIT's codes count from one base, and the first are those of RFC 4120 §7.5.9.
        match (major & ERRORS, minor.wrapping_sub(KRB5_BASE)) {
            (CREDENTIALS_EXPIRED, _) | (_, TKT_EXPIRED) => Self::TicketExpired,
            (_, SKEW | TKT_NYV) => Self::ClockSkew,
            (_, S_PRINCIPAL_UNKNOWN) => Self::UnknownService,
            (_, BAD_INTEGRITY | NOT_US | BADKEYVER | NOKEY) => Self::WrongKeytab,
            (_, KDC_UNREACH | REALM_CANT_RESOLVE) => Self::KdcUnreachable,
            (NO_CRED, _) | (_, CC_NOTFOUND | FCC_NOFILE) => Self::NoCredentials,
            _ => Self::Other,
        }
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::NoLibrary => "cannot load MIT's Kerberos library: ",
            Self::TicketExpired => "the ticket has expired: ",
            Self::ClockSkew => "the clocks of the client, the server and the KDC disagree: ",
            Self::WrongKeytab => "the server's keytab does not fit the ticket: ",
            _ => "",
        }
    }
}

pub(crate) fn library() -> Result<&'static Library, Error> {
    Library::load().map_err(|why| Error {
        kind: ErrorKind::NoLibrary,
        ..Error::other(why)
    })
}

/// Makes a `call` of the library, which gets the place for the minor status. Returns whether the
/// library wants another token.
pub(crate) fn check(
    library: &'static Library,
    call: impl FnOnce(&mut u32) -> u32,
) -> Result<bool, Error> {
    let mut minor = 0;
    let major = call(&mut minor);
    if major & ERRORS == 0 {
        return Ok(major & CONTINUE_NEEDED != 0);
    }
    // The minor status tells more, unless the failure is that of a single message.
    let (status, status_type) = match major & ERRORS {
        FAILURE | NO_CRED | CREDENTIALS_EXPIRED if minor != 0 => (minor, MECH_CODE),
        _ => (major, GSS_CODE),
    };
    let mut text = Token::new(library);
    // SAFETY: the arguments are valid, and any status may be asked for.
    unsafe {
        let display = library.gss_display_status;
        display(
            &mut 0,
            status,
            status_type,
            &Oid::KERBEROS,
            &mut 0,
            &mut text.buffer,
        )
    };
    Err(Error {
        text: String::from_utf8_lossy(&text).trim_end_matches('\0').into(),
        ..Error::from_status(major, minor)
    })
}

const CONTINUE_NEEDED: u32 = 1;
/// The bits of a major status that mean failure.
const ERRORS: u32 = 0xffff_0000;
const NO_CRED: u32 = 7 << 16;
const CREDENTIALS_EXPIRED: u32 = 11 << 16;
const FAILURE: u32 = 13 << 16;
const GSS_CODE: i32 = 1;
const MECH_CODE: i32 = 2;

const KRB5_BASE: u32 = (-1_765_328_384_i32).cast_unsigned();
const S_PRINCIPAL_UNKNOWN: u32 = 7;
const BAD_INTEGRITY: u32 = 31;
const TKT_EXPIRED: u32 = 32;
const TKT_NYV: u32 = 33;
const NOT_US: u32 = 35;
const SKEW: u32 = 37;
const BADKEYVER: u32 = 44;
const NOKEY: u32 = 45;
const CC_NOTFOUND: u32 = 141;
const KDC_UNREACH: u32 = 156;
const FCC_NOFILE: u32 = 195;
const REALM_CANT_RESOLVE: u32 = 220;

//! The operations that move the current and the saved filehandle (RFC 8881 §16.2.3.1.1).

use flitfs_xdr::{Decode, Encode};

use super::Handle;

super::operations! {
    GETFH: GetFh => Handle;
    LOOKUP: Lookup<'_> => ();
    LOOKUPP: LookupParent => ();
    PUTFH: PutFh => ();
    PUTPUBFH: PutPubFh => ();
    PUTROOTFH: PutRootFh => ();
    RESTOREFH: RestoreFh => ();
    SAVEFH: SaveFh => ();
    SECINFO: SecInfo<'_> => Vec<Flavor<'r>>;
    SECINFO_NO_NAME: SecInfoNoName => Vec<Flavor<'r>>;
}

/// PUTFH makes this file the current one.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct PutFh(pub Handle);

/// PUTROOTFH makes the top of the server's name space the current file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct PutRootFh;

/// PUTPUBFH makes the server's public directory the current file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct PutPubFh;

/// GETFH returns the current file's handle.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct GetFh;

/// SAVEFH makes the current file the saved one too.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct SaveFh;

/// RESTOREFH makes the saved file the current one.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct RestoreFh;

/// LOOKUP goes from the current directory to its entry of this name.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Lookup<'a>(pub &'a [u8]);

/// LOOKUPP goes from the current directory to its parent.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct LookupParent;

/// SECINFO lists the flavors that may access the entry of this name. It consumes the current
/// filehandle.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct SecInfo<'a>(pub &'a [u8]);

/// SECINFO_NO_NAME lists the flavors that may access a file. It consumes the current filehandle.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub enum SecInfoNoName {
    /// The current file.
    Current = 0,
    /// The current directory's parent.
    Parent = 1,
}

/// A way to authenticate (`secinfo4`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum Flavor<'a> {
    /// AUTH_NONE.
    None = 0,
    /// AUTH_SYS.
    Sys = 1,
    /// RPCSEC_GSS.
    Gss {
        /// The mechanism, such as Kerberos.
        oid: &'a [u8],
        /// The quality of protection.
        qop: u32,
        /// Authentication, integrity or privacy.
        service: u32,
    } = 6,
}

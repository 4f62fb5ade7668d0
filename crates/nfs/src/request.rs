//! What ties the arguments of a procedure to its number and its results.

use flitfs_xdr::{Decode, Encode};

/// The arguments of a remote procedure, which say what to call and what comes back.
pub trait Request: Encode {
    /// The RPC program.
    const PROGRAM: u32;
    /// The program's version.
    const VERSION: u32;
    /// The procedure's number within that version.
    const NUMBER: u32;
    /// The results, borrowing from a reply that lives for `'r`.
    type Results<'r>: Decode<'r> + Encode;
}

/// Implements [`Request`] from lines of `number: Arguments => Results`.
macro_rules! requests {
    ($version:expr; $($number:literal: $arguments:ty => $results:ty;)*) => {$(
        impl $crate::Request for $arguments {
            const PROGRAM: u32 = PROGRAM;
            const VERSION: u32 = $version;
            const NUMBER: u32 = $number;
            type Results<'r> = $results;
        }
    )*};
}

pub(crate) use requests;

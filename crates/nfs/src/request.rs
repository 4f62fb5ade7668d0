//! What ties the arguments of a procedure to its number and its results.

use flitfs_xdr::{Decode, Decoder, Encode, Error, Message};

use crate::v3::Status;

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

/// Results that start with a status: `T` follows success and `F` any failure.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome<T, F = ()> {
    /// The procedure succeeded.
    Ok(T),
    /// The procedure failed.
    Failed(Status, F),
}

impl<T, F> Outcome<T, F> {
    /// The results or the status, dropping whatever else a failure carried.
    pub fn into_result(self) -> Result<T, Status> {
        match self {
            Self::Ok(results) => Ok(results),
            Self::Failed(status, _) => Err(status),
        }
    }
}

impl<T: Encode, F: Encode> Encode for Outcome<T, F> {
    fn encode(&self, message: &mut Message) {
        match self {
            Self::Ok(results) => message.put(&0u32).put(results),
            Self::Failed(status, rest) => message.put(&status.code()).put(rest),
        };
    }
}

impl<'a, T: Decode<'a>, F: Decode<'a>> Decode<'a> for Outcome<T, F> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error> {
        match Status::new(decoder.decode()?) {
            None => decoder.decode().map(Self::Ok),
            Some(status) => Ok(Self::Failed(status, decoder.decode()?)),
        }
    }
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

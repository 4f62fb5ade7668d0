//! The union of success and failure that NFSv3, MOUNT and NFSACL procedures return.

use flitfs_xdr::{Decode, Decoder, Encode, Error, Message};

use super::Status;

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

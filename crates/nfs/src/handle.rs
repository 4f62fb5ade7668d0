//! File handles, of either version.

use std::fmt;

use flitfs_xdr::{Decode, Decoder, Encode, Error, Message};

/// A server's opaque name for a file, of up to `N` bytes, held inline.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Handle<const N: usize> {
    len: u8,
    /// Zero past `len`, so that the derived comparisons hold.
    bytes: [u8; N],
}

impl<const N: usize> Handle<N> {
    /// The length of the longest handle.
    pub const BYTES_MAX: usize = N;

    /// A handle of these bytes, unless there are too many.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut handle = Self {
            len: bytes.len() as u8,
            bytes: [0; N],
        };
        handle.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(handle)
    }

    /// The handle's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl<const N: usize> fmt::Debug for Handle<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes()
            .iter()
            .try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl<const N: usize> Encode for Handle<N> {
    fn encode(&self, message: &mut Message) {
        message.put(self.as_bytes());
    }
}

impl<const N: usize> Decode<'_> for Handle<N> {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, Error> {
        let bytes: &[u8] = decoder.decode()?;
        Self::new(bytes).ok_or(Error::TooLong {
            len: bytes.len(),
            max: Self::BYTES_MAX,
        })
    }
}

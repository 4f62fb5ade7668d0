use std::fmt;

use flitfs_xdr::{Decode, Decoder, Encode, Error, Message};

/// A server's opaque name for a file (`nfs_fh3`), held inline.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Handle {
    len: u8,
    /// Zero past `len`, so that the derived comparisons hold.
    bytes: [u8; Self::BYTES_MAX],
}

impl Handle {
    /// The longest handle (`NFS3_FHSIZE`).
    pub const BYTES_MAX: usize = 64;

    /// A handle of these bytes, unless there are too many.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut handle = Self {
            len: bytes.len() as u8,
            bytes: [0; Self::BYTES_MAX],
        };
        handle.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(handle)
    }

    /// The handle's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes()
            .iter()
            .try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl Encode for Handle {
    fn encode(&self, message: &mut Message) {
        message.put(self.as_bytes());
    }
}

impl Decode<'_> for Handle {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, Error> {
        let bytes: &[u8] = decoder.decode()?;
        Self::new(bytes).ok_or(Error::TooLong {
            len: bytes.len(),
            max: Self::BYTES_MAX,
        })
    }
}

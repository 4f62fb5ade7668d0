//! The identity of a file, which is independent of its paths.

use std::fmt;
use std::hash::{Hash, Hasher};

/// Opaque bytes that name one file for as long as it exists. A file has exactly one id.
#[derive(Clone, Copy, Eq, PartialEq)]
pub struct FileId {
    len: u8,
    bytes: [u8; Self::LEN_MAX],
}

impl FileId {
    /// The longest id: the space that a 64-byte NFSv3 handle has left after its version, export and
    /// MAC.
    pub const LEN_MAX: usize = 47;

    /// Returns `None` if `bytes` is longer than [`Self::LEN_MAX`].
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut id = Self {
            len: u8::try_from(bytes.len()).ok()?,
            bytes: [0; Self::LEN_MAX],
        };
        id.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(id)
    }

    /// The bytes that the id was made from.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }

    /// The number behind an id made with `FileId::from(u64)`.
    pub fn to_u64(&self) -> Option<u64> {
        self.as_bytes().try_into().ok().map(u64::from_be_bytes)
    }
}

impl From<u64> for FileId {
    fn from(number: u64) -> Self {
        Self::new(&number.to_be_bytes()).expect("eight bytes fit")
    }
}

impl Hash for FileId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self.as_bytes());
    }
}

impl fmt::Debug for FileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes()
            .iter()
            .try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

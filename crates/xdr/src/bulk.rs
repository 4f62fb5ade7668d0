//! Data that is sent by reference, without passing through the encoder.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

/// An `opaque<>` or `string<>` whose bytes travel beside the encoder.
///
/// Only its length word enters the message. A transport then sends the bytes by reference: in an
/// RDMA chunk, an iovec or a `sendfile` call. Use it for exactly the items that a protocol makes
/// eligible for direct data placement (RFC 8166 §3.4.2).
#[derive(Clone, Debug, PartialEq)]
pub enum Bulk {
    /// Bytes in memory. Decoding always gives this form.
    Memory(Bytes),
    /// Bytes that are still in a file.
    File(FileRange),
}

impl Bulk {
    /// The length in bytes, without padding.
    pub fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(range) => range.len,
        }
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes themselves. This copies and can fail only if they are still in a file.
    pub fn into_bytes(self) -> io::Result<Bytes> {
        match self {
            Self::Memory(bytes) => Ok(bytes),
            Self::File(range) => {
                let mut bytes = vec![0; range.len];
                range.file.read_exact_at(&mut bytes, range.offset)?;
                Ok(bytes.into())
            }
        }
    }
}

impl From<Bytes> for Bulk {
    fn from(bytes: Bytes) -> Self {
        Self::Memory(bytes)
    }
}

/// A [`Bulk`] item that is not eligible for direct data placement, so it never takes an RDMA chunk.
#[derive(Clone, Debug, PartialEq)]
pub struct Unplaced(pub Bulk);

/// A run of bytes in an open file.
#[derive(Clone, Debug)]
pub struct FileRange {
    /// The file, open for reading.
    pub file: Arc<File>,
    /// Where the run starts.
    pub offset: u64,
    /// Its length in bytes.
    pub len: usize,
}

impl PartialEq for FileRange {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file) && (self.offset, self.len) == (other.offset, other.len)
    }
}

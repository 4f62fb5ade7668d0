//! The mode of a new file.

use crate::metadata::MODE_BITS;

/// The mode of a new file or directory, with the umask kept apart.
///
/// The umask counts only where the parent directory has no default ACL, as on a local file system.
/// Version 4.1 has no way to tell, so there it always counts. A plain `u32` converts to a mode with
/// no umask.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Mode {
    /// The permission, set-ID and sticky bits that are asked for.
    pub bits: u32,
    /// The permission bits to leave out.
    pub umask: u32,
}

impl Mode {
    /// The `bits` that a program would give to open(2) or mkdir(2), and its `umask`. Any bits of
    /// a file type are ignored.
    pub fn new(bits: u32, umask: u32) -> Self {
        Self {
            bits: bits & MODE_BITS,
            umask: umask & 0o777,
        }
    }

    /// The mode where there is no default ACL.
    pub(crate) fn masked(self) -> u32 {
        self.bits & !self.umask
    }
}

impl From<u32> for Mode {
    fn from(bits: u32) -> Self {
        Self::new(bits, 0)
    }
}

//! The types of attribute values (RFC 8881 §3.3, §5.9).

use std::io::Write;
use std::time::{Duration, SystemTime};

use flitfs_xdr::{Decode, Decoder, Encode, Error, Message};

/// The type of a file (`nfs_ftype4`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub enum FileType {
    /// A regular file.
    Regular = 1,
    /// A directory.
    Directory = 2,
    /// A block device.
    BlockDevice = 3,
    /// A character device.
    CharacterDevice = 4,
    /// A symbolic link.
    Symlink = 5,
    /// A socket.
    Socket = 6,
    /// A named pipe.
    Fifo = 7,
    /// A directory of named attributes.
    AttributeDirectory = 8,
    /// A named attribute.
    NamedAttribute = 9,
}

/// A file system's identity on its server (`fsid4`).
#[derive(Clone, Copy, Debug, Decode, Default, Encode, Eq, Hash, PartialEq)]
pub struct Fsid {
    /// The upper half.
    pub major: u64,
    /// The lower half.
    pub minor: u64,
}

/// A time (`nfstime4`).
#[derive(Clone, Copy, Debug, Decode, Default, Encode, Eq, Ord, PartialEq, PartialOrd)]
pub struct Time {
    /// Whole seconds since the Unix epoch, rounded down.
    pub seconds: i64,
    /// Nanoseconds after them.
    pub nanoseconds: u32,
}

impl Time {
    const SECOND_NANOS: u32 = 1_000_000_000;

    /// Converts to a `SystemTime`. `None` if the nanoseconds reach a second, or the time is out of
    /// range.
    pub fn to_system(self) -> Option<SystemTime> {
        if self.nanoseconds >= Self::SECOND_NANOS {
            return None;
        }
        let distance = Duration::from_secs(self.seconds.unsigned_abs());
        let whole = match self.seconds {
            0.. => SystemTime::UNIX_EPOCH.checked_add(distance),
            _ => SystemTime::UNIX_EPOCH.checked_sub(distance),
        };
        whole?.checked_add(Duration::from_nanos(self.nanoseconds.into()))
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let nanos = match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_nanos().cast_signed(),
            Err(before) => -before.duration().as_nanos().cast_signed(),
        };
        Self {
            seconds: nanos.div_euclid(Self::SECOND_NANOS.into()) as i64,
            nanoseconds: nanos.rem_euclid(Self::SECOND_NANOS.into()) as u32,
        }
    }
}

/// A time to set (`settime4`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
#[repr(u32)]
pub enum SetTime {
    /// The server's current time.
    Server = 0,
    /// A time of the client's choice.
    Client(Time) = 1,
}

/// The mode of a new file and its maker's umask (`mode_umask4`, RFC 8275).
///
/// They travel apart so that the server can ignore the umask where the file inherits an ACL.
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub struct ModeUmask {
    /// Permission, set-ID and sticky bits, with the umask not applied.
    pub mode: u32,
    /// The permission bits to clear: at most `0o777`.
    pub umask: u32,
}

/// A file's owner or group, which is a string on the wire.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Owner<'a> {
    /// A decimal number without leading zeros, as is usual under AUTH_SYS.
    Id(u32),
    /// Anything else, such as `user@domain`.
    Name(&'a [u8]),
}

impl Encode for Owner<'_> {
    fn encode(&self, message: &mut Message) {
        match *self {
            Self::Name(name) => message.put(name),
            Self::Id(id) => {
                let mut digits = [0; 10];
                let mut free = &mut digits[..];
                write!(free, "{id}").expect("32 bits have at most ten digits");
                let unused = free.len();
                message.put(&digits[..digits.len() - unused])
            }
        };
    }
}

impl<'a> Decode<'a> for Owner<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error> {
        let name: &[u8] = decoder.decode()?;
        let id = match name {
            [b'0'] | [b'1'..=b'9', ..] => str::from_utf8(name).ok().and_then(|id| id.parse().ok()),
            _ => None,
        };
        Ok(id.map_or(Self::Name(name), Self::Id))
    }
}

/// How the change attribute moves (`change_attr_type4`, RFC 7862 §12.2.3).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub enum ChangeKind {
    /// It only grows.
    Increasing = 0,
    /// It grows by one for each change.
    Counter = 1,
    /// It grows by one for each change, except for pNFS writes.
    CounterWithoutPnfs = 2,
    /// It is the time of the last change.
    Ctime = 3,
    /// It differs after each change, in no particular order.
    Undefined = 4,
}

//! Attributes (RFC 8881 §5) and the operations that read and change them.

use flitfs_xdr::{Decode, Decoder, Encode, Error, Message};

use super::{
    Ace, Bitmap, ChangeKind, Device, FileType, Fsid, Handle, ModeUmask, NfsStat, Owner, SetTime,
    Stateid, Time,
};

super::operations! {
    ACCESS: Access => AccessOk;
    GETATTR: GetAttr => Attributes<'r>;
    NVERIFY: NVerify<'_> => ();
    SETATTR: SetAttr<'_> => Bitmap;
    VERIFY: Verify<'_> => ();
}

/// Defines [`Attributes`] and [`Bitmap`]'s constants from lines in the order of the wire.
macro_rules! attributes {
    ($(#[$doc:meta] $number:literal $bit:ident $field:ident: $type:ty,)*) => {
        /// Some attributes of a file (`fattr4`). The default has none.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Attributes<'a> {
            $(#[$doc] pub $field: Option<$type>,)*
            /// The attributes that were received but could not be decoded. Values have no length
            /// words, so the first attribute that has no field here hides all later ones. Encoding
            /// ignores this.
            pub unread: Bitmap,
        }

        impl Bitmap {
            $(#[$doc] pub const $bit: Self = Self::bit($number);)*

            /// Every attribute that [`Attributes`] has a field for.
            pub const KNOWN: Self = Self::of(&[$(Self::$bit),*]);
        }

        impl<'a> Attributes<'a> {
            /// Which fields have a value.
            pub fn mask(&self) -> Bitmap {
                let mut mask = Bitmap::EMPTY;
                $(if self.$field.is_some() { mask |= Bitmap::$bit; })*
                mask
            }

            /// Drops the values that are not in `mask`.
            pub fn retain(&mut self, mask: Bitmap) {
                $(if !mask.contains(Bitmap::$bit) { self.$field = None; })*
            }

            fn encode_values(&self, message: &mut Message) {
                $(if let Some(value) = &self.$field { message.put(value); })*
            }

            fn decode_values(mask: Bitmap, values: &mut Decoder<'a>) -> Result<Self, Error> {
                let decodable = mask.below(mask - Bitmap::KNOWN);
                Ok(Self {
                    $($field: decodable.contains(Bitmap::$bit).then(|| values.decode()).transpose()?,)*
                    unread: mask - decodable,
                })
            }
        }
    };
}

attributes! {
    /// The attributes that the file system has.
    0 SUPPORTED_ATTRS supported_attrs: Bitmap,
    /// The type of file.
    1 TYPE kind: FileType,
    /// When handles expire; 0 is never.
    2 FH_EXPIRE_TYPE fh_expire_type: u32,
    /// Differs after every change to the file.
    3 CHANGE change: u64,
    /// The length in bytes.
    4 SIZE size: u64,
    /// Whether the file system has hard links.
    5 LINK_SUPPORT link_support: bool,
    /// Whether it has symbolic links.
    6 SYMLINK_SUPPORT symlink_support: bool,
    /// Whether the file has named attributes, which are not extended attributes.
    7 NAMED_ATTR named_attr: bool,
    /// The file system that holds the file.
    8 FSID fsid: Fsid,
    /// Whether different handles always name different files.
    9 UNIQUE_HANDLES unique_handles: bool,
    /// The length of a lease in seconds.
    10 LEASE_TIME lease_time: u32,
    /// Why READDIR has no other attributes for this entry.
    11 RDATTR_ERROR rdattr_error: NfsStat,
    /// The access control list.
    12 ACL acl: Vec<Ace<'a>>,
    /// The kinds of ACL entry that the file system has.
    13 ACLSUPPORT aclsupport: u32,
    /// Whether SETATTR can set times.
    15 CANSETTIME cansettime: bool,
    /// Whether names are compared without regard to case.
    16 CASE_INSENSITIVE case_insensitive: bool,
    /// Whether names keep their case.
    17 CASE_PRESERVING case_preserving: bool,
    /// Whether only root may give a file away.
    18 CHOWN_RESTRICTED chown_restricted: bool,
    /// The file's handle.
    19 FILEHANDLE filehandle: Handle,
    /// The file's number within its file system.
    20 FILEID fileid: u64,
    /// How many more files the caller may create.
    21 FILES_AVAIL files_avail: u64,
    /// How many more files there is room for.
    22 FILES_FREE files_free: u64,
    /// How many files there is room for in all.
    23 FILES_TOTAL files_total: u64,
    /// Whether the file system's attributes are the same for all its files.
    26 HOMOGENEOUS homogeneous: bool,
    /// The longest file, in bytes.
    27 MAXFILESIZE maxfilesize: u64,
    /// The most hard links to one file.
    28 MAXLINK maxlink: u32,
    /// The longest name, in bytes.
    29 MAXNAME maxname: u32,
    /// The longest READ, in bytes.
    30 MAXREAD maxread: u64,
    /// The longest WRITE, in bytes.
    31 MAXWRITE maxwrite: u64,
    /// Permission, set-ID and sticky bits.
    33 MODE mode: u32,
    /// Whether a name that is too long is refused, not cut.
    34 NO_TRUNC no_trunc: bool,
    /// The number of hard links.
    35 NUMLINKS numlinks: u32,
    /// The owner.
    36 OWNER owner: Owner<'a>,
    /// The group.
    37 OWNER_GROUP owner_group: Owner<'a>,
    /// The device that a device file stands for.
    41 RAWDEV rawdev: Device,
    /// The bytes that the caller may still use.
    42 SPACE_AVAIL space_avail: u64,
    /// The free bytes.
    43 SPACE_FREE space_free: u64,
    /// The file system's size in bytes.
    44 SPACE_TOTAL space_total: u64,
    /// The bytes of disk that the file takes up.
    45 SPACE_USED space_used: u64,
    /// When the file was last read.
    47 TIME_ACCESS time_access: Time,
    /// Sets the access time. It cannot be read.
    48 TIME_ACCESS_SET time_access_set: SetTime,
    /// When the file was made.
    50 TIME_CREATE time_create: Time,
    /// The precision of times.
    51 TIME_DELTA time_delta: Time,
    /// When the data or attributes last changed.
    52 TIME_METADATA time_metadata: Time,
    /// When the data last changed.
    53 TIME_MODIFY time_modify: Time,
    /// Sets the modification time. It cannot be read.
    54 TIME_MODIFY_SET time_modify_set: SetTime,
    /// Like `fileid`, except that the root of a file system has the fileid of its mount point.
    55 MOUNTED_ON_FILEID mounted_on_fileid: u64,
    /// The attributes that an exclusive create can set.
    75 SUPPATTR_EXCLCREAT suppattr_exclcreat: Bitmap,
    /// What CLONE's offsets and count must be multiples of.
    77 CLONE_BLKSIZE clone_blksize: u32,
    /// How `change` moves.
    79 CHANGE_ATTR_TYPE change_attr_type: ChangeKind,
    /// In place of `mode` for a new file. It cannot be read, or set later.
    81 MODE_UMASK mode_umask: ModeUmask,
    /// Whether the file system has extended attributes.
    82 XATTR_SUPPORT xattr_support: bool,
}

impl Encode for Attributes<'_> {
    fn encode(&self, message: &mut Message) {
        let length_at = message.put(&self.mask()).position();
        let start = message.put(&0u32).reduced().len();
        self.encode_values(message);
        message.patch(length_at, (message.reduced().len() - start) as u32);
    }
}

impl<'a> Decode<'a> for Attributes<'a> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error> {
        let mask = decoder.decode()?;
        let mut values = decoder.nested(usize::MAX)?;
        let len = values.rest().len();
        let attributes = Self::decode_values(mask, &mut values)?;
        let max = len - values.rest().len();
        if len > max && attributes.unread.is_empty() {
            return Err(Error::TooLong { len, max });
        }
        Ok(attributes)
    }
}

/// GETATTR returns those of these attributes of the current file that the server has.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct GetAttr(pub Bitmap);

/// SETATTR changes the current file's attributes. It returns which it set, even if it fails.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct SetAttr<'a> {
    /// The stateid under which the size is changed.
    pub stateid: Stateid,
    /// The new values.
    pub attributes: Attributes<'a>,
}

/// VERIFY fails with `NOT_SAME` unless the current file has these attributes.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Verify<'a>(pub Attributes<'a>);

/// NVERIFY fails with `SAME` if the current file has these attributes.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct NVerify<'a>(pub Attributes<'a>);

/// ACCESS asks which of these rights the caller has to the current file.
///
/// They are a union of this type's constants and those of [`v3::Access`](crate::v3::Access).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Access(pub u32);

impl Access {
    /// Read extended attributes.
    pub const XATTR_READ: u32 = 0x40;
    /// Set and remove extended attributes.
    pub const XATTR_WRITE: u32 = 0x80;
    /// List extended attributes.
    pub const XATTR_LIST: u32 = 0x100;
}

/// What ACCESS returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct AccessOk {
    /// The rights that the server could check.
    pub supported: u32,
    /// The rights that the caller has.
    pub access: u32,
}

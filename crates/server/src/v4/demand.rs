//! How much memory the reply to a COMPOUND will need, judged from as much of the call as has
//! arrived.
//!
//! Operations have no length words, so each must be decoded to find the next. If one cannot be
//! decoded, the rest of the call is assumed to have the longest reply there is.

use flitfs_nfs::v4::{self, Bitmap, Opcode};
use flitfs_rpc::PAYLOAD_BYTES_MAX;
use flitfs_rpc::server::Demand;
use flitfs_xdr::{Decode, Decoder};

use crate::wire::LISTING_BYTES_MAX;

/// Estimates the reply's size, and charges it to the account of the file in the first PUTFH.
pub(crate) fn demand(arguments: Decoder<'_>, account_of: &dyn Fn(&[u8]) -> u64) -> Demand {
    let mut scan = DemandScan {
        arguments,
        account: None,
        account_of,
    };
    let reply_bytes = scan.reply_bytes().unwrap_or(usize::MAX);
    Demand {
        account: scan.account,
        reply_bytes: reply_bytes.min(Demand::UNKNOWN.reply_bytes),
    }
}

/// The opcodes of the `count` operations in `arguments`, as far as they can be found.
pub(super) fn opcodes(arguments: Decoder<'_>, count: u32) -> impl Iterator<Item = Opcode> {
    let mut scan = Some(DemandScan {
        arguments,
        account: None,
        account_of: &|_| 0,
    });
    (0..count).map_while(move |_| {
        let opcode = scan.as_ref()?.arguments.clone().decode().ok()?;
        scan.take_if(|scan| scan.data_bytes(false).is_none());
        Some(opcode)
    })
}

struct DemandScan<'a> {
    arguments: Decoder<'a>,
    account: Option<u64>,
    account_of: &'a dyn Fn(&[u8]) -> u64,
}

impl<'a> DemandScan<'a> {
    fn reply_bytes(&mut self) -> Option<usize> {
        let header: v4::Compound = self.decode()?;
        let mut bytes = header.tag.len() + OPERATION_BYTES;
        for left in (0..header.count).rev() {
            bytes += OPERATION_BYTES + self.data_bytes(left == 0)?;
            if bytes >= Demand::UNKNOWN.reply_bytes {
                break;
            }
        }
        Some(bytes)
    }

    /// Skips an operation, and returns the most bytes that its results can have beyond
    /// [`OPERATION_BYTES`].
    fn data_bytes(&mut self, is_last: bool) -> Option<usize> {
        Some(match self.decode()? {
            Opcode::PUTFH => {
                let handle: &[u8] = self.decode()?;
                self.account
                    .get_or_insert_with(|| (self.account_of)(handle));
                0
            }
            Opcode::READ | Opcode::READ_PLUS => {
                PAYLOAD_BYTES_MAX.min(self.decode::<v4::Read>()?.count as usize)
            }
            Opcode::READDIR => {
                LISTING_BYTES_MAX.min(self.decode::<v4::ReadDir>()?.maxcount) as usize
            }
            Opcode::READLINK => libc::PATH_MAX as usize,
            Opcode::GETATTR if self.decode::<Bitmap>()?.contains(Bitmap::ACL) => ACL_BYTES_MAX,
            Opcode::GETATTR => ATTRIBUTES_BYTES_MAX,
            Opcode::GETXATTR => self.decode::<&[u8]>().map(|_| XATTR_BYTES_MAX)?,
            Opcode::LISTXATTRS => self.decode::<v4::ListXattrs>()?.maxcount as usize,
            Opcode::TEST_STATEID => 4 * self.decode::<v4::TestStateid>()?.0.len(),
            Opcode::LOCK => self.decode::<v4::Lock>().map(|_| OWNER_BYTES_MAX)?,
            Opcode::LOCKT => self.decode::<v4::LockTest>().map(|_| OWNER_BYTES_MAX)?,
            _ if is_last => 0,
            opcode => self.skip_arguments(opcode).map(|()| 0)?,
        })
    }

    fn skip_arguments(&mut self, opcode: Opcode) -> Option<()> {
        match opcode {
            Opcode::PUTROOTFH | Opcode::PUTPUBFH | Opcode::GETFH | Opcode::LOOKUPP => Some(()),
            Opcode::SAVEFH | Opcode::RESTOREFH => Some(()),
            Opcode::LOOKUP | Opcode::SECINFO | Opcode::LINK => self.skip::<&[u8]>(),
            Opcode::REMOVE | Opcode::REMOVEXATTR => self.skip::<&[u8]>(),
            Opcode::ACCESS | Opcode::SECINFO_NO_NAME => self.skip::<u32>(),
            Opcode::DELEGRETURN | Opcode::FREE_STATEID => self.skip::<v4::Stateid>(),
            Opcode::ALLOCATE | Opcode::DEALLOCATE => self.skip::<v4::Extent>(),
            Opcode::VERIFY | Opcode::NVERIFY => self.skip::<v4::Verify>(),
            Opcode::SEQUENCE => self.skip::<v4::Sequence>(),
            Opcode::RECLAIM_COMPLETE => self.skip::<v4::ReclaimComplete>(),
            Opcode::SETCLIENTID => self.skip::<v4::SetClientId>(),
            Opcode::SETCLIENTID_CONFIRM => self.skip::<v4::SetClientIdConfirm>(),
            Opcode::RENEW => self.skip::<v4::Renew>(),
            Opcode::RELEASE_LOCKOWNER => self.skip::<v4::ReleaseLockOwner>(),
            Opcode::OPEN_CONFIRM => self.skip::<v4::OpenConfirm>(),
            Opcode::OPEN => self.skip::<v4::Open>(),
            Opcode::OPEN_DOWNGRADE => self.skip::<v4::OpenDowngrade>(),
            Opcode::CLOSE => self.skip::<v4::Close>(),
            Opcode::LOCKU => self.skip::<v4::Unlock>(),
            Opcode::SETATTR => self.skip::<v4::SetAttr>(),
            Opcode::CREATE => self.skip::<v4::Create>(),
            Opcode::RENAME => self.skip::<v4::Rename>(),
            // The data is skipped as plain bytes, which takes no reference to its buffer.
            Opcode::WRITE => {
                self.skip::<v4::Stateid>()?;
                self.skip::<u64>()?;
                self.skip::<v4::Stability>()?;
                self.skip::<&[u8]>()
            }
            Opcode::COMMIT => self.skip::<v4::Commit>(),
            Opcode::SEEK => self.skip::<v4::Seek>(),
            Opcode::COPY => self.skip::<v4::CopyRange>(),
            Opcode::CLONE => self.skip::<v4::CloneRange>(),
            Opcode::SETXATTR => self.skip::<v4::SetXattr>(),
            _ => None,
        }
    }

    fn skip<T: Decode<'a>>(&mut self) -> Option<()> {
        self.decode::<T>().map(drop)
    }

    fn decode<T: Decode<'a>>(&mut self) -> Option<T> {
        self.arguments.decode().ok()
    }
}

/// The results of any operation that has no data, with its opcode and status.
const OPERATION_BYTES: usize = 160;
/// Every attribute but the ACL.
const ATTRIBUTES_BYTES_MAX: usize = 512;
/// An ACL with the 1,024 entries that a POSIX ACL may have, and as many inheritable ones.
const ACL_BYTES_MAX: usize = 128 * 1024;
const XATTR_BYTES_MAX: usize = 64 * 1024;
/// The owner of a conflicting lock (NFS4_OPAQUE_LIMIT).
const OWNER_BYTES_MAX: usize = 1024;

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use flitfs_xdr::{Encode, Message};

    use super::*;

    fn account_of(handle: &[u8]) -> u64 {
        handle[4].into()
    }

    /// PUTFH, a WRITE of 4 KiB, another export's PUTFH and a READ of 8 KiB, of which `count` run.
    fn compound(count: u32) -> Bytes {
        let stateid = v4::Stateid::ANONYMOUS;
        let offset = 0;
        let mut call: Message = v4::Compound {
            tag: b"",
            minor_version: 2,
            count,
        }
        .to_message();
        call.put(&Opcode::PUTFH).put(&[1u8, 0, 0, 0, 7][..]);
        call.put(&Opcode::WRITE).put(&v4::Write {
            stateid,
            offset,
            stable: v4::Stability::Unstable,
            data: Bytes::from(vec![0; 4096]).into(),
        });
        call.put(&Opcode::PUTFH).put(&[1u8, 0, 0, 0, 8][..]);
        call.put(&Opcode::READ).put(&v4::Read {
            stateid,
            offset,
            count: 8192,
        });
        call.into_bytes().unwrap()
    }

    #[test]
    fn a_whole_compound_is_read_through_and_belongs_to_its_first_export() {
        let demand = demand(Decoder::new(&compound(4)), &account_of);
        assert_eq!(demand.account, Some(7));
        assert!((8192..10_000).contains(&demand.reply_bytes));
    }

    #[test]
    fn operations_that_have_not_arrived_may_have_the_longest_reply() {
        let of_head = |count| demand(Decoder::new(&compound(count).slice(..1024)), &account_of);
        assert!(of_head(2).reply_bytes < 1024);
        assert_eq!(
            of_head(4),
            Demand {
                account: Some(7),
                ..Demand::UNKNOWN
            }
        );
        assert_eq!(of_head(u32::MAX), of_head(4));
    }
}

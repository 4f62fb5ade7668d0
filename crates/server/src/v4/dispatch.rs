//! Which handler each operation has, and where it runs.

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::{Opcode, Sequence, SequenceOk, Status};

use super::{Compound, Reply};

impl<F: FileSystem> Compound<'_, F> {
    pub(super) fn dispatch(&mut self, opcode: Opcode) -> Reply {
        match opcode {
            Opcode::SEQUENCE => self.run(Self::sequence),

            Opcode::PUTFH => self.run(Self::put_fh),
            Opcode::PUTROOTFH | Opcode::PUTPUBFH => self.run(Self::put_root_fh),
            Opcode::GETFH => self.run(Self::get_fh),
            Opcode::SAVEFH => self.run(Self::save_fh),
            Opcode::RESTOREFH => self.run(Self::restore_fh),
            Opcode::LOOKUP => self.run(Self::lookup),
            Opcode::LOOKUPP => self.run(Self::lookup_parent),
            Opcode::SECINFO => self.run(Self::sec_info),
            Opcode::SECINFO_NO_NAME => self.run(Self::sec_info_no_name),

            Opcode::ACCESS => self.run(Self::access),
            Opcode::GETATTR => self.run(Self::get_attr),
            Opcode::SETATTR => self.run_once(Self::set_attr),
            Opcode::VERIFY => self.run(Self::verify),
            Opcode::NVERIFY => self.run(Self::nverify),

            Opcode::READDIR => self.run(Self::read_dir),
            Opcode::CREATE => self.run_once(Self::create),
            Opcode::LINK => self.run_once(Self::link),
            Opcode::REMOVE => self.run_once(Self::remove),
            Opcode::RENAME => self.run_once(Self::rename),

            Opcode::READLINK => self.run(Self::read_link),
            Opcode::READ => self.run(Self::read),
            Opcode::WRITE => self.run(Self::write),
            Opcode::COMMIT => self.run_once(Self::commit),

            Opcode::READ_PLUS => self.run(Self::read_plus),
            Opcode::SEEK => self.run(Self::seek),
            Opcode::ALLOCATE => self.run_once(Self::allocate),
            Opcode::DEALLOCATE => self.run_once(Self::deallocate),
            Opcode::COPY => self.run_once(Self::copy),
            Opcode::CLONE => self.run_once(Self::clone_range),

            Opcode::GETXATTR => self.run(Self::get_xattr),
            Opcode::LISTXATTRS => self.run(Self::list_xattrs),
            Opcode::SETXATTR => self.run_once(Self::set_xattr),
            Opcode::REMOVEXATTR => self.run_once(Self::remove_xattr),

            // Those of NFSv4.0 alone, pNFS, named attributes, and the other optional ones.
            _ => Err(Status::NOTSUPP.into()),
        }
    }

    fn sequence(&mut self, call: Sequence) -> Reply<SequenceOk> {
        Ok(SequenceOk {
            session: call.session,
            sequence: call.sequence,
            slot: call.slot,
            highest_slot: call.highest_slot,
            target_highest_slot: call.highest_slot,
            flags: 0,
        })
    }
}

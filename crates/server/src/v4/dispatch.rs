//! Which handler each operation has, and where it runs.

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::{Opcode, Status};

use super::{Compound, Reply};

impl<F: FileSystem> Compound<'_, F> {
    pub(super) fn dispatch(&mut self, opcode: Opcode) -> Reply {
        match opcode {
            Opcode::SEQUENCE => self.run(Self::sequence),
            Opcode::EXCHANGE_ID => self.run_once(Self::exchange_id),
            Opcode::CREATE_SESSION => self.run_once(Self::create_session),
            Opcode::BIND_CONN_TO_SESSION => self.run_once(Self::bind_conn_to_session),
            Opcode::BACKCHANNEL_CTL => self.run_once(Self::backchannel_ctl),
            Opcode::DESTROY_SESSION => self.run_once(Self::destroy_session),
            Opcode::DESTROY_CLIENTID => self.run_once(Self::destroy_clientid),
            Opcode::RECLAIM_COMPLETE => self.run_once(Self::reclaim_complete),
            // No client is granted a secret state verifier to set (RFC 5661 §18.47.3).
            Opcode::SET_SSV => Err(Status::INVAL.into()),

            Opcode::OPEN => self.run_once(Self::open),
            Opcode::OPEN_DOWNGRADE => self.run_once(Self::open_downgrade),
            Opcode::CLOSE => self.run_once(Self::close),
            Opcode::LOCK => self.run_once(Self::lock),
            Opcode::LOCKT => self.run(Self::lock_test),
            Opcode::LOCKU => self.run_once(Self::unlock),
            Opcode::DELEGRETURN => self.run_once(Self::deleg_return),
            Opcode::TEST_STATEID => self.run(Self::test_stateid),
            Opcode::FREE_STATEID => self.run_once(Self::free_stateid),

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
}

//! Finds the handler of each operation, decodes its arguments, and encodes its results.

use flitfs_nfs::v4::{Opcode, Status};
use flitfs_runtime::pin_in_place;

use super::{Compound, OpReply};

impl Compound<'_> {
    pub(super) async fn dispatch(&mut self, opcode: Opcode) -> OpReply {
        // SEQUENCE must succeed, because Linux keeps a slot for as long as that gets DELAY.
        if self.call.must_retry_later && opcode != Opcode::SEQUENCE {
            return Err(Status::DELAY.into());
        }

        // Runs an operation that never waits.
        macro_rules! run_now {
            ($handler:ident) => {{
                let arguments = self.arguments()?;
                let results = self.$handler(arguments)?;
                self.put_results(&results)
            }};
        }
        // Runs an operation that may wait. Its future is boxed, because otherwise every call's
        // future would be as large as that of the largest operation.
        macro_rules! run {
            ($handler:ident) => {{
                let operation = pin_in_place(|| async {
                    let arguments = self.arguments()?;
                    let results = self.$handler(arguments).await?;
                    self.put_results(&results)
                });
                operation.await
            }};
        }
        // Runs an operation that has an effect and may wait.
        macro_rules! change {
            ($handler:ident) => {{
                self.prepare_change()?;
                run!($handler)
            }};
        }
        // Runs an operation that has an effect and never waits.
        macro_rules! change_now {
            ($handler:ident) => {{
                self.prepare_change()?;
                run_now!($handler)
            }};
        }

        let is_minor0 = self.minor_version == 0;
        match opcode {
            Opcode::SETCLIENTID if is_minor0 => change_now!(set_client_id),
            Opcode::SETCLIENTID_CONFIRM if is_minor0 => change!(set_client_id_confirm),
            Opcode::RENEW if is_minor0 => run_now!(renew),
            Opcode::RELEASE_LOCKOWNER if is_minor0 => change!(release_lock_owner),

            Opcode::SEQUENCE => run_now!(sequence),
            Opcode::EXCHANGE_ID => change_now!(exchange_id),
            Opcode::CREATE_SESSION => change_now!(create_session),
            Opcode::BIND_CONN_TO_SESSION => change_now!(bind_conn_to_session),
            Opcode::BACKCHANNEL_CTL => change_now!(backchannel_ctl),
            Opcode::DESTROY_SESSION => change_now!(destroy_session),
            Opcode::DESTROY_CLIENTID => change!(destroy_clientid),
            Opcode::RECLAIM_COMPLETE => change!(reclaim_complete),
            // No client is granted a secret state verifier to set (RFC 8881 §18.47.3).
            Opcode::SET_SSV => Err(Status::INVAL.into()),

            Opcode::OPEN => change!(open),
            Opcode::OPEN_DOWNGRADE => change!(open_downgrade),
            Opcode::CLOSE => change!(close),
            Opcode::LOCK => change!(lock),
            Opcode::LOCKT => run!(lock_test),
            Opcode::LOCKU => change!(unlock),
            Opcode::DELEGRETURN => change!(deleg_return),
            Opcode::TEST_STATEID => run_now!(test_stateid),
            Opcode::FREE_STATEID => change!(free_stateid),

            Opcode::PUTFH => run_now!(put_fh),
            Opcode::PUTROOTFH | Opcode::PUTPUBFH => run!(put_root_fh),
            Opcode::GETFH => run_now!(get_fh),
            Opcode::SAVEFH => run_now!(save_fh),
            Opcode::RESTOREFH => run_now!(restore_fh),
            Opcode::LOOKUP => run!(lookup),
            Opcode::LOOKUPP => run!(lookup_parent),
            Opcode::SECINFO => run!(sec_info),
            Opcode::SECINFO_NO_NAME => run!(sec_info_no_name),

            Opcode::ACCESS => run!(access),
            Opcode::GETATTR => run!(get_attr),
            Opcode::SETATTR => change!(set_attr),
            Opcode::VERIFY => run!(verify),
            Opcode::NVERIFY => run!(nverify),

            Opcode::READDIR => run!(read_dir),
            Opcode::CREATE => change!(create),
            Opcode::LINK => change!(link),
            Opcode::REMOVE => change!(remove),
            Opcode::RENAME => change!(rename),

            Opcode::READLINK => run!(read_link),
            Opcode::READ => run!(read),
            Opcode::WRITE => change!(write),
            Opcode::COMMIT => change!(commit),

            Opcode::READ_PLUS => run!(read_plus),
            Opcode::SEEK => run!(seek),
            Opcode::ALLOCATE => change!(allocate),
            Opcode::DEALLOCATE => change!(deallocate),
            Opcode::COPY => change!(copy),
            Opcode::CLONE => change!(clone_range),

            Opcode::GETXATTR => run!(get_xattr),
            Opcode::LISTXATTRS => run!(list_xattrs),
            Opcode::SETXATTR => change!(set_xattr),
            Opcode::REMOVEXATTR => change!(remove_xattr),

            // NFSv4.0's own operations in a later version, and the optional ones such as pNFS and
            // named attributes.
            _ => Err(Status::NOTSUPP.into()),
        }
    }
}

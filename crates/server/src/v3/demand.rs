//! Estimates the [`Demand`] of an NFSv3 or NFSACL call from the start of its arguments.

use flitfs_nfs::{Request, nfsacl, v3};
use flitfs_rpc::server::Demand;
use flitfs_rpc::{PAYLOAD_BYTES_MAX, Procedure};
use flitfs_xdr::{self as xdr, Decoder};

use crate::wire::LISTING_BYTES_MAX;

/// The call's account and the most that its reply can take. `account_of` maps a handle to its
/// account.
pub(crate) fn demand(
    procedure: Procedure,
    arguments: Decoder<'_>,
    account_of: &dyn Fn(&[u8]) -> u64,
) -> Demand {
    // The arguments of every procedure start with a handle.
    let account = arguments.clone().decode().ok().map(account_of);
    let account = account.filter(|_| !is_cut_short_symlink(procedure, arguments.clone()));
    let data_bytes = data_bytes(procedure, arguments).unwrap_or(PAYLOAD_BYTES_MAX);
    Demand {
        account,
        reply_bytes: Demand::SMALL.reply_bytes + data_bytes,
    }
}

/// Whether this is a SYMLINK whose target has yet to arrive, in an RDMA Read chunk.
///
/// Without the target, the reply cache cannot tell whether the call has run before. So the call
/// gets no account, and is never told to retry later: the retry would run it again, and fail.
fn is_cut_short_symlink(procedure: Procedure, mut arguments: Decoder<'_>) -> bool {
    (procedure.program, procedure.number) == (v3::PROGRAM, v3::Symlink::NUMBER)
        && arguments.decode::<v3::Symlink>().is_err()
}

/// The most bytes that the results can hold besides handles and attributes.
fn data_bytes(procedure: Procedure, mut arguments: Decoder<'_>) -> Result<usize, xdr::Error> {
    let page = |count: u32| count.min(LISTING_BYTES_MAX) as usize;
    Ok(match (procedure.program, procedure.number) {
        (v3::PROGRAM, v3::Read::NUMBER) => {
            PAYLOAD_BYTES_MAX.min(arguments.decode::<v3::Read>()?.count as usize)
        }
        (v3::PROGRAM, v3::ReadDir::NUMBER) => page(arguments.decode::<v3::ReadDir>()?.count),
        (v3::PROGRAM, v3::ReadDirPlus::NUMBER) => {
            page(arguments.decode::<v3::ReadDirPlus>()?.max_count)
        }
        (v3::PROGRAM, v3::ReadLink::NUMBER) => libc::PATH_MAX as usize,
        // An access and a default ACL, with three words an entry.
        (nfsacl::PROGRAM, nfsacl::GetAcl::NUMBER) => 2 * nfsacl::ENTRIES_MAX * 12,
        _ => 0,
    })
}

#[cfg(test)]
mod tests {
    use flitfs_xdr::Encode;

    use super::*;

    #[test]
    fn a_symlink_belongs_to_an_account_only_once_its_target_has_arrived() {
        let procedure = Procedure {
            program: v3::PROGRAM,
            version: v3::VERSION,
            number: v3::Symlink::NUMBER,
        };
        let symlink = v3::Symlink {
            entry: v3::DirOpArgs {
                dir: v3::Handle::new(&[1]).unwrap(),
                name: b"link",
            },
            attributes: v3::SetAttributes::default(),
            target: bytes::Bytes::from_static(b"file").into(),
        };
        let call = symlink.to_message().into_bytes().unwrap();
        let account = |len| demand(procedure, Decoder::new(&call.slice(..len)), &|_| 7).account;
        assert_eq!([call.len(), call.len() - 4].map(account), [Some(7), None]);
    }

    #[test]
    fn a_read_needs_what_it_asks_for_up_to_a_payload_and_all_of_that_if_it_is_cut_short() {
        let procedure = Procedure {
            program: v3::PROGRAM,
            version: v3::VERSION,
            number: v3::Read::NUMBER,
        };
        let file = v3::Handle::new(&[1, 0, 0, 0, 7, 9]).unwrap();
        for (count, cut, bytes) in [(4096, 0, 4096), (u32::MAX, 0, 1 << 20), (1, 4, 1 << 20)] {
            let read = v3::Read {
                file,
                offset: 0,
                count,
            };
            let call = read.to_message().into_bytes().unwrap();
            let demand = demand(
                procedure,
                Decoder::new(&call.slice(..call.len() - cut)),
                &|handle| handle[4].into(),
            );
            assert_eq!((demand.account, demand.reply_bytes), (Some(7), bytes + 512));
        }
    }
}

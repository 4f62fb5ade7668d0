//! The calls of NLM for the table in `calls`. Each releases what it has got.

use flitfs_nfs::nlm::{self, Netobj, Region, Results, ShareResults, TestResults};
use flitfs_nfs::v3::Handle;
use flitfs_nfs::{Request, v4};

use super::client::{Client, Outcome};

pub(super) fn test(client: &Client, file: Handle) -> Outcome {
    let found: TestResults = client.lock_manager.request(nlm::Test {
        cookie: NAME,
        exclusive: false,
        region: region(file),
    });
    outcome(found.results)
}

/// `form` makes the call out of LOCK's arguments.
pub(super) fn lock<R: Request<Results<'static> = Results<'static>>>(
    client: &Client,
    file: Handle,
    exclusive: bool,
    form: fn(nlm::Lock<'static>) -> R,
) -> Outcome {
    let (cookie, region) = (NAME, region(file));
    let results = client.lock_manager.request(form(nlm::Lock {
        cookie,
        block: true,
        exclusive,
        region,
        reclaim: false,
        state: 1,
    }));
    client.lock_manager.request(nlm::Unlock { cookie, region });
    outcome(results)
}

pub(super) fn share(client: &Client, file: Handle, access: u32) -> Outcome {
    let call = nlm::Share {
        cookie: NAME,
        caller: NAME,
        file: region(file).file,
        owner: NAME,
        deny: 0,
        access,
        reclaim: false,
    };
    let ShareResults { results, .. } = client.lock_manager.request(call);
    client.lock_manager.request(nlm::Unshare(call));
    outcome(results)
}

fn region(file: Handle) -> Region<'static> {
    Region {
        caller: NAME,
        file: Netobj(file.as_bytes().to_vec().leak()),
        owner: NAME,
        svid: 1,
        offset: 0,
        length: 0,
    }
}

fn outcome(results: Results) -> Outcome {
    match results.status {
        nlm::Status::GRANTED => Ok(()),
        nlm::Status::ROFS => Err(v4::Status::ROFS),
        nlm::Status::STALE_FH => Err(v4::Status::STALE),
        nlm::Status::FAILED => Err(v4::Status::ACCESS),
        status => panic!("nothing is in the way, yet the status is {status:?}"),
    }
}

const NAME: Netobj = Netobj(b"name");

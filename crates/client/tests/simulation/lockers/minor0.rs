//! An NFSv4.0 client with one open owner, whose sequence numbers the server must never refuse.

use std::sync::Arc;
use std::time::Duration;

use flitfs_nfs::v4::{self, *};
use flitfs_rpc::client::{Client, ReplySize};
use flitfs_rpc::{Procedure, Transport};
use flitfs_xdr::{Decoder, Encode, Message};
use tokio::time::{Instant, sleep};

use super::RETRY_DELAY;
use crate::counters::count;
use crate::environment::Environment;

pub(super) struct Minor0Locker {
    environment: Arc<Environment>,
    rpc: Client,
    name: &'static str,
    main: Handle,
    home: Handle,
    pub(super) file: Handle,
    /// The client ID, unless the server is known to have forgotten it.
    id: Option<ClientId>,
    /// The next sequence number of each [`Owner`].
    seqids: [u32; 2],
    /// How many lock owners and directories were named. No name is used twice.
    names: u32,
}

#[derive(Clone, Copy)]
struct Held {
    open: Stateid,
    lock: Stateid,
    owner: [u8; 4],
}

#[derive(Clone, Copy)]
enum Owner {
    Open,
    Lock,
}

/// The server has restarted, or has let the lease expire.
struct Forgotten;

impl super::Locker for Minor0Locker {
    async fn take_turn(&mut self, length: Duration) -> bool {
        self.make_directory().await;
        let Ok(Some(held)) = self.acquire(false).await else {
            return false;
        };
        let holding = self.environment.clone().hold_lock();
        count("NFSv4.0 locks");
        let held = self.keep(held, Instant::now() + length).await;
        drop(holding);
        if let Some(held) = held {
            // What the server has forgotten needs no release.
            _ = self.release(held).await;
        }
        true
    }
}

impl Minor0Locker {
    /// The server ends the grace period early only for a client that is named as Linux names them.
    pub(super) async fn connect(environment: Arc<Environment>, is_linux: bool) -> Self {
        let provider = environment.plan.rdma_provider();
        let rpc = super::connect(provider.map_or(Transport::Tcp, Transport::Rdma)).await;
        Self {
            environment,
            name: if is_linux { "Linux NFSv4.0 a/b" } else { "a" },
            main: find(&rpc, &["main"]).await,
            home: find(&rpc, &["main", "minor0"]).await,
            file: find(&rpc, &["main", "shared"]).await,
            rpc,
            id: None,
            seqids: [0; 2],
            names: 0,
        }
    }

    /// The disk checks that a retransmission does not make it again.
    async fn make_directory(&mut self) {
        self.names += 1;
        let name = self.names.to_string();
        let create = Create {
            kind: CreateKind::Directory,
            name: name.as_bytes(),
            attributes: Attributes::default(),
        };
        if let Some(Ok(())) = run(&self.rpc, self.home, &create, |_| ()).await {
            let path = format!("/main/minor0/{name}");
            assert!(self.environment.disk.find(&path).is_some());
        }
    }

    /// Opens and locks the file. Returns `None`, with the file closed, if the server refuses.
    async fn acquire(&mut self, reclaim: bool) -> Result<Option<Held>, Forgotten> {
        let client = self.establish().await;
        let Some(open) = self.open(client, reclaim).await? else {
            return Ok(None);
        };
        self.names += 1;
        let owner = self.names.to_be_bytes();
        self.seqids[Owner::Lock as usize] = 1;
        let lock = |open_seqid| Lock {
            kind: LockKind::Write,
            reclaim,
            range: WHOLE,
            locker: Locker::New {
                open_seqid,
                open_stateid: open,
                lock_seqid: 0,
                owner: StateOwner {
                    client,
                    owner: &owner,
                },
            },
        };
        let locked = self
            .in_sequence(self.file, Owner::Open, lock, |it| it)
            .await;
        match locked? {
            Ok(lock) => Ok(Some(Held { open, lock, owner })),
            Err(status) => {
                assert!(REFUSALS.contains(&status), "LOCK: {status:?}");
                self.close(open).await.map(|()| None)
            }
        }
    }

    /// Renews the lease until `end`. Returns `None` if the lock was lost meanwhile.
    async fn keep(&mut self, mut held: Held, end: Instant) -> Option<Held> {
        while Instant::now() < end {
            sleep(RETRY_DELAY.min(end - Instant::now())).await;
            let renewed = run(&self.rpc, self.file, &Renew(self.id?), |_| ()).await;
            if !matches!(renewed, Some(Err(Status::STALE_CLIENTID | Status::EXPIRED))) {
                continue;
            }
            self.id = None;
            let reclaimed = loop {
                if let Ok(reclaimed) = self.acquire(true).await {
                    break reclaimed;
                }
            };
            let may_lose = self.environment.plan.may_lose_locks();
            assert!(reclaimed.is_some() || may_lose, "a reclaim was refused");
            held = reclaimed?;
            count("NFSv4.0 reclaims");
        }
        Some(held)
    }

    async fn release(&mut self, held: Held) -> Result<(), Forgotten> {
        let unlock = |seqid| Unlock {
            kind: LockKind::Write,
            seqid,
            stateid: held.lock,
            range: WHOLE,
        };
        let unlocked = self
            .in_sequence(self.file, Owner::Lock, unlock, |_| ())
            .await?;
        assert_eq!(unlocked, Ok(()));
        let release = ReleaseLockOwner(StateOwner {
            client: self.id.ok_or(Forgotten)?,
            owner: &held.owner,
        });
        let released = self.in_sequence(self.file, Owner::Lock, |_| release, |_| ());
        assert_eq!(released.await?, Ok(()));
        self.close(held.open).await
    }

    async fn establish(&mut self) -> ClientId {
        let set = SetClientId {
            verifier: [1; 8],
            owner: self.name.as_bytes(),
            callback_program: callback::PROGRAM,
            callback_address: ClientAddress {
                netid: b"tcp",
                address: b"0.0.0.0.0.0",
            },
            callback_ident: 1,
        };
        loop {
            if let Some(id) = self.id {
                return id;
            }
            if let Some(Ok(confirm)) = run(&self.rpc, self.file, &set, |it| it).await
                && let Some(Ok(())) = run(&self.rpc, self.file, &confirm, |_| ()).await
            {
                self.id = Some(confirm.client);
            }
        }
    }

    async fn open(
        &mut self,
        client: ClientId,
        reclaim: bool,
    ) -> Result<Option<Stateid>, Forgotten> {
        let open = |seqid| Open {
            seqid,
            access: Open::BOTH,
            deny: 0,
            owner: StateOwner {
                client,
                owner: b"opener",
            },
            create: None,
            claim: match reclaim {
                true => Claim::Previous(DelegationKind::None),
                false => Claim::Null(b"shared"),
            },
        };
        let at = if reclaim { self.file } else { self.main };
        let opened = self.in_sequence(at, Owner::Open, open, |it| (it.stateid, it.flags));
        let opened = opened.await;
        let stateid = match opened? {
            Ok((stateid, flags)) if flags & OpenOk::CONFIRM == 0 => return Ok(Some(stateid)),
            Ok((stateid, _)) => stateid,
            Err(status) => {
                assert!(REFUSALS.contains(&status), "OPEN: {status:?}");
                return Ok(None);
            }
        };
        let confirm = |seqid| OpenConfirm { stateid, seqid };
        let confirmed = self
            .in_sequence(self.file, Owner::Open, confirm, |it| it)
            .await;
        Ok(Some(confirmed?.unwrap()))
    }

    async fn close(&mut self, stateid: Stateid) -> Result<(), Forgotten> {
        let close = |seqid| Close { seqid, stateid };
        let closed = self
            .in_sequence(self.file, Owner::Open, close, |_| ())
            .await;
        assert_eq!(closed?, Ok(()));
        Ok(())
    }

    /// Runs the operation that `make` builds with the next number of `owner`, until it is not delayed.
    async fn in_sequence<O: Operation + Sync, T>(
        &mut self,
        at: Handle,
        owner: Owner,
        make: impl Fn(u32) -> O,
        take: fn(O::Ok<'_>) -> T,
    ) -> Result<Result<T, Status>, Forgotten> {
        loop {
            if let Some(outcome) =
                run(&self.rpc, at, &make(self.seqids[owner as usize]), take).await
            {
                self.seqids[owner as usize] += 1;
                match outcome {
                    Err(Status::STALE_CLIENTID | Status::STALE_STATEID | Status::EXPIRED) => {
                        self.id = None;
                        return Err(Forgotten);
                    }
                    Err(Status::DELAY) => {}
                    outcome => return Ok(outcome),
                }
            }
            sleep(RETRY_DELAY).await;
        }
    }
}

/// Looks `names` up, one after the other, from the root.
async fn find(rpc: &Client, names: &[&str]) -> Handle {
    let mut operations = encode(&PutRootFh);
    for name in names {
        operations.put(&encode(&Lookup(name.as_bytes())));
    }
    operations.put(&encode(&GetFh));
    let take = |results: &mut Decoder<'_>| {
        for _ in 0..=names.len() {
            next::<PutRootFh>(results).unwrap();
        }
        next::<GetFh>(results).unwrap()
    };
    compound(rpc, names.len() + 2, operations, take).await
}

/// Runs `operation` on the file `at`. Returns `None` if the server delays the PUTFH before it.
async fn run<O: Operation, T>(
    rpc: &Client,
    at: Handle,
    operation: &O,
    take: fn(O::Ok<'_>) -> T,
) -> Option<Result<T, Status>> {
    let mut operations = encode(&PutFh(at));
    operations.put(&encode(operation));
    let take = |results: &mut Decoder<'_>| match next::<PutFh>(results) {
        Ok(()) => Some(next::<O>(results).map(take)),
        Err(Status::DELAY) => None,
        Err(status) => panic!("PUTFH: {status:?}"),
    };
    compound(rpc, 2, operations, take).await
}

async fn compound<T>(
    rpc: &Client,
    count: usize,
    operations: Message,
    take: impl FnOnce(&mut Decoder<'_>) -> T,
) -> T {
    let header = Compound {
        tag: b"",
        minor_version: 0,
        count: count as u32,
    };
    let mut arguments = header.to_message();
    arguments.put(&operations);
    let size = ReplySize::new(512);
    let reply = rpc.call(PROCEDURE, &super::credential(), &arguments, size);
    let reply = reply.await.unwrap();
    let mut results = reply.decoder();
    results.decode::<CompoundResults>().unwrap();
    take(&mut results)
}

fn encode<O: Operation>(operation: &O) -> Message {
    let mut message = O::OPCODE.to_message();
    message.put(operation);
    message
}

fn next<'r, O: Operation>(results: &mut Decoder<'r>) -> Result<O::Ok<'r>, Status> {
    let OpResult { status, .. } = results.decode().unwrap();
    status.0.map(|()| results.decode().unwrap())
}

const PROCEDURE: Procedure = Procedure {
    program: v4::PROGRAM,
    version: v4::VERSION,
    number: v4::COMPOUND,
};
const WHOLE: LockRange = LockRange {
    offset: 0,
    length: u64::MAX,
};
/// Why a sound OPEN or LOCK can fail.
const REFUSALS: [Status; 5] = [
    Status::DENIED,
    Status::GRACE,
    Status::NO_GRACE,
    Status::RECLAIM_BAD,
    Status::RECLAIM_CONFLICT,
];

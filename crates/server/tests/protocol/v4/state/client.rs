//! A client that holds state and takes callbacks.

use std::cell::Cell;
use std::num::NonZeroU16;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use flitfs_nfs::v4::callback::Operation as _;
use flitfs_nfs::v4::*;
use flitfs_rpc::client::{Callbacks, Config};
use flitfs_rpc::{Procedure, Refusal};
use flitfs_server::fs::{LocalFs, MemoryFs, StateDir};
use flitfs_server::{Builder, Server, Transport};
use flitfs_test_support::{TIMEOUT, eventually};
use flitfs_xdr::{Decoder, Message};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::harness::builder;
pub(super) use crate::harness::{ALICE, BOB};
pub(super) use crate::v4::harness::mode;
use crate::v4::harness::{CHANNEL, Connection, Session, read, write};
pub(super) use crate::v4::harness::{Ops, fh};

pub(super) fn serve(builder: Builder) -> Server {
    builder.start(Arc::new(MemoryFs::new())).unwrap()
}

pub(super) fn with_short_lease() -> Builder {
    builder().lease_seconds(NonZeroU16::new(3).unwrap())
}

pub(super) fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Serves a real directory, and returns the state directory too.
pub(super) fn serve_dir(dir: &TempDir) -> (Server, TempDir) {
    serve_dir_with(builder(), dir)
}

pub(super) fn serve_dir_with(builder: Builder, dir: &TempDir) -> (Server, TempDir) {
    let state = scratch();
    let handles = StateDir::open(dir.path(), Some(state.path()), true).unwrap();
    let fs = LocalFs::open(dir.path(), handles).unwrap();
    (builder.start(Arc::new(fs)).unwrap(), state)
}

/// Returns once the leases of all clients that stay silent from now on have run out.
pub(super) fn wait_for_leases_to_expire(server: &Server) {
    static CLIENTS: AtomicU32 = AtomicU32::new(0);
    let [silent, waiting] = [(); 2]
        .map(|()| V4Client::new(server, &format!("timer {}", CLIENTS.fetch_add(1, Relaxed))));
    let call = Open {
        deny: Open::BOTH,
        ..create("timer", CreateHow::Unchecked(mode(0o666)))
    };
    let root = silent.root();
    silent.on(root, call.clone()).unwrap();
    let stateid = eventually(|| waiting.on(root, call.clone()).ok()).stateid;
    let timer = waiting.lookup(root, "timer").unwrap();
    waiting.close(timer, stateid).unwrap();
}

#[derive(Debug, PartialEq)]
pub(super) enum Callback {
    Recall(Stateid),
    NotifyLock(Vec<u8>),
}

#[derive(Debug)]
pub(super) struct CallbackHandler {
    received: mpsc::Sender<Callback>,
    /// The answers to the next callbacks, last first. Once these are used up, callbacks succeed.
    pub(super) refusals: Mutex<Vec<Result<Status, Refusal>>>,
}

impl Callbacks for CallbackHandler {
    fn call(&self, _: Procedure, mut call: Decoder, reply: &mut Message) -> Result<(), Refusal> {
        let status = self.refusals.lock().pop().transpose()?;
        let status = NfsStat(status.map_or(Ok(()), Err));
        let header: callback::Compound = call.decode().unwrap();
        assert_eq!(call.decode(), Ok(callback::Sequence::OPCODE));
        let slot = call.decode::<callback::Sequence>().unwrap().slot;
        let opcode: u32 = call.decode().unwrap();
        let received = match opcode {
            callback::Recall::OPCODE => {
                Callback::Recall(call.decode::<callback::Recall>().unwrap().stateid)
            }
            _ => {
                let notice: callback::NotifyLock = call.decode().unwrap();
                Callback::NotifyLock(notice.owner.owner.to_vec())
            }
        };
        reply.put(&status).put(header.tag).put(&header.count);
        reply.put(&callback::Sequence::OPCODE).put(&0u32);
        reply.put(&slot.session).put(&slot.sequence).put(&[0; 12]);
        reply.put(&opcode).put(&status);
        if status.0.is_ok() {
            let _ = self.received.send(received);
        }
        Ok(())
    }
}

pub(super) struct V4Client {
    pub(super) session: Session,
    pub(super) client: ExchangeIdOk<'static>,
    pub(super) callback_handler: Arc<CallbackHandler>,
    received: mpsc::Receiver<Callback>,
}

impl Deref for V4Client {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

pub(super) fn exchange_id(name: &str, run: u8) -> ExchangeId<'_> {
    ExchangeId {
        verifier: [run; 8],
        owner: name.as_bytes(),
        flags: 0,
        protection: Protection::None,
        implementation: None,
    }
}

pub(super) fn create_session(client: &ExchangeIdOk) -> CreateSession<'static> {
    CreateSession {
        client: client.client,
        sequence: client.sequence,
        flags: CreateSession::CONN_BACK_CHAN,
        fore: CHANNEL,
        back: CHANNEL,
        callbacks: BackchannelCtl {
            program: callback::PROGRAM,
            security: vec![CallbackSecurity::None],
        },
    }
}

pub(super) fn owner(name: &str) -> StateOwner<'_> {
    let owner = name.as_bytes();
    StateOwner { client: 0, owner }
}

/// An OPEN of the current file.
pub(super) fn open(access: u32, deny: u32) -> Open<'static> {
    Open {
        seqid: 0,
        access: access | Open::WANT_NO_DELEG,
        deny,
        owner: owner("opener"),
        create: None,
        claim: Claim::Fh,
    }
}

/// An OPEN that makes `name` in the current directory.
pub(super) fn create<'a>(name: &'a str, how: CreateHow<'a>) -> Open<'a> {
    Open {
        create: Some(how),
        claim: Claim::Null(name.as_bytes()),
        ..open(Open::BOTH, 0)
    }
}

/// The first LOCK of the owner `name`.
pub(super) fn lock(open: Stateid, name: &str, kind: LockKind, bytes: (u64, u64)) -> Lock<'_> {
    Lock {
        kind,
        reclaim: false,
        range: range(bytes),
        locker: Locker::New {
            open_seqid: 0,
            open_stateid: open,
            lock_seqid: 0,
            owner: owner(name),
        },
    }
}

pub(super) fn range((offset, length): (u64, u64)) -> LockRange {
    LockRange { offset, length }
}

pub(super) const WHOLE: (u64, u64) = (0, u64::MAX);

impl V4Client {
    /// A client that has nothing to reclaim.
    pub(super) fn new(server: &Server, name: &str) -> Self {
        let peer = Self::reclaiming(server, name, 0);
        peer.reclaim_complete().unwrap();
        peer
    }

    /// A client that has not yet sent RECLAIM_COMPLETE. A new `run` means that it has restarted.
    pub(super) fn reclaiming(server: &Server, name: &str, run: u8) -> Self {
        Self::reclaiming_over(Transport::Tcp, server, name, run)
    }

    pub(super) fn reclaiming_over(
        transport: Transport,
        server: &Server,
        name: &str,
        run: u8,
    ) -> Self {
        let (sender, received) = mpsc::channel();
        let callback_handler = Arc::new(CallbackHandler {
            received: sender,
            refusals: Mutex::default(),
        });
        let config = Config {
            transport,
            callbacks: Some(callback_handler.clone()),
            ..Config::default()
        };
        let connection = Connection::new(server, config);
        let client = connection.alone(exchange_id(name, run)).unwrap();
        let id = connection.alone(create_session(&client)).unwrap().session;
        Self {
            session: Session {
                connection,
                id,
                sequence: Cell::new(0),
            },
            client,
            callback_handler,
            received,
        }
    }

    pub(super) fn claim(&mut self, uid: u32) {
        self.session.connection.claim(uid);
    }

    /// Runs one operation that needs no file.
    pub(super) fn just<O: Operation>(&self, op: O) -> Result<O::Ok<'static>, Status> {
        self.run(Ops::new().op(op)).next::<O>()
    }

    pub(super) fn reclaim_complete(&self) -> Result<(), Status> {
        self.just(ReclaimComplete { one_fs: false })
    }

    /// Renews the lease, and returns the status flags.
    pub(super) fn flags(&self) -> Result<u32, Status> {
        Ok(self.connection.alone(self.next_sequence())?.flags)
    }

    pub(super) fn callback(&self) -> Callback {
        self.received.recv_timeout(TIMEOUT).unwrap()
    }

    /// Makes a file in the root, and leaves it open for reading and writing.
    pub(super) fn create(&self, name: &str, bits: u32) -> (Handle, Stateid) {
        let call = create(name, CreateHow::Guarded(mode(bits)));
        let stateid = self.on(self.root(), call).unwrap().stateid;
        (self.lookup(self.root(), name).unwrap(), stateid)
    }

    /// Makes a file in the root that anybody may write.
    pub(super) fn file(&self, name: &str) -> Handle {
        let (file, stateid) = self.create(name, 0o666);
        self.close(file, stateid).unwrap();
        file
    }

    pub(super) fn open(&self, file: Handle, access: u32, deny: u32) -> Result<Stateid, Status> {
        Ok(self.on(file, open(access, deny))?.stateid)
    }

    /// Opens a file for reading and closes it, and returns the delegation that came with that.
    pub(super) fn delegation(&self, file: Handle) -> Option<Stateid> {
        let call = Open {
            access: Open::READ,
            ..open(0, 0)
        };
        let opened = self.on(file, call).unwrap();
        self.close(file, opened.stateid).unwrap();
        match opened.delegation {
            Delegation::Read { stateid, .. } => Some(stateid),
            _ => None,
        }
    }

    pub(super) fn close(&self, file: Handle, stateid: Stateid) -> Result<(), Status> {
        self.on(file, Close { seqid: 0, stateid }).map(drop)
    }

    pub(super) fn chmod(&self, file: Handle, bits: u32) -> Result<(), Status> {
        let call = SetAttr {
            stateid: Stateid::ANONYMOUS,
            attributes: mode(bits),
        };
        self.on(file, call).map(drop)
    }

    pub(super) fn read(&self, file: Handle, stateid: Stateid) -> Result<Vec<u8>, Status> {
        let call = Read {
            stateid,
            ..read(0, 100)
        };
        Ok(self.on(file, call)?.data.into_bytes().unwrap().into())
    }

    pub(super) fn write(&self, file: Handle, stateid: Stateid, data: &[u8]) -> Result<(), Status> {
        let call = Write {
            stateid,
            ..write(0, data)
        };
        self.on(file, call).map(drop)
    }

    pub(super) fn unlock(
        &self,
        file: Handle,
        stateid: Stateid,
        bytes: (u64, u64),
    ) -> Result<Stateid, Status> {
        let call = Unlock {
            kind: LockKind::Read,
            seqid: 0,
            stateid,
            range: range(bytes),
        };
        self.on(file, call)
    }

    pub(super) fn test(&self, stateid: Stateid) -> Result<(), Status> {
        self.just(TestStateid(vec![stateid])).unwrap()[0].0
    }
}

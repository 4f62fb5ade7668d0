//! An NFSv4.0 client, and its owners.

use std::cell::Cell;
use std::ops::Deref;

use flitfs_nfs::v4::*;
use flitfs_rpc::client::Config;
use flitfs_server::{Server, Transport};

use crate::v4::harness::{Connection, Ops, Session, mode, read, set_client_id, write};
use crate::v4::state::client::range;

pub(crate) struct Client40 {
    pub(crate) session: Session,
    pub(crate) id: ClientId,
}

impl Deref for Client40 {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl Client40 {
    pub(crate) fn new(server: &Server, name: &str) -> Self {
        Self::over(Transport::Tcp, server, name, 0)
    }

    /// A new `run` means that the client has restarted.
    pub(crate) fn over(transport: Transport, server: &Server, name: &str, run: u8) -> Self {
        let config = Config {
            transport,
            ..Config::default()
        };
        let session = Session::minor0(Connection::new(server, config));
        let given = session.connection.alone(set_client_id(name, run)).unwrap();
        session.connection.alone(given).unwrap();
        let id = given.client;
        Self { session, id }
    }

    pub(crate) fn renew(&self) -> Result<(), Status> {
        self.connection.alone(Renew(self.id))
    }

    pub(crate) fn owner<'a>(&'a self, name: &'a str) -> Owner<'a> {
        Owner {
            client: self,
            name: StateOwner {
                client: self.id,
                owner: name.as_bytes(),
            },
            seqid: Cell::new(0),
        }
    }

    pub(crate) fn read(&self, file: Handle, stateid: Stateid) -> Result<(), Status> {
        let call = Read {
            stateid,
            ..read(0, 100)
        };
        self.on(file, call).map(drop)
    }

    pub(crate) fn write(&self, file: Handle, stateid: Stateid) -> Result<(), Status> {
        let call = Write {
            stateid,
            ..write(0, b"data")
        };
        self.on(file, call).map(drop)
    }
}

/// An open owner or a lock owner. Each call that it makes has its next sequence number.
pub(crate) struct Owner<'a> {
    client: &'a Client40,
    pub(crate) name: StateOwner<'a>,
    /// The next sequence number.
    pub(crate) seqid: Cell<u32>,
}

impl<'a> Owner<'a> {
    pub(crate) fn next(&self) -> u32 {
        self.seqid.replace(self.seqid.get().wrapping_add(1))
    }

    /// An OPEN for reading and writing, which creates `name` if need be.
    pub(crate) fn open_call(&self, name: &'a str) -> Open<'a> {
        Open {
            seqid: self.next(),
            access: Open::BOTH,
            deny: 0,
            owner: self.name,
            create: Some(CreateHow::Unchecked(mode(0o666))),
            claim: Claim::Null(name.as_bytes()),
        }
    }

    /// Opens `name` in the root.
    pub(crate) fn open(&self, name: &'a str) -> Result<(Handle, Stateid), Status> {
        self.open_with(self.client.root(), self.open_call(name))
    }

    /// Sends `call`, and confirms the open if the server asks for that.
    pub(crate) fn open_with(&self, dir: Handle, call: Open) -> Result<(Handle, Stateid), Status> {
        let mut results = self.client.run(Ops::on(dir).op(call).op(GetFh));
        let OpenOk { stateid, flags, .. } = results.skip::<PutFh>().next::<Open>()?;
        let file = results.next::<GetFh>()?;
        if flags & OpenOk::CONFIRM == 0 {
            return Ok((file, stateid));
        }
        let seqid = self.next();
        Ok((file, self.client.on(file, OpenConfirm { stateid, seqid })?))
    }

    pub(crate) fn reclaim_open(&self, file: Handle) -> Result<Stateid, Status> {
        let call = Open {
            create: None,
            claim: Claim::Previous(DelegationKind::None),
            ..self.open_call("")
        };
        let opened = self.client.on(file, call)?;
        assert_eq!(opened.flags & OpenOk::CONFIRM, 0);
        Ok(opened.stateid)
    }

    pub(crate) fn close(&self, file: Handle, stateid: Stateid) -> Result<(), Status> {
        let seqid = self.next();
        self.client.on(file, Close { seqid, stateid }).map(drop)
    }

    /// The first LOCK of `locker`, under an `open` of this owner.
    pub(crate) fn lock_call(
        &self,
        open: Stateid,
        locker: &Owner<'a>,
        bytes: (u64, u64),
    ) -> Lock<'a> {
        Lock {
            kind: LockKind::Write,
            reclaim: false,
            range: range(bytes),
            locker: Locker::New {
                open_seqid: self.next(),
                open_stateid: open,
                lock_seqid: locker.next(),
                owner: locker.name,
            },
        }
    }

    /// Opens `name` in the root, and locks its first 10 bytes for a new lock owner.
    pub(crate) fn open_and_lock(&self, name: &'a str) -> Result<(Handle, Stateid), Status> {
        let (file, open) = self.open(name)?;
        let call = self.lock_call(open, &self.client.owner(name), (0, 10));
        Ok((file, self.client.on(file, call)?))
    }

    pub(crate) fn unlock_call(&self, stateid: Stateid, bytes: (u64, u64)) -> Unlock {
        Unlock {
            kind: LockKind::Write,
            seqid: self.next(),
            stateid,
            range: range(bytes),
        }
    }
}

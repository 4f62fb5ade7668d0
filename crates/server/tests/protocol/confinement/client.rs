//! A client of any version, which searches every reply for secrets.

use std::cell::OnceCell;

use flitfs_nfs::v3::{self, Handle};
use flitfs_nfs::v4::{self, Operation, Status};
use flitfs_rpc::client::{Config, ReplySize};
use flitfs_rpc::{Credential, Refusal, SysCredential};
use flitfs_server::{Server, User};
use flitfs_test_support::eventually;

use super::calls::{self, Call, Target};
use super::sandbox::SECRET;
use super::{Route, Version};
use crate::harness::{at, procedure};
use crate::v4::harness::{Connection, Ops, Results, Session, block_on, fh, set_client_id};

/// The versions agree on the numbers of their statuses.
pub(super) type Outcome = Result<(), Status>;

pub(super) struct Client {
    pub(super) route: Route,
    /// Even an NFSv3 client gets its root handle through a session, as MOUNT is not served on RDMA.
    pub(super) session: Session,
    /// The client ID that NFSv4.0 needs. Later versions ignore it.
    pub(super) id: v4::ClientId,
    pub(super) root: Handle,
    /// NLM is on TCP, whatever carries NFS.
    pub(super) lock_manager: crate::harness::Client,
    own: OnceCell<(Handle, Handle)>,
}

impl Client {
    /// Connects as this process's user.
    pub(super) fn connect(server: &Server, route: Route) -> Self {
        let mut config = Config {
            transport: route.transport,
            ..Config::default()
        };
        config.opa.udp_port = server.ports().opa.unwrap_or(0);
        let connection = Connection::new(server, config);
        let (session, id) = if route.version == Version::V40 {
            let session = Session::minor0(connection);
            let given = session.connection.alone(set_client_id("a", 0)).unwrap();
            session.connection.alone(given).unwrap();
            (session, given.client)
        } else {
            (Session::new(connection), 0)
        };
        let mut client = Self {
            route,
            root: Handle::new(session.root().as_bytes()).unwrap(),
            session,
            id,
            lock_manager: crate::harness::Client::connect(server),
            own: OnceCell::new(),
        };
        client.claim(User::current(), &[]);
        client
    }

    pub(super) fn claim(&mut self, User { uid, gid }: User, groups: &[u32]) {
        let groups = groups.into();
        self.session.connection.credential = Credential::Sys(SysCredential { uid, gid, groups });
        self.lock_manager.credential = self.session.connection.credential.clone();
    }

    /// Every call of this client's version.
    pub(super) fn calls(&self) -> &'static [Call] {
        match self.route.version {
            Version::V3 => calls::V3,
            Version::V40 => &calls::V40,
            Version::V42 => calls::V4,
        }
    }

    /// Calls that take a second file take it from the directory `own`.
    pub(super) fn target<'a>(&self, handle: Handle, name: &'a str) -> Target<'a> {
        let own = || (self.find("own"), self.find("own/file"));
        let &(own_dir, own_file) = self.own.get_or_init(own);
        Target {
            handle,
            name,
            own_dir,
            own_file,
        }
    }

    #[track_caller]
    pub(super) fn find(&self, path: &str) -> Handle {
        let step = |dir, name| self.lookup(dir, name);
        path.split('/').try_fold(self.root, step).expect(path)
    }

    /// In NFSv4, the name `..` is sent as LOOKUPP.
    pub(super) fn lookup(&self, dir: Handle, name: &str) -> Result<Handle, Status> {
        let found = match (self.route.version, name) {
            (Version::V3, _) => {
                let entry = at(dir, name);
                return Ok(self.call(v3::Lookup { entry })?.object);
            }
            (_, "..") => self.session.follow(fh(dir), v4::LookupParent)?,
            _ => self.session.lookup(fh(dir), name)?,
        };
        Ok(Handle::new(found.as_bytes()).unwrap())
    }

    pub(super) fn v3(&self, call: impl v3::Procedure) -> Outcome {
        self.call(call).map(drop)
    }

    pub(super) fn v4(&self, file: Handle, op: impl Operation) -> Outcome {
        self.compound(Ops::on(fh(file)).op(op))
    }

    pub(super) fn v4_between(&self, saved: Handle, file: Handle, op: impl Operation) -> Outcome {
        let ops = Ops::on(fh(saved)).op(v4::SaveFh);
        self.compound(ops.op(v4::PutFh(fh(file))).op(op))
    }

    pub(super) fn compound(&self, ops: Ops) -> Outcome {
        self.results(ops).map(drop)
    }

    pub(super) fn results(&self, ops: Ops) -> Result<Results, Status> {
        retry_on_delay(|| {
            let results = self.session.run(ops.clone());
            assert_no_secret(results.rest.rest());
            results.status().map(|()| results)
        })
    }

    fn call<P: v3::Procedure>(&self, call: P) -> Result<P::Ok<'static>, Status> {
        let Connection {
            rpc, credential, ..
        } = &self.session.connection;
        retry_on_delay(|| {
            let reply = rpc.call(procedure::<P>(), credential, &call, ReplySize::new(4096));
            let reply = match block_on(reply) {
                Err(flitfs_rpc::Error::Refused(Refusal::Auth(_))) => return Err(Status::ACCESS),
                reply => &*Box::leak(Box::new(reply.unwrap())),
            };
            assert_no_secret(reply.decoder().rest());
            let outcome = reply.decode::<v3::Results<P>>().unwrap().into_result();
            outcome.map_err(|status| Status::new(status.code()).unwrap())
        })
    }
}

fn retry_on_delay<T>(call: impl Fn() -> Result<T, Status>) -> Result<T, Status> {
    eventually(|| Some(call()).filter(|outcome| !matches!(outcome, Err(Status::DELAY))))
}

fn assert_no_secret(reply: &[u8]) {
    let leaks = reply.windows(SECRET.len()).any(|bytes| bytes == SECRET);
    assert!(!leaks, "a secret is in {}", reply.escape_ascii());
}

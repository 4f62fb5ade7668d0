//! The bodies of the `nfs3`, `nfs4` and `nlm` targets in `fuzz/`: calls to the real service, over a small
//! tree in memory. Each returns how many of its calls succeeded.

mod corrupt;
mod nlm;
mod shorthand;
mod v4;

use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use flitfs_fs::MemoryFs;
use flitfs_nfs::v3::{self, CreateHow, DirOpArgs, SetAttributes};
use flitfs_nfs::{Outcome, Request, mount};
use flitfs_rpc::server::{Backchannel, Call, Demand, Origin, Peer, Program, Service};
use flitfs_rpc::{Principal, Procedure, SysCredential, Transport, TransportSecurity};
use flitfs_runtime::Pool;
use flitfs_xdr::{Decode, Decoder, Message};
use tokio::runtime::{Builder, Runtime};

pub use self::corrupt::corrupt_replies;
pub use self::nlm::nlm;
use self::shorthand::Shorthand;
pub use self::v4::nfs4;
use crate::service::{ConnectionState, NfsService};
use crate::{Server, Squash};

/// Runs the NFSv3 and MOUNT calls in `input`. Each call is a byte that picks its procedure and
/// user, followed by its arguments in shorthand.
pub fn nfs3(mut input: &[u8]) -> usize {
    let mut harness = Harness::new();
    let mut successes = 0;
    while let Ok(choice) = input.try_get_u8() {
        let procedure = match u32::from(choice % 32) {
            number @ 0..24 => procedure(v3::PROGRAM, v3::VERSION, number),
            number => procedure(mount::PROGRAM, mount::VERSION, number - 24),
        };
        harness.uid = [0, OWNER, OWNER + 1, u32::MAX][usize::from(choice / 32 % 4)];
        // The top bit reuses the previous XID, so that the call may be taken for a retransmission.
        harness.xid -= u32::from(choice / 128);
        let mut arguments = Message::new();
        harness.shorthand.expand(&mut input, &mut arguments);
        successes += usize::from(harness.call(procedure, arguments).starts_with(&[0; 4]));
    }
    successes
}

/// Drives the service for one connection, as an event loop would.
struct Harness {
    service: Arc<NfsService>,
    connection: ConnectionState,
    runtime: Rc<Runtime>,
    shorthand: Shorthand,
    /// The handles of the top directory, a file, a directory and a symlink.
    handles: Vec<v3::Handle>,
    xid: u32,
    uid: u32,
}

impl Harness {
    fn new() -> Self {
        thread_local!(static RUNTIME: Rc<Runtime> = {
            let runtime = Builder::new_current_thread().enable_time().build();
            Rc::new(runtime.expect("it needs no descriptor"))
        });
        let runtime = RUNTIME.with(Rc::clone);
        let host = IpAddr::from(Ipv4Addr::LOCALHOST);
        let builder = Server::builder().allow(host).key([0; 16]).writable(true);
        let builder = builder
            .squash(Squash::None)
            .acts_as_caller(true)
            .rpcbind_port(0);
        let fs = Arc::new(MemoryFs::with_capacity(256 << 10));
        let service = Arc::new(builder.service(fs).expect("the settings agree"));
        let peer = Peer {
            transport: Transport::Tcp,
            addr: (host, 700).into(),
            origin: Origin::Device,
            security: TransportSecurity::None,
        };
        let mut harness = Self {
            connection: runtime
                .block_on(service.admit(&peer))
                .expect("its host is allowed"),
            runtime,
            service,
            shorthand: Shorthand::default(),
            handles: Vec::new(),
            xid: 0,
            uid: 0,
        };
        harness.create_files();
        harness
    }

    fn create_files(&mut self) {
        let mounted: mount::Mounted = self.call_ok::<_, ()>(&mount::Mount { path: b"/" });
        let dir = mounted.handle;

        let attributes = SetAttributes {
            uid: Some(OWNER),
            mode: Some(0o755),
            ..SetAttributes::default()
        };
        let made: [v3::Created; 3] = [
            self.call_ok::<_, v3::Wcc>(&v3::Create {
                entry: DirOpArgs { dir, name: b"a" },
                how: CreateHow::Guarded(attributes),
            }),
            self.call_ok::<_, v3::Wcc>(&v3::MkDir {
                entry: DirOpArgs { dir, name: b"b" },
                attributes,
            }),
            self.call_ok::<_, v3::Wcc>(&v3::Symlink {
                entry: DirOpArgs { dir, name: b"c" },
                attributes,
                target: Bytes::from_static(b"a").into(),
            }),
        ];
        self.handles.push(dir);
        self.handles
            .extend(made.iter().filter_map(|made| made.object));
        for handle in &self.handles {
            self.shorthand.learn(handle);
        }
    }

    fn call_ok<T: for<'a> Decode<'a>, F: for<'a> Decode<'a>>(
        &mut self,
        request: &impl Request,
    ) -> T {
        let results = self.call(procedure_of(request), request.to_message());
        match Decoder::new(&results).decode() {
            Ok(Outcome::<T, F>::Ok(results)) => results,
            _ => panic!("the tree cannot be made"),
        }
    }

    /// Makes a call and returns its encoded results, which are empty if the call is refused.
    fn call(&mut self, procedure: Procedure, arguments: Message) -> Bytes {
        thread_local!(static POOL: Pool = Pool::default());
        let pool = POOL.with(Pool::clone);
        let backchannel = Backchannel::disconnected();
        let arguments = arguments.into_bytes().expect("no file");
        let principal = Principal::Sys(SysCredential {
            uid: self.uid,
            gid: self.uid,
            groups: Default::default(),
        });
        self.xid = self.xid.wrapping_add(1);
        let serves_call = |program: &&Program<_>| {
            program.number == procedure.program && program.versions.contains(&procedure.version)
        };
        let program = self.service.programs().iter().find(serves_call);
        let handler = program.expect("it is served").handler;
        let demand = self.service.demand(
            &self.connection,
            handler,
            procedure,
            Decoder::new(&arguments),
        );
        let call = Call {
            xid: self.xid,
            procedure,
            transport: Transport::Tcp,
            principal: &principal,
            arguments: Decoder::new(&arguments),
            message_bytes: arguments.len(),
            takes_files: false,
            must_retry_later: false,
            pool: &pool,
            backchannel: &backchannel,
        };
        let mut results = Message::new();
        let running = self
            .service
            .call(&self.connection, handler, call, &mut results);
        if self.runtime.block_on(running).is_err() {
            return Bytes::new();
        }
        // An NFSv4 slot may replay the reply to another call, which can exceed this call's demand.
        // It is still no longer than the slot may cache.
        assert!(results.len() <= demand.reply_bytes || procedure.version == 4);
        assert!(results.len() <= Demand::UNKNOWN.reply_bytes);
        self.shorthand.last_results = results.into_bytes().expect("no file");
        self.shorthand.last_results.clone()
    }
}

fn procedure_of<R: Request>(_: &R) -> Procedure {
    procedure(R::PROGRAM, R::VERSION, R::NUMBER)
}

fn procedure(program: u32, version: u32, number: u32) -> Procedure {
    Procedure {
        program,
        version,
        number,
    }
}

/// The owner of every file but the top directory.
const OWNER: u32 = 1000;

#[test]
fn calls_in_shorthand_reach_the_files() {
    // REMOVE of "a" from the top succeeds once.
    assert_eq!(nfs3(&[12, 0x80, 0xA0, 0xFF, 12, 0x80, 0xA0]), 1);
    // CLOSE of the open that every session starts with also succeeds once.
    assert_eq!(nfs4(&[1, 1, 4, 0, 0x85, 0xFF, 1, 1, 4, 0, 0x85]), 1);
    // In NFSv4.0 it needs the next sequence number, and may then be repeated.
    let close = |seqid| [1, 17, 4, seqid, 0x8D, 0xFF];
    assert_eq!(nfs4(&[close(4), close(3), close(3), close(4)].concat()), 2);
}

//! An NLM client, over TCP or UDP, with the services that the server calls back.
//!
//! Each turn is that of a new process, so no late packet of one turn can pass for one of the next.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use flitfs_nfs::nlm::{self, Netobj, Region, Results, Status};
use flitfs_nfs::{Request, nsm, rpcbind};
use flitfs_rpc::client::{Client, ReplySize};
use flitfs_rpc::server::{Call, Peer, Program, Server, Service};
use flitfs_rpc::{CallHeader, Procedure, Refusal, ReplyHeader, Transport};
use flitfs_xdr::{Decoder, Encode, Message};
use tokio::net::UdpSocket;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Locker, RETRY_DELAY, SERVER};
use crate::counters::count;
use crate::environment::Environment;

pub(super) struct NlmLocker {
    environment: Arc<Environment>,
    rng: Rng,
    file: Vec<u8>,
    /// The connection, unless calls go over UDP.
    rpc: Option<Client>,
    callbacks: Arc<Callbacks>,
    _server: Server,
    /// The process whose turn it is.
    svid: i32,
}

/// The host's rpcbind, status monitor and lock manager, all on rpcbind's port.
#[derive(Default)]
struct Callbacks {
    /// The last process to which the server has granted a lock that it waited for.
    granted: watch::Sender<i32>,
    /// The state in the server's last SM_NOTIFY.
    server_state: watch::Sender<i32>,
}

impl Locker for NlmLocker {
    async fn take_turn(&mut self, length: Duration) -> bool {
        self.svid += 1;
        let mut restarts = self.callbacks.server_state.subscribe();
        let is_taken = self.acquire().await;
        if is_taken {
            let _holding = self.environment.clone().hold_lock();
            count("NLM locks");
            let end = Instant::now() + length;
            while timeout_at(end, restarts.changed()).await.is_ok() {
                // This is refused if the lock came from the new server, after its grace period.
                if self.lock(false, true).await == Status::GRANTED {
                    count("NLM reclaims");
                }
            }
        }
        self.unlock(self.svid).await;
        is_taken
    }
}

impl NlmLocker {
    pub(super) async fn connect(
        environment: Arc<Environment>,
        file: Vec<u8>,
        mut rng: Rng,
    ) -> Self {
        let callbacks = Arc::new(Callbacks::default());
        let server = Server::new().unwrap();
        let addr = ([0; 4], rpcbind::PORT).into();
        server.listen_tcp(callbacks.clone(), addr).unwrap();
        server.listen_udp(callbacks.clone(), addr).unwrap();
        let rpc = match rng.bool() {
            true => Some(super::connect(Transport::Tcp).await),
            false => None,
        };
        Self {
            environment,
            rng,
            file,
            rpc,
            callbacks,
            _server: server,
            svid: 0,
        }
    }

    async fn acquire(&mut self) -> bool {
        let block = self.rng.bool();
        match self.lock(block, false).await {
            Status::GRANTED => true,
            Status::BLOCKED => self.await_grant().await,
            Status::DENIED => {
                self.release_stray_lock().await;
                false
            }
            Status::DENIED_GRACE_PERIOD => false,
            status => panic!("LOCK: {status:?}"),
        }
    }

    async fn await_grant(&mut self) -> bool {
        let patience = Duration::from_millis(1 << self.rng.u32(..15));
        let mut granted = self.callbacks.granted.subscribe();
        let grant = granted.wait_for(|&svid| svid == self.svid);
        if timeout(patience, grant).await.is_ok() {
            count("NLM grants");
            return true;
        }
        let cancel = nlm::Cancel {
            cookie: Netobj(b""),
            block: true,
            exclusive: true,
            region: self.region(self.svid),
        };
        self.call(&cancel).await;
        false
    }

    /// A late copy of a LOCK can reach a new server, which has not seen its UNLOCK. Only a grace
    /// period protects against that.
    async fn release_stray_lock(&mut self) {
        let test = nlm::Test {
            cookie: Netobj(b""),
            exclusive: true,
            region: self.region(self.svid),
        };
        let results = self.call(&test).await;
        let results: nlm::TestResults = Decoder::new(&results).decode().unwrap();
        if let Some(holder) = results
            .holder
            .filter(|it| it.svid > 0 && it.svid < self.svid)
        {
            assert!(self.rpc.is_none(), "a lock outlived its UNLOCK");
            self.unlock(holder.svid).await;
        }
    }

    async fn lock(&self, block: bool, reclaim: bool) -> Status {
        let lock = nlm::Lock {
            cookie: Netobj(b""),
            block,
            exclusive: true,
            region: self.region(self.svid),
            reclaim,
            state: OWN_STATE,
        };
        status(&self.call(&lock).await)
    }

    async fn unlock(&self, svid: i32) {
        let unlock = nlm::Unlock {
            cookie: Netobj(b""),
            region: self.region(svid),
        };
        loop {
            match status(&self.call(&unlock).await) {
                Status::GRANTED => return,
                Status::DENIED_GRACE_PERIOD => sleep(RETRY_DELAY).await,
                status => panic!("UNLOCK: {status:?}"),
            }
        }
    }

    fn region(&self, svid: i32) -> Region<'_> {
        Region {
            caller: Netobj(b"locker"),
            file: Netobj(&self.file),
            owner: Netobj(b"process"),
            svid,
            offset: 0,
            length: 0,
        }
    }

    /// Returns the encoded results.
    async fn call<R: Request + Sync>(&self, request: &R) -> Bytes {
        let procedure = Procedure {
            program: R::PROGRAM,
            version: R::VERSION,
            number: R::NUMBER,
        };
        let credential = super::credential();
        if let Some(rpc) = &self.rpc {
            let reply = rpc.call(procedure, &credential, request, ReplySize::new(2048));
            return Bytes::copy_from_slice(reply.await.unwrap().decoder().rest());
        }
        let header = CallHeader {
            xid: getrandom::u32().unwrap(),
            procedure,
            credential,
        };
        let mut call = header.to_message();
        call.put(request);
        let call = call.into_bytes().unwrap();
        loop {
            if let Ok(results) = timeout(RETRY_DELAY, call_once(header.xid, &call)).await {
                return results;
            }
        }
    }
}

/// Sends a datagram, and waits for ever unless the reply comes.
async fn call_once(xid: u32, call: &[u8]) -> Bytes {
    let socket = UdpSocket::bind("0.0.0.0:0").await.unwrap();
    socket.connect(SERVER).await.unwrap();
    socket.send(call).await.unwrap();
    let mut reply = [0; 2048];
    loop {
        if let Ok(len) = socket.recv(&mut reply).await {
            let reply = Bytes::copy_from_slice(&reply[..len]);
            let mut decoder = Decoder::new(&reply);
            let status = Ok(());
            assert_eq!(decoder.decode(), Ok(ReplyHeader { xid, status }));
            return reply.slice_ref(decoder.rest());
        }
    }
}

fn status(results: &Bytes) -> Status {
    Decoder::new(results).decode::<Results>().unwrap().status
}

impl Service for Callbacks {
    type Session = ();
    type Handler = ();

    fn programs(&self) -> &[Program<()>] {
        const fn program(number: u32, version: u32) -> Program<()> {
            Program {
                number,
                versions: version..=version,
                transports: |_| true,
                handler: (),
            }
        }
        static PROGRAMS: [Program<()>; 3] = [
            program(rpcbind::PROGRAM, 2),
            program(nsm::PROGRAM, nsm::VERSION),
            program(nlm::PROGRAM, nlm::VERSION),
        ];
        &PROGRAMS
    }

    async fn admit(&self, _: &Peer) -> Option<()> {
        Some(())
    }

    async fn is_known_host(&self, (): &()) -> bool {
        true
    }

    async fn call(
        &self,
        (): &(),
        (): (),
        mut call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        match (call.procedure.program, call.procedure.number) {
            (rpcbind::PROGRAM, rpcbind::GetPort::NUMBER) => {
                results.put(&u32::from(rpcbind::PORT));
            }
            (nsm::PROGRAM, nsm::Stat::NUMBER) => {
                results.put(&nsm::StatResults {
                    has_failed: false,
                    state: OWN_STATE,
                });
            }
            (nsm::PROGRAM, nsm::Notify::NUMBER) => {
                let nsm::Notify { state, .. } = call.arguments.decode()?;
                // Like Linux, this ignores a state that it has seen.
                let differs = |known: &mut i32| std::mem::replace(known, state) != state;
                self.server_state.send_if_modified(differs);
            }
            (nlm::PROGRAM, nlm::Granted::NUMBER) => {
                let nlm::Granted(granted) = call.arguments.decode()?;
                let svid = granted.region.svid;
                self.granted.send_modify(|last| *last = svid.max(*last));
                results.put(&Results {
                    cookie: granted.cookie,
                    status: Status::GRANTED,
                });
            }
            _ => return Err(Refusal::ProcedureUnavailable),
        }
        Ok(())
    }
}

/// The host never restarts.
const OWN_STATE: i32 = 1;

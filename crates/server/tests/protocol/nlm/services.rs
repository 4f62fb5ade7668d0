//! What the server calls on a host: its rpcbind, its lock manager and its status monitor.

use std::collections::HashMap;
use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::sync::{Arc, mpsc};
use std::thread;

use bytes::Bytes;
use flitfs_nfs::nlm::{self, Netobj, Results, Status};
use flitfs_nfs::{Request, nsm, rpcbind};
use flitfs_rpc::{CallHeader, ReplyHeader};
use flitfs_test_support::{TIMEOUT, read_record, record};
use flitfs_xdr::{Decode, Decoder, Encode};
use parking_lot::Mutex;

use crate::harness::decode;

/// All three programs on one port, over TCP and UDP.
pub(super) struct Services {
    pub(super) port: u16,
    pub(super) answers: Arc<Mutex<Answers>>,
    calls: mpsc::Receiver<ReceivedCall>,
}

pub(super) struct Answers {
    /// The port of each program that rpcbind knows.
    pub(super) ports: HashMap<u32, u16>,
    pub(super) nsm_state: i32,
    pub(super) to_granted: Status,
    /// How often SM_STAT has been answered.
    pub(super) stat_calls: usize,
    /// How often rpcbind has been asked for a port.
    pub(super) lookups: usize,
}

struct ReceivedCall {
    program: u32,
    number: u32,
    arguments: &'static Bytes,
}

impl Services {
    /// Returns `None` if the port is taken.
    pub(super) fn start(ip: IpAddr, port: u16) -> Option<Self> {
        let listener = TcpListener::bind((ip, port)).ok()?;
        let addr: SocketAddr = listener.local_addr().unwrap();
        let socket = UdpSocket::bind(addr).ok()?;
        let answers = Arc::new(Mutex::new(Answers {
            ports: [nlm::PROGRAM, nsm::PROGRAM]
                .map(|it| (it, addr.port()))
                .into(),
            nsm_state: 1,
            to_granted: Status::GRANTED,
            stat_calls: 0,
            lookups: 0,
        }));
        let (sender, calls) = mpsc::channel();
        let on_udp = (answers.clone(), sender.clone());
        thread::spawn(move || {
            let mut call = [0; 4096];
            while let Ok((len, caller)) = socket.recv_from(&mut call) {
                let call = Bytes::copy_from_slice(&call[..len]);
                if let Some(reply) = on_udp.0.lock().answer(&call, &on_udp.1) {
                    _ = socket.send_to(&reply, caller);
                }
            }
        });
        let on_tcp = answers.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let call = read_record(&stream).ok();
                if let Some(reply) = call.and_then(|call| on_tcp.lock().answer(&call, &sender)) {
                    _ = stream.write_all(&record(&reply));
                }
            }
        });
        Some(Self {
            port: addr.port(),
            answers,
            calls,
        })
    }

    /// The arguments of the next call other than a look-up or SM_STAT.
    #[track_caller]
    pub(super) fn expect<T: Decode<'static>>(&self, program: u32, number: u32) -> T {
        let call = self.calls.recv_timeout(TIMEOUT).unwrap();
        assert_eq!((call.program, call.number), (program, number));
        decode(call.arguments)
    }
}

impl Answers {
    fn answer(&mut self, call: &Bytes, calls: &mpsc::Sender<ReceivedCall>) -> Option<Bytes> {
        let mut arguments = Decoder::new(call);
        let CallHeader { xid, procedure, .. } = CallHeader::decode(&mut arguments).ok()?.ok()?;
        let received = ReceivedCall {
            program: procedure.program,
            number: procedure.number,
            arguments: Box::leak(Box::new(call.slice_ref(arguments.rest()))),
        };
        let status = Ok(());
        let mut reply = ReplyHeader { xid, status }.to_message();
        let state = nsm::StatResults {
            has_failed: false,
            state: self.nsm_state,
        };
        match (procedure.program, procedure.number) {
            (rpcbind::PROGRAM, _) => {
                self.lookups += 1;
                let query: rpcbind::GetPort = arguments.decode().unwrap();
                let port = self.ports.get(&query.program).copied().unwrap_or(0);
                reply.put(&u32::from(port));
                return reply.into_bytes().ok();
            }
            (nsm::PROGRAM, nsm::Stat::NUMBER) => {
                self.stat_calls += 1;
                reply.put(&state);
                return reply.into_bytes().ok();
            }
            (nsm::PROGRAM, nsm::Monitor::NUMBER) => _ = reply.put(&state),
            (nsm::PROGRAM, nsm::Unmonitor::NUMBER) => _ = reply.put(&self.nsm_state),
            (nsm::PROGRAM, _) => {}
            (_, nlm::Granted::NUMBER) => {
                let cookie: Netobj = arguments.decode().unwrap();
                let status = self.to_granted;
                reply.put(&Results { cookie, status });
            }
            // macOS sends no reply to an asynchronous procedure.
            _ => return calls.send(received).ok().and(None),
        }
        _ = calls.send(received);
        reply.into_bytes().ok()
    }
}

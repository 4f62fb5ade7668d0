//! A client whose lease renewal is stuck behind its own writes to a stalled export.

use std::io::Write;
use std::net::TcpStream;
use std::thread;

use bytes::Bytes;
use flitfs_client::LockKind::Exclusive;
use flitfs_nfs::v3::{self, Stability};
use flitfs_nfs::v4::{self, Operation};
use flitfs_rpc::{CallHeader, Procedure, ReplyHeader, Transport};
use flitfs_test_support::{record, until};
use flitfs_xdr::{Decoder, Encode, Message};

use super::disk::Stall;
use super::fixture::Fixture;
use super::load::ZEROS;
use crate::nfs3_client::{root_credential, write_call};
use crate::raw_rpc::{connect, procedure, receive};

tests_with_disks! {
    async fn a_lock_outlives_a_lease_in_which_the_server_does_not_read() {
        let exports = ["healthy", "stalled"];
        let fixture = Fixture::with(Stall::Hung, "stalled", &exports, &["--memory", "16M"]);
        let mounter = fixture.connect(Transport::Tcp).await;
        let stalled = mounter.file_in(&fixture.path("stalled")).await;
        let healthy = mounter.file_in(&fixture.path("healthy")).await;
        let rival = fixture.open(flitfs_client::Transport::Tcp).await;
        let mut holder = ManualClient::connect(fixture.home.port("tcp_port"));
        holder.lock(v4::Handle::new(healthy.as_bytes()).unwrap());

        fixture.disk.stall();
        // The server stops reading the connection until it declares the export stalled, which takes
        // longer than a lease.
        let writer = thread::spawn(move || (holder.write_then_renew(stalled), holder));
        until(async || {
            assert!(!rival.try_lock(.., Exclusive).await.unwrap());
            writer.is_finished()
        })
        .await;
        let (told_to_retry, mut holder) = writer.join().unwrap();
        // The first writes have begun, so neither they nor a duplicate may be told to try again.
        let begun = WRITES - told_to_retry.len() as u32;
        assert!((1..WRITES).contains(&begun));
        assert_eq!(told_to_retry, Vec::from_iter(begun..WRITES));

        fixture.disk.resume();
        for _ in 0..begun {
            assert_eq!(holder.receive().1[..4], [0; 4]);
        }
        // The duplicate gets no reply of its own.
        let sequence = holder.next_sequence();
        holder.send_compound(&[op(sequence)]);
        assert_eq!(holder.receive().0, holder.xid);
    }
}

/// An NFSv4.1 client that sends nothing by itself, not even to renew its lease.
struct ManualClient {
    stream: TcpStream,
    xid: u32,
    session: v4::SessionId,
    sequence: u32,
}

impl ManualClient {
    fn connect(port: u16) -> Self {
        let mut holder = Self {
            stream: connect(port),
            xid: 0,
            session: [0; 16],
            sequence: 0,
        };
        let exchange_id = v4::ExchangeId {
            verifier: [0; 8],
            owner: b"holder",
            flags: 0,
            protection: v4::Protection::None,
            implementation: None,
        };
        let reply = holder.call_alone(exchange_id);
        let client: v4::ExchangeIdOk = Decoder::new(&reply).decode().unwrap();
        let reply = holder.call_alone(v4::CreateSession {
            client: client.client,
            sequence: client.sequence,
            flags: 0,
            fore: CHANNEL,
            back: CHANNEL,
            callbacks: v4::BackchannelCtl {
                program: v4::callback::PROGRAM,
                security: vec![v4::CallbackSecurity::None],
            },
        });
        let created: v4::CreateSessionOk = Decoder::new(&reply).decode().unwrap();
        holder.session = created.session;
        holder
    }

    fn lock(&mut self, file: v4::Handle) {
        let owner = v4::StateOwner {
            client: 0,
            owner: b"owner",
        };
        let open = v4::Open {
            seqid: 0,
            access: v4::Open::BOTH,
            deny: 0,
            owner,
            create: None,
            claim: v4::Claim::Fh,
        };
        let lock = v4::Lock {
            kind: v4::LockKind::Write,
            reclaim: false,
            range: v4::LockRange {
                offset: 0,
                length: u64::MAX,
            },
            locker: v4::Locker::New {
                open_seqid: 0,
                open_stateid: v4::Stateid::CURRENT,
                lock_seqid: 0,
                owner,
            },
        };
        let sequence = self.next_sequence();
        let complete = v4::ReclaimComplete { one_fs: false };
        let put = v4::PutFh(file);
        self.compound(&[op(sequence), op(complete), op(put), op(open), op(lock)]);
    }

    /// Sends more NFSv3 writes than the server has memory for, then a duplicate of the first, and
    /// then a renewal of the lease. Returns the numbers of the writes that get JUKEBOX before the
    /// renewal is answered.
    fn write_then_renew(&mut self, file: v3::Handle) -> Vec<u32> {
        let call = write_call(file, Bytes::from_static(&ZEROS), Stability::Unstable);
        let first = self.xid + 1;
        for xid in (first..first + WRITES).chain([first]) {
            self.xid = xid - 1;
            self.send(procedure::<v3::Write>(), &call);
        }
        self.xid = first + WRITES;
        let sequence = self.next_sequence();
        self.send_compound(&[op(sequence)]);
        let mut told_to_retry = Vec::new();
        loop {
            let (xid, results) = self.receive();
            // The results of both versions start with a status.
            let status = v3::Status::new(Decoder::new(&results).decode().unwrap());
            if xid == self.xid {
                assert_eq!(status, None);
                return told_to_retry;
            }
            assert_eq!(status, Some(v3::Status::JUKEBOX));
            told_to_retry.push(xid - first);
        }
    }

    fn next_sequence(&mut self) -> v4::Sequence {
        self.sequence += 1;
        v4::Sequence {
            session: self.session,
            sequence: self.sequence,
            slot: 0,
            highest_slot: 0,
            cache_this: false,
        }
    }

    /// Runs one operation outside the session. Returns its results, without the opcode and status.
    fn call_alone(&mut self, operation: impl Operation) -> Bytes {
        self.compound(&[op(operation)]).slice(8..)
    }

    /// Runs operations that must succeed.
    fn compound(&mut self, operations: &[Message]) -> Bytes {
        self.send_compound(operations);
        let (_, reply) = self.receive();
        let mut decoder = Decoder::new(&reply);
        let results: v4::CompoundResults = decoder.decode().unwrap();
        results.status.0.unwrap();
        reply.slice_ref(decoder.rest())
    }

    fn send_compound(&mut self, operations: &[Message]) {
        let header = v4::Compound {
            tag: b"",
            minor_version: 1,
            count: operations.len() as u32,
        };
        let mut arguments = header.to_message();
        for operation in operations {
            arguments.put(operation);
        }
        self.send(COMPOUND, &arguments);
    }

    fn send(&mut self, procedure: Procedure, arguments: &impl Encode) {
        self.xid += 1;
        let header = CallHeader {
            xid: self.xid,
            procedure,
            credential: root_credential(),
        };
        let mut call = header.to_message();
        call.put(arguments);
        let call = record(&call.into_bytes().unwrap());
        self.stream.write_all(&call).unwrap();
    }

    /// Reads the next reply, and returns its XID and results.
    fn receive(&mut self) -> (u32, Bytes) {
        let reply = receive(&mut self.stream);
        let mut decoder = Decoder::new(&reply);
        let header: ReplyHeader = decoder.decode().unwrap();
        header.status.unwrap();
        (header.xid, reply.slice_ref(decoder.rest()))
    }
}

/// Encodes an operation with its opcode.
fn op<O: Operation>(operation: O) -> Message {
    let mut message = O::OPCODE.to_message();
    message.put(&operation);
    message
}

/// At 1 MiB each, this many writes are twice the memory budget.
const WRITES: u32 = 32;
const COMPOUND: Procedure = Procedure {
    program: v4::PROGRAM,
    version: v4::VERSION,
    number: v4::COMPOUND,
};
const CHANNEL: v4::Channel = v4::Channel {
    header_pad_bytes: 0,
    request_bytes_max: 4096,
    response_bytes_max: 4096,
    cached_bytes_max: 2048,
    operations_max: 16,
    slots: 1,
    rdma_ird: None,
};

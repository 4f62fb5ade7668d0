//! COMPOUNDs of a client that has one file open and locked: in a live session, or in NFSv4.0.

use bytes::{Buf, Bytes};
use flitfs_nfs::v4::{self, *};
use flitfs_xdr::{Decoder, Encode, Message};

use super::{Harness, procedure};

/// Runs the COMPOUNDs in `input`. Each is a byte that picks its current file and how it uses the
/// session, a count, and then for each operation an opcode byte and its arguments in shorthand.
pub fn nfs4(mut input: &[u8]) -> usize {
    let mut session = SessionHarness::new();
    let mut successes = 0;
    while let (Ok(choice), Ok(count)) = (input.try_get_u8(), input.try_get_u8()) {
        let mut operations = Message::new();
        let own = u32::from(count % 8);
        for _ in 0..own {
            operations.put(&u32::from(input.try_get_u8().unwrap_or(0) % 80));
            session
                .harness
                .shorthand
                .expand(&mut input, &mut operations);
        }
        session.harness.uid = [0, super::OWNER, super::OWNER + 1, 0][usize::from(count / 64)];
        session.minor_version = [2, 2, 0, 0, 1, 1, 0, 0][usize::from(count / 8 % 8)];
        session.cache_this = choice & 4 != 0;
        let results = match choice / 32 {
            7 => session.compound(own, &operations),
            kind => {
                // The same sequence number again asks for a replay, as the same XID does in NFSv4.0.
                if kind == 6 && session.minor_version == 0 {
                    session.harness.xid -= 1;
                } else if kind == 6 {
                    session.sequence = session.sequence.saturating_sub(1);
                }
                session.run(usize::from(choice % 4), own, &operations)
            }
        };
        successes += usize::from(results.starts_with(&[0; 4]));
    }
    successes
}

struct SessionHarness {
    harness: Harness,
    id: SessionId,
    sequence: u32,
    minor_version: u32,
    cache_this: bool,
}

impl SessionHarness {
    fn new() -> Self {
        let mut session = Self {
            harness: Harness::new(),
            id: Decoder::new(&Bytes::from_static(&[0; 16]))
                .decode()
                .expect("any 16 bytes"),
            sequence: 0,
            minor_version: 2,
            cache_this: false,
        };
        let results = session.alone(&ExchangeId {
            verifier: [0; 8],
            owner: b"a",
            flags: 0,
            protection: Protection::None,
            implementation: None,
        });
        let (client, sequence) = {
            let mut results = Decoder::new(&results);
            (
                results.decode().expect(SET_UP),
                results.decode().expect(SET_UP),
            )
        };
        let results = session.alone(&CreateSession {
            client,
            sequence,
            flags: 0,
            fore: CHANNEL,
            back: CHANNEL,
            callbacks: BackchannelCtl {
                program: callback::PROGRAM,
                security: vec![CallbackSecurity::None],
            },
        });
        session.id = Decoder::new(&results).decode().expect(SET_UP);
        session.harness.shorthand.learn(&client);

        session.on(FILE, &ReclaimComplete { one_fs: false });
        let owner = StateOwner {
            client,
            owner: b"a",
        };
        let open = Open {
            seqid: 0,
            access: Open::BOTH,
            deny: 0,
            owner,
            create: None,
            claim: Claim::Fh,
        };
        let open_stateid = session.stateid_from(FILE, &open);
        let lock_stateid = session.stateid_from(FILE, &first_lock(open_stateid, owner, 4));
        let shorthand = &mut session.harness.shorthand;
        for stateid in [open_stateid, lock_stateid] {
            shorthand.learn(&Stateid {
                seqid: 0,
                ..stateid
            });
        }
        shorthand.learn(&Stateid::CURRENT);
        shorthand.learn(&Stateid::ANONYMOUS);
        shorthand.learn(&session.id);
        shorthand.learn(&CHANNEL);
        session.add_minor0_client();
        session
    }

    /// Adds an NFSv4.0 client with an open and a lock of its own. The next sequence number is 3 for
    /// its open owner, and 1 for its lock owner.
    fn add_minor0_client(&mut self) {
        self.minor_version = 0;
        let results = self.alone(&SetClientId {
            verifier: [0; 8],
            owner: b"b",
            callback_program: 0,
            callback_address: ClientAddress::default(),
            callback_ident: 0,
        });
        let given: SetClientIdConfirm = Decoder::new(&results).decode().expect(SET_UP);
        self.alone(&given);
        let owner = StateOwner {
            client: given.client,
            owner: b"a",
        };
        let open = Open {
            seqid: 0,
            access: Open::BOTH,
            deny: 0,
            owner,
            create: None,
            claim: Claim::Null(b"a"),
        };
        let stateid = self.stateid_from(TOP, &open);
        let open_stateid = self.stateid_from(FILE, &OpenConfirm { stateid, seqid: 1 });
        let lock_stateid = self.stateid_from(FILE, &first_lock(open_stateid, owner, 16));
        let shorthand = &mut self.harness.shorthand;
        shorthand.learn(&given.client);
        shorthand.learn(&given);
        shorthand.learn(&open_stateid);
        shorthand.learn(&lock_stateid);
    }

    /// Runs `operation` alone in a COMPOUND, and returns its results. It must succeed.
    fn alone<O: Operation>(&mut self, operation: &O) -> Bytes {
        let results = self.compound(1, O::OPCODE.to_message().put(operation));
        assert!(results.starts_with(&[0; 4]), "{SET_UP}");
        results.slice(HEADER_BYTES + RESULT_BYTES..)
    }

    /// Runs `operation` on a file, and returns its results. It must succeed.
    fn on<O: Operation>(&mut self, file: usize, operation: &O) -> Bytes {
        let results = self.run(file, 1, O::OPCODE.to_message().put(operation));
        assert!(results.starts_with(&[0; 4]), "{SET_UP}");
        let sequence_bytes = match self.minor_version {
            0 => 0,
            _ => RESULT_BYTES + SEQUENCE_BYTES,
        };
        results.slice(HEADER_BYTES + sequence_bytes + 2 * RESULT_BYTES..)
    }

    /// Like [`Self::on`], for an operation whose results start with a stateid.
    fn stateid_from<O: Operation>(&mut self, file: usize, operation: &O) -> Stateid {
        Decoder::new(&self.on(file, operation))
            .decode()
            .expect(SET_UP)
    }

    /// Runs `operations` behind a PUTFH, and a SEQUENCE if the minor version has that.
    fn run(&mut self, file: usize, count: u32, operations: &Message) -> Bytes {
        let mut on_file = Opcode::PUTFH.to_message();
        on_file.put(&self.harness.handles[file]).put(operations);
        if self.minor_version == 0 {
            return self.compound(count + 1, &on_file);
        }
        self.sequence += 1;
        let mut all = Opcode::SEQUENCE.to_message();
        all.put(&Sequence {
            session: self.id,
            sequence: self.sequence,
            slot: 0,
            highest_slot: 0,
            cache_this: self.cache_this,
        });
        self.compound(count + 2, all.put(&on_file))
    }

    fn compound(&mut self, count: u32, operations: &Message) -> Bytes {
        let mut arguments = Compound {
            tag: b"",
            minor_version: self.minor_version,
            count,
        }
        .to_message();
        arguments.put(operations);
        let compound = procedure(v4::PROGRAM, v4::VERSION, v4::COMPOUND);
        let results = self.harness.call(compound, arguments);
        let header = Decoder::new(&results).decode::<CompoundResults<'_>>();
        header.expect("a COMPOUND with a whole header is answered");
        results
    }
}

/// The first LOCK of `owner`, on 8 bytes from `offset`.
fn first_lock(open_stateid: Stateid, owner: StateOwner<'_>, offset: u64) -> Lock<'_> {
    Lock {
        kind: LockKind::Write,
        reclaim: false,
        range: LockRange { offset, length: 8 },
        locker: Locker::New {
            open_seqid: 2,
            open_stateid,
            lock_seqid: 0,
            owner,
        },
    }
}

const SET_UP: &str = "the clients can be set up";
/// The places of the top directory and of the regular file among the harness's handles.
const TOP: usize = 0;
const FILE: usize = 1;
/// The lengths of a header without a tag, of an opcode and its status, and of SEQUENCE's results.
const HEADER_BYTES: usize = 12;
const RESULT_BYTES: usize = 8;
const SEQUENCE_BYTES: usize = 36;
const CHANNEL: Channel = Channel {
    header_pad_bytes: 0,
    request_bytes_max: 1 << 20,
    response_bytes_max: 1 << 16,
    cached_bytes_max: 2048,
    operations_max: 16,
    slots: 2,
    rdma_ird: None,
};

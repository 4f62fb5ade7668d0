//! A relay between the client and a real server, which logs each COMPOUND and can tamper with it.

use std::collections::HashMap;
use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use bytes::Bytes;
use flitfs_nfs::v4::{self, Opcode, Operation, Status};
use flitfs_test_support::{read_record, record};
use flitfs_xdr::Decoder;
use parking_lot::Mutex;

/// What the relay does to a call.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Pass,
    /// The call runs, and the connection ends in place of its reply.
    LoseReply,
    /// Only the SEQUENCE runs, and the next operation fails with this status.
    Fail(Status),
    /// Like `Fail`, but for the OPEN after a PUTFH.
    FailOpen(Status),
    /// The reply names this as the highest slot to use.
    Target(u32),
    /// The call's OPEN for reading is made to ask for a delegation.
    Delegate,
    /// The reply reports revoked state, and a TEST_STATEID rejects the last stateid before the
    /// open's.
    RevokeLastLock,
}

/// A COMPOUND, as far as tests care.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// Every operation but SEQUENCE.
    pub(crate) operations: Vec<Opcode>,
    pub(crate) sequence: Option<v4::Sequence>,
    pub(crate) write_stateid: Option<v4::Stateid>,
}

impl Call {
    pub(crate) fn has(&self, opcode: Opcode) -> bool {
        self.operations.contains(&opcode)
    }
}

type Script = Box<dyn FnMut(&Call) -> Action + Send>;

#[derive(Clone)]
pub(crate) struct Relay {
    pub(crate) port: u16,
    state: Arc<Mutex<RelayState>>,
}

struct RelayState {
    server_port: u16,
    script: Script,
    log: Vec<Call>,
    has_lost_reply: bool,
    /// For the XID of each unanswered call, its action and its first operation after SEQUENCE.
    actions: HashMap<[u8; 4], (Action, Option<Opcode>)>,
}

impl Relay {
    pub(crate) fn start(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::new(Mutex::new(RelayState {
                server_port,
                script: Box::new(|_| Action::Pass),
                log: Vec::new(),
                has_lost_reply: false,
                actions: HashMap::new(),
            })),
        };
        let this = relay.clone();
        thread::spawn(move || {
            listener
                .incoming()
                .for_each(|client| this.join(client.unwrap()))
        });
        relay
    }

    /// Sets the port to which later connections are forwarded.
    pub(crate) fn forward_to(&self, server_port: u16) {
        self.state.lock().server_port = server_port;
    }

    pub(crate) fn script(&self, script: impl FnMut(&Call) -> Action + Send + 'static) {
        self.state.lock().script = Box::new(script);
    }

    /// Applies `action` to the next `count` calls that have `opcode`.
    pub(crate) fn on_next(&self, count: usize, opcode: Opcode, action: Action) {
        let mut actions = std::iter::repeat_n(action, count);
        self.script(move |call| {
            if call.has(opcode) {
                actions.next().unwrap_or(Action::Pass)
            } else {
                Action::Pass
            }
        });
    }

    /// Returns the logged calls, and empties the log.
    pub(crate) fn take_log(&self) -> Vec<Call> {
        std::mem::take(&mut self.state.lock().log)
    }

    /// How many of the logged calls have `opcode`.
    pub(crate) fn count(&self, opcode: Opcode) -> usize {
        let state = self.state.lock();
        state.log.iter().filter(|call| call.has(opcode)).count()
    }

    pub(crate) fn has_lost_reply(&self) -> bool {
        self.state.lock().has_lost_reply
    }

    fn join(&self, client: TcpStream) {
        let port = self.state.lock().server_port;
        if let Ok(server) = TcpStream::connect(("127.0.0.1", port)) {
            self.pump(&client, &server, RelayState::call);
            self.pump(&server, &client, RelayState::reply);
        }
    }

    /// Passes records on until `edit` returns false or either side ends.
    fn pump(
        &self,
        from: &TcpStream,
        to: &TcpStream,
        edit: fn(&mut RelayState, &mut Vec<u8>) -> bool,
    ) {
        let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
        to.set_nodelay(true).unwrap();
        let state = self.state.clone();
        thread::spawn(move || {
            while let Ok(mut message) = read_record(&mut from).map(Vec::from) {
                if !edit(&mut state.lock(), &mut message)
                    || to.write_all(&record(&message)).is_err()
                {
                    break;
                }
            }
            for stream in [from, to] {
                let _ = stream.shutdown(Shutdown::Both);
            }
        });
    }
}

impl RelayState {
    fn call(&mut self, record: &mut Vec<u8>) -> bool {
        let bytes = Bytes::from(record.clone());
        let mut decoder = Decoder::new(&bytes);
        let [xid, kind, _, _, version, procedure] = [(); 6].map(|()| decoder.decode().unwrap());
        if (kind, version, procedure) != (0, v4::VERSION, v4::COMPOUND) {
            return true;
        }
        for _credential_and_verifier in 0..2 {
            decoder.decode::<u32>().unwrap();
            decoder.decode::<&[u8]>().unwrap();
        }
        let count = decoder.decode::<v4::Compound>().unwrap().count;
        let start = bytes.len() - decoder.rest().len();
        let call = parse(decoder, count);
        let action = (self.script)(&call);
        if let Action::Fail(_) | Action::FailOpen(_) = action {
            record.truncate(start + SEQUENCE_BYTES);
            put(record, start - 4, 1);
        }
        if action == Action::Delegate {
            let declines = (v4::Open::READ | v4::Open::WANT_NO_DELEG).to_be_bytes();
            let at = record.chunks(4).rposition(|word| word == declines).unwrap();
            put(record, 4 * at, v4::Open::READ | v4::Open::WANT_READ_DELEG);
        }
        let first = call.operations.first().copied();
        self.actions.insert(u32::to_be_bytes(xid), (action, first));
        self.log.push(call);
        true
    }

    fn reply(&mut self, record: &mut Vec<u8>) -> bool {
        let is_reply = record[4..8] == 1u32.to_be_bytes();
        match is_reply
            .then(|| self.actions.remove(&record[..4]))
            .flatten()
        {
            Some((Action::LoseReply, _)) => {
                self.has_lost_reply = true;
                return false;
            }
            Some((Action::Fail(status), Some(opcode))) if record[STATUS_AT..][..4] == [0; 4] => {
                put(record, STATUS_AT, status.code());
                put(record, COUNT_AT, 2);
                record.extend([opcode.0, status.code()].map(u32::to_be_bytes).concat());
            }
            Some((Action::FailOpen(status), _)) => {
                put(record, STATUS_AT, status.code());
                put(record, COUNT_AT, 3);
                let results = [Opcode::PUTFH.0, 0, Opcode::OPEN.0, status.code()];
                record.extend(results.map(u32::to_be_bytes).concat());
            }
            Some((Action::Target(slot), _)) => put(record, TARGET_AT, slot),
            Some((Action::RevokeLastLock, opcode)) => {
                put(record, FLAGS_AT, v4::SequenceOk::ADMIN_STATE_REVOKED);
                if opcode == Some(Opcode::TEST_STATEID) {
                    let at = record.len() - 8;
                    put(record, at, Status::ADMIN_REVOKED.code());
                }
            }
            _ => {}
        }
        true
    }
}

fn parse(mut decoder: Decoder, count: u32) -> Call {
    let mut operations = Vec::new();
    let mut sequence = None;
    let mut write_stateid = None;
    for _ in 0..count {
        let opcode: Opcode = decoder.decode().unwrap();
        if opcode == Opcode::SEQUENCE {
            sequence = Some(decoder.decode().unwrap());
            continue;
        }
        operations.push(opcode);
        if opcode == Opcode::WRITE {
            write_stateid = Some(decoder.decode::<v4::Write>().unwrap().stateid);
        }
        macro_rules! skip {
            ($($operation:ident)*) => {$(
                if opcode == v4::$operation::OPCODE {
                    decoder.decode::<v4::$operation>().unwrap();
                }
            )*};
        }
        // These operations have arguments, and are not always the last of their call.
        skip!(PutFh Lookup GetAttr SetAttr Open Create Read);
    }
    Call {
        operations,
        sequence,
        write_stateid,
    }
}

fn put(record: &mut [u8], at: usize, word: u32) {
    record[at..][..4].copy_from_slice(&word.to_be_bytes());
}

/// The length of a SEQUENCE with its opcode.
const SEQUENCE_BYTES: usize = 36;
/// Offsets in a reply with an empty verifier and tag.
const STATUS_AT: usize = 24;
const COUNT_AT: usize = 32;
const TARGET_AT: usize = 72;
const FLAGS_AT: usize = 76;

//! Reads, through every layer, what two Linux kernels said to each other over Soft-RoCE.
//!
//! Each RPC message must decode to its last byte, and encode again to the bytes that Linux sent.

use std::collections::{BTreeSet, HashMap};
use std::net::{Ipv4Addr, SocketAddr};

use bytes::Bytes;
use flitfs_nfs::{Request, v3};
use flitfs_rpc::rdma::{Key, Segment, wire};
use flitfs_rpc::rpcrdma::{Body, ChunkLists, Header};
use flitfs_rpc::{CallHeader, ReplyHeader};
use flitfs_xdr::{Decode, Decoder, Encode, padding};
use pcap_file::pcap::PcapReader;

const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 3);
const PATH_MTU: usize = 4096;

#[derive(Default)]
struct Conversation {
    calls: Vec<Bytes>,
    replies: Vec<Bytes>,
    /// The client's memory, as far as RDMA Reads and Writes show it.
    memory: HashMap<(Key, u64), u8>,
    /// Where the data of each Read or Write packet belongs, by PSN. Only the server asks for
    /// either.
    targets: HashMap<u32, (Key, u64)>,
}

impl Conversation {
    fn read(capture: &[u8]) -> Self {
        let mut conversation = Self::default();
        let mut frames = PcapReader::new(capture).unwrap();
        while let Some(frame) = frames.next_packet() {
            let frame = frame.unwrap().into_data();
            let word = |at: usize| u16::from_be_bytes([frame[at], frame[at + 1]]);
            let ip = |at: usize| Ipv4Addr::from(*frame[at..].first_chunk::<4>().unwrap());
            if (word(12), frame[23], word(36)) == (0x0800, 17, 4791) {
                let source = SocketAddr::from((ip(26), word(34)));
                let datagram = &frame[42..34 + usize::from(word(38))];
                let packet = wire::parse(source, (ip(30), 4791).into(), datagram).unwrap();
                conversation.handle_packet(&packet, ip(26) == CLIENT);
            }
        }
        conversation
    }

    fn handle_packet(&mut self, packet: &wire::Packet, is_from_client: bool) {
        let payload = Bytes::copy_from_slice(packet.payload);
        if let Some(Segment { key, len, addr }) = packet.reth {
            let starts = (addr..addr + u64::from(len)).step_by(PATH_MTU);
            self.targets
                .extend((packet.psn..).zip(starts.map(|addr| (key, addr))));
        }
        match packet.opcode {
            0x04 if is_from_client => self.calls.push(payload),
            0x04 | 0x17 => self.replies.push(payload),
            0x06..=0x10 => {
                let (key, addr) = self.targets[&packet.psn];
                self.memory
                    .extend((addr..).map(|addr| (key, addr)).zip(payload));
            }
            opcode => assert!(matches!(opcode, 0x11 | 0x64)),
        }
    }

    fn gather<'a>(&self, segments: impl IntoIterator<Item = &'a Segment>) -> Bytes {
        let targets = |s: &'a Segment| (0..u64::from(s.len)).map(|at| (s.key, s.addr + at));
        segments
            .into_iter()
            .flat_map(targets)
            .map(|place| self.memory[&place])
            .collect()
    }

    /// A Call with its Read chunk put back. Linux sends one at most, and at the end.
    fn call(&self, send: &Bytes) -> Bytes {
        let (lists, inline) = parse_send(send);
        assert!(
            lists
                .reads
                .0
                .iter()
                .all(|read| read.position as usize == inline.len())
        );
        let chunk = self.gather(lists.reads.0.iter().map(|read| &read.segment));
        [&inline, &chunk, padding(chunk.len())].concat().into()
    }

    /// A Reply's stream, and the contents of its Write chunks.
    fn reply(&self, send: &Bytes) -> (Bytes, Vec<Bytes>) {
        let (lists, inline) = parse_send(send);
        let in_chunk = self.gather(lists.reply.iter().flat_map(|chunk| &chunk.0));
        let placed = lists.writes.0.iter().map(|chunk| self.gather(&chunk.0));
        ([inline, in_chunk].concat().into(), placed.collect())
    }
}

fn parse_send(send: &Bytes) -> (ChunkLists, Bytes) {
    let (header, inline) = Header::parse(send).unwrap();
    assert_eq!([header.to_message().reduced(), &inline].concat(), *send);
    let (Body::Message(lists) | Body::NoMessage(lists)) = header.body else {
        panic!("{header:?}");
    };
    (lists, inline)
}

/// Returns the lengths of the bulk items in the arguments and the results.
fn check<'a, R: Request + Decode<'a>>(
    mut call: Decoder<'a>,
    mut reply: Decoder<'a>,
    placed: bool,
) -> Vec<usize> {
    let sent = call.rest();
    let answered = reply.rest();
    let arguments = call.decode::<R>().unwrap().to_message();
    let results = reply.decode::<R::Results<'a>>().unwrap().to_message();
    let lengths = arguments
        .bulks()
        .chain(results.bulks())
        .map(|bulk| bulk.len())
        .collect();
    assert_eq!(arguments.into_bytes().unwrap(), sent);
    if placed {
        assert_eq!(results.reduced(), answered);
    } else {
        assert_eq!(results.into_bytes().unwrap(), answered);
    }
    lengths
}

#[test]
fn every_message_of_an_nfs3_session_is_read() {
    let conversation = Conversation::read(include_bytes!("nfs3-rxe.pcap"));
    let mut replies: HashMap<_, _> = conversation
        .replies
        .iter()
        .map(|send| (&send[..4], conversation.reply(send)))
        .collect();
    let mut seen = BTreeSet::new();
    for send in &conversation.calls {
        let call = conversation.call(send);
        let (reply, placed) = replies.remove(&send[..4]).unwrap();
        let mut call = Decoder::new(&call);
        let mut reply = Decoder::with_placed(&reply, &placed);
        let CallHeader { xid, procedure, .. } = CallHeader::decode(&mut call).unwrap().unwrap();
        assert_eq!(
            reply.decode(),
            Ok(ReplyHeader {
                xid,
                status: Ok(())
            })
        );
        // The capture also has NFSACL calls, which this test does not check.
        if procedure.program == 100_227 {
            continue;
        }
        macro_rules! check_as {
            ($($request:ident)*) => {
                match procedure.number {
                    $(v3::$request::NUMBER => check::<v3::$request>(call, reply, !placed.is_empty()),)*
                    number => panic!("procedure {number}"),
                }
            };
        }
        let lengths = check_as!(Null GetAttr SetAttr Lookup Access ReadLink Read Write Create MkDir Symlink
            Remove RmDir Rename ReadDir ReadDirPlus FsStat FsInfo PathConf Commit);
        seen.extend(lengths.into_iter().map(|len| (procedure.number, len)));
    }
    assert!(replies.is_empty());

    let read = v3::Read::NUMBER;
    let write = v3::Write::NUMBER;
    let mut expected = BTreeSet::from([5, 4001].map(|len| (v3::Symlink::NUMBER, len)));
    expected.extend([5, 4001].map(|len| (v3::ReadLink::NUMBER, len)));
    expected.extend(
        [5, 4097, 70_001]
            .iter()
            .flat_map(|&len| [(read, len), (write, len)]),
    );
    assert_eq!(seen, expected);
}

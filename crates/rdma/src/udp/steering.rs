//! Finding a datagram's connection without parsing it: in the kernel, which picks the socket of a
//! group, and in the few bytes that an ICMP error quotes.

use libc::{
    BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_IMM, BPF_IND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP,
    BPF_LD, BPF_MISC, BPF_MOD, BPF_RET, BPF_TAX, BPF_W, sock_filter,
};

use super::Framing;
use crate::ib::Qpn;
use crate::ib::cm::message;
use crate::ib::packet::BTH_BYTES;

/// Whom a packet of ours was for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Addressee {
    QueuePair(Qpn),
    /// The connection manager, with our communication ID if that was quoted.
    Management(Option<u32>),
}

impl Addressee {
    /// `None` if too little of the datagram is quoted.
    pub(super) fn of(framing: Framing, quoted: &[u8]) -> Option<Self> {
        let packet = match framing.bth_pointer() {
            Some(offset) => quoted.get(usize::from(*quoted.get(offset)?)..)?,
            None => quoted,
        };
        let word = |offset: usize| Some(u32::from_be_bytes(*packet.get(offset..)?.first_chunk()?));
        let offset = match *packet.first()? {
            TID_OPCODE_MIN.. => TID_DEST_QP_OFFSET,
            _ => DEST_QP_OFFSET,
        };
        Some(match Qpn::new(word(offset)?) {
            Qpn::MANAGEMENT => Self::Management(word(SENDER_ID_OFFSET)),
            qpn => Self::QueuePair(qpn),
        })
    }
}

/// A classic BPF program over the UDP payload: the destination queue pair, modulo `count`.
///
/// A management datagram is steered by the receiver's communication ID, which ends in its queue
/// pair number, or by the sender's ID while the receiver's is still 0.
pub(super) fn program(framing: Framing, count: u32) -> [sock_filter; 15] {
    let op = |code: u32, k, jf| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let load = |size, offset| op(BPF_LD | size | BPF_IND, offset as u32, 0);
    let skip_unless = |test, value, count| op(BPF_JMP | test, value, count);
    [
        match framing.bth_pointer() {
            Some(offset) => op(BPF_LD | BPF_B | BPF_ABS, offset as u32, 0),
            None => op(BPF_LD | BPF_IMM, 0, 0),
        },
        op(BPF_MISC | BPF_TAX, 0, 0),
        load(BPF_B, 0),
        skip_unless(BPF_JGE, TID_OPCODE_MIN.into(), 2),
        load(BPF_W, TID_DEST_QP_OFFSET),
        op(BPF_JMP | BPF_JA, 6, 0),
        load(BPF_W, DEST_QP_OFFSET),
        op(BPF_ALU | BPF_AND, Qpn::MASK, 0),
        skip_unless(BPF_JEQ, Qpn::MANAGEMENT.value(), 3),
        load(BPF_W, SENDER_ID_OFFSET + 4),
        skip_unless(BPF_JEQ, 0, 1),
        load(BPF_W, SENDER_ID_OFFSET),
        op(BPF_ALU | BPF_AND, Qpn::MASK, 0),
        op(BPF_ALU | BPF_MOD, count, 0),
        op(BPF_RET | BPF_A, 0, 0),
    ]
}

// All offsets are from the start of the BTH.
/// The word that ends in the destination queue pair.
const DEST_QP_OFFSET: usize = 4;
/// In TID RDMA that word names a receive context, and the queue pair ends the TID header.
const TID_DEST_QP_OFFSET: usize = BTH_BYTES + 32;
const TID_OPCODE_MIN: u8 = 0xE0;
/// The sender's communication ID in a management datagram: after BTH, DETH and MAD header.
const SENDER_ID_OFFSET: usize = BTH_BYTES + 8 + message::HEADER_BYTES;

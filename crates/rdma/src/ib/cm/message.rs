//! Connection management messages: 256-byte management datagrams (MADs), with the IP addressing
//! that the RDMA connection manager puts at the start of a REQ's private data.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::Bytes;

use crate::error::RejectReason;
use crate::ib::packet::{DEFAULT_PARTITION, Operation, Packet, Service};
use crate::ib::{Mtu, Psn, Qpn};
use crate::random;

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct CmMessage {
    pub(crate) transaction: u64,
    /// The sender's communication ID.
    pub(crate) sender: u32,
    /// The receiver's communication ID; 0 while the sender does not know it.
    pub(crate) receiver: u32,
    pub(crate) body: CmBody,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) enum CmBody {
    /// REQ.
    Request(ConnectionParams, Route),
    /// MRA: the answer will take a while.
    MessageReceiptAck,
    /// REJ.
    Reject(Rejected, RejectReason),
    /// REP.
    Reply(ConnectionParams),
    /// RTU.
    ReadyToUse,
    /// DREQ, with the receiver's queue pair. We put the sender's GUID in its private data.
    DisconnectRequest(Qpn, Guid),
    /// DREP.
    DisconnectReply,
}

/// What a REJ refuses.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Rejected {
    Request,
    Reply,
    /// The sender's own request. Lacking the receiver's ID, it names the connection by its GUID.
    Attempt(Guid),
}

/// The parameters that each end announces, in REQ or REP.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct ConnectionParams {
    pub(crate) guid: Guid,
    pub(crate) qpn: Qpn,
    /// The PSN that the sender expects to receive first.
    pub(crate) psn: Psn,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    /// How often the receiver of this message may retry after an RNR NAK.
    pub(crate) rnr_retry: u8,
    pub(crate) private_data: Vec<u8>,
}

/// What a REQ asks to be connected to, and how.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Route {
    /// As claimed by the sender.
    pub(crate) source: SocketAddr,
    pub(crate) destination: IpAddr,
    /// None if the service is outside the TCP port space.
    pub(crate) port: Option<u16>,
    pub(crate) mtu: Option<Mtu>,
    /// None if it is neither RC nor UC.
    pub(crate) service: Option<Service>,
}

/// A channel adapter's EUI-64.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Guid(pub(crate) u64);

impl Guid {
    /// Locally administered, and not derived from a MAC address, which would put FF FE in the
    /// middle.
    const FLITFS_PREFIX: u64 = u32::from_be_bytes(*b"flit") as u64;

    pub(crate) fn random() -> Self {
        Self(Self::FLITFS_PREFIX << 32 | u64::from(random::u32()))
    }

    /// This is how two flitfs ends recognise each other.
    pub(crate) fn is_flitfs(self) -> bool {
        self.0 >> 32 == Self::FLITFS_PREFIX
    }
}

impl CmMessage {
    /// The answer to this message from an end that has no connection for it.
    pub(crate) fn answer(&self, body: CmBody) -> Self {
        Self {
            transaction: self.transaction,
            sender: self.receiver,
            receiver: self.sender,
            body,
        }
    }

    pub(crate) fn is_from_flitfs(&self) -> bool {
        match &self.body {
            CmBody::Request(params, _) | CmBody::Reply(params) => params.guid.is_flitfs(),
            CmBody::DisconnectRequest(_, guid) => guid.is_flitfs(),
            _ => false,
        }
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, data) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let data = MadData(data.try_into().ok()?);
        if header[..4] != CM_SEND {
            return None;
        }
        let body = match u16::from_be_bytes([header[16], header[17]]) {
            REQ => data.request(),
            MRA => CmBody::MessageReceiptAck,
            REJ => data.reject(),
            REP => CmBody::Reply(data.reply()),
            RTU => CmBody::ReadyToUse,
            DREQ => CmBody::DisconnectRequest(Qpn::new(data.u32(8) >> 8), Guid(data.u64(12))),
            DREP => CmBody::DisconnectReply,
            _ => return None,
        };
        let transaction = u64::from_be_bytes(*header[8..].first_chunk()?);
        let receiver = if let CmBody::Request(..) = body {
            0
        } else {
            data.u32(4)
        };
        Some(Self {
            transaction,
            sender: data.u32(0),
            receiver,
            body,
        })
    }

    pub(crate) fn packet(&self) -> Packet<Bytes> {
        let mut data = MadData([0; DATA_BYTES]);
        data.put(0, self.sender.to_be_bytes());
        data.put(4, self.receiver.to_be_bytes());
        let attribute = match &self.body {
            CmBody::Request(params, route) => data.put_request(params, route),
            CmBody::MessageReceiptAck => MRA,
            CmBody::Reject(rejected, reason) => data.put_reject(*rejected, *reason),
            CmBody::Reply(params) => data.put_reply(params),
            CmBody::ReadyToUse => RTU,
            CmBody::DisconnectRequest(qpn, guid) => {
                data.put(8, (qpn.value() << 8).to_be_bytes());
                data.put(12, guid.0.to_be_bytes());
                DREQ
            }
            CmBody::DisconnectReply => DREP,
        };
        let mut mad = [0; HEADER_BYTES + DATA_BYTES];
        mad[..4].copy_from_slice(&CM_SEND);
        mad[8..16].copy_from_slice(&self.transaction.to_be_bytes());
        mad[16..18].copy_from_slice(&attribute.to_be_bytes());
        mad[HEADER_BYTES..].copy_from_slice(&data.0);
        let payload = Bytes::copy_from_slice(&mad);
        Packet::new(
            Qpn::MANAGEMENT,
            Psn::default(),
            Operation::Management,
            payload,
        )
    }
}

/// What follows the MAD header. Offsets are the specification's.
struct MadData([u8; DATA_BYTES]);

impl MadData {
    fn request(&self) -> CmBody {
        let params = ConnectionParams {
            guid: Guid(self.u64(16)),
            qpn: Qpn::new(self.u32(32) >> 8),
            psn: Psn::new(self.u32(44) >> 8),
            responder_resources: self.0[35],
            initiator_depth: self.0[39],
            rnr_retry: self.0[50] & 7,
            private_data: self.0[DATA_BYTES - REQUEST_PRIVATE_BYTES..].to_vec(),
        };
        let address = |offset| match self.0[141] >> 4 {
            4 => IpAddr::from(Ipv4Addr::from(self.u32(offset + 12))),
            _ => IpAddr::from(self.get::<16>(offset)),
        };
        let route = Route {
            source: SocketAddr::new(address(144), u16::from_be_bytes(self.get(142))),
            destination: address(160),
            port: u16::try_from(self.u64(8) ^ TCP_PORT_SPACE).ok(),
            mtu: Mtu::from_code(self.0[50] >> 4),
            service: match self.0[43] >> 1 & 3 {
                0 => Some(Service::Reliable),
                1 => Some(Service::Unreliable),
                _ => None,
            },
        };
        CmBody::Request(params, route)
    }

    fn put_request(&mut self, params: &ConnectionParams, route: &Route) -> u16 {
        let service = route
            .port
            .map_or(0, |port| TCP_PORT_SPACE | u64::from(port));
        self.put(8, service.to_be_bytes());
        self.put(16, params.guid.0.to_be_bytes());
        self.put(32, (params.qpn.value() << 8).to_be_bytes());
        self.put(44, (params.psn.value() << 8).to_be_bytes());
        self.put(48, DEFAULT_PARTITION.to_be_bytes());
        self.0[35] = params.responder_resources;
        self.0[39] = params.initiator_depth;
        self.0[43] = CM_TIMEOUT << 3 | u8::from(route.service == Some(Service::Unreliable)) << 1;
        self.0[47] = CM_TIMEOUT << 3 | RETRY_COUNT;
        self.0[50] = route.mtu.map_or(0, Mtu::code) << 4 | params.rnr_retry;
        self.0[51] = CM_RETRIES << 4;

        // The primary path: routed, so both LIDs are permissive.
        self.put(52, [0xFF; 4]);
        self.0[93] = HOP_LIMIT;
        self.0[95] = ACK_TIMEOUT << 3;
        for (gid_offset, offset, address) in
            [(56, 144, route.source.ip()), (72, 160, route.destination)]
        {
            let (gid, address): (Ipv6Addr, _) = match address {
                IpAddr::V4(v4) => (v4.to_ipv6_mapped(), v4.to_ipv6_compatible()),
                IpAddr::V6(v6) => (v6, v6),
            };
            self.put(gid_offset, gid.octets());
            self.put(offset, address.octets());
        }
        self.0[141] = if route.destination.is_ipv4() {
            4 << 4
        } else {
            6 << 4
        };
        self.put(142, route.source.port().to_be_bytes());
        self.put(DATA_BYTES - REQUEST_PRIVATE_BYTES, &params.private_data);
        REQ
    }

    fn reply(&self) -> ConnectionParams {
        ConnectionParams {
            guid: Guid(self.u64(28)),
            qpn: Qpn::new(self.u32(12) >> 8),
            psn: Psn::new(self.u32(20) >> 8),
            responder_resources: self.0[24],
            initiator_depth: self.0[25],
            rnr_retry: self.0[27] >> 5,
            private_data: self.0[DATA_BYTES - REPLY_PRIVATE_BYTES..].to_vec(),
        }
    }

    fn put_reply(&mut self, params: &ConnectionParams) -> u16 {
        self.put(12, (params.qpn.value() << 8).to_be_bytes());
        self.put(20, (params.psn.value() << 8).to_be_bytes());
        self.0[24] = params.responder_resources;
        self.0[25] = params.initiator_depth;
        self.0[26] = ACK_DELAY << 3;
        self.0[27] = params.rnr_retry << 5;
        self.put(28, params.guid.0.to_be_bytes());
        self.put(DATA_BYTES - REPLY_PRIVATE_BYTES, &params.private_data);
        REP
    }

    fn reject(&self) -> CmBody {
        let rejected = match self.0[8] >> 6 {
            0 => Rejected::Request,
            1 => Rejected::Reply,
            _ => Rejected::Attempt(Guid(self.u64(12))),
        };
        CmBody::Reject(rejected, RejectReason(u16::from_be_bytes(self.get(10))))
    }

    fn put_reject(&mut self, rejected: Rejected, reason: RejectReason) -> u16 {
        match rejected {
            Rejected::Request => {}
            Rejected::Reply => self.0[8] = 1 << 6,
            Rejected::Attempt(guid) => {
                self.put(8, [2 << 6, (size_of::<Guid>() as u8) << 1]);
                self.put(12, guid.0.to_be_bytes());
            }
        }
        self.put(10, reason.0.to_be_bytes());
        REJ
    }

    fn get<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }

    fn u32(&self, offset: usize) -> u32 {
        u32::from_be_bytes(self.get(offset))
    }

    fn u64(&self, offset: usize) -> u64 {
        u64::from_be_bytes(self.get(offset))
    }

    fn put(&mut self, offset: usize, bytes: impl AsRef<[u8]>) {
        self.0[offset..][..bytes.as_ref().len()].copy_from_slice(bytes.as_ref());
    }
}

pub(crate) const REQUEST_PRIVATE_BYTES: usize = 56;
pub(crate) const REPLY_PRIVATE_BYTES: usize = 196;
/// The sender's communication ID starts here, and the receiver's follows it.
pub(crate) const HEADER_BYTES: usize = 24;
const DATA_BYTES: usize = 232;

/// Base version, management class, class version and method.
const CM_SEND: [u8; 4] = [1, 0x07, 2, 0x03];
const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;
const TCP_PORT_SPACE: u64 = 0x0106_0000;

// These set a standard peer's timers. A time code t stands for 4.096 µs × 2^t.
/// 537 ms. Linux ignores a repeated REQ, so only this timer makes up for a lost REP.
const CM_TIMEOUT: u8 = 17;
const CM_RETRIES: u8 = 15;
/// 268 ms: what a loss at the end of a Read response costs.
const ACK_TIMEOUT: u8 = 16;
/// 134 ms: an event loop can be that late with an ACK.
const ACK_DELAY: u8 = 15;
const RETRY_COUNT: u8 = 7;
const HOP_LIMIT: u8 = 64;

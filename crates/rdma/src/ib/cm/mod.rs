//! Connection management: the life of one queue pair, from REQ to DREP.
//!
//! ```text
//! connect ─► AwaitReply ──REP──────────────────► Established ─close─► AwaitDrain
//! REQ ─────► AwaitAccept ─accept─► AwaitReady ─RTU─┘     │                │
//!                                              error     ▼                ▼
//!                                 Closed ◄──DREP── AwaitDisconnectReply ◄─┘
//! ```
//!
//! The [timers] limit how long a state awaits the peer, and probe an idle connection.

pub(crate) mod message;
mod out_of_band;
#[cfg(test)]
mod tests;
mod timers;

use std::time::{Duration, Instant};

use bytes::Bytes;
use flitfs_runtime::Pool;

use self::message::{CmBody, CmMessage, ConnectionParams, Guid, Rejected, Route};
use self::timers::Retry;
use super::packet::{Format, Packet, Service};
use super::qp::QueuePair;
use super::rc::Attributes;
use super::tid::TidPool;
use super::{Mtu, Psn, Qpn};
use crate::config::Config;
use crate::error::{Error, RejectReason, Status};
use crate::random;
use crate::work::Completion;

/// A queue pair under connection management.
pub(crate) struct CmConnection {
    state: CmState,
    pub(crate) qp: QueuePair,
    config: Config,
    pool: Pool,
    mtu: Mtu,
    format: Format,
    /// On Omni-Path, the TID RDMA resources that we share with the other connections of our port.
    tids: Option<TidPool>,
    /// Our communication ID. Its low 24 bits are our queue pair number.
    id: u32,
    peer_id: u32,
    transaction: u64,
    params: ConnectionParams,
    peer_params: Option<ConnectionParams>,
    /// The management message that is waiting to be sent.
    outgoing: Option<CmMessage>,
    retry: Option<Retry>,
    /// When the peer was last heard from, or probed.
    quiet_since: Instant,
    /// When a packet with a payload last went either way.
    idle_since: Instant,
    close_reason: Option<CloseReason>,
    is_out_of_band: bool,
}

/// Each `Await` state is named for what must happen next. See the module's diagram.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum CmState {
    AwaitReply,
    AwaitAccept,
    AwaitReady,
    Established,
    AwaitDrain { until: Instant },
    AwaitDisconnectReply,
    Closed,
}

/// Why a connection ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum CloseReason {
    Unanswered(Duration),
    Rejected(RejectReason),
    Disconnected,
    Failed(Status),
    /// The link under the connection failed. Its owner knows the cause.
    LinkError,
}

impl CmConnection {
    /// A connection that has sent nothing yet. Follow with `connect` or `handle_request`.
    pub(crate) fn new(qpn: Qpn, mtu: Mtu, config: &Config, pool: Pool, now: Instant) -> Self {
        let params = ConnectionParams {
            guid: Guid::random(),
            qpn,
            psn: Psn::new(random::u32()),
            responder_resources: READ_DEPTH,
            initiator_depth: READ_DEPTH,
            rnr_retry: config.rnr_retry.min(7),
            private_data: Vec::new(),
        };
        Self {
            state: CmState::AwaitAccept,
            // Replaced when the peer's parameters are known; nothing reaches it until then.
            qp: QueuePair::new(
                Service::of(config),
                attributes(&params, &params, mtu, config),
                pool.clone(),
            ),
            config: config.clone(),
            pool,
            mtu,
            format: Format::Roce,
            tids: None,
            id: random::u32() & !Qpn::MASK | qpn.value(),
            peer_id: 0,
            transaction: new_transaction(),
            params,
            peer_params: None,
            outgoing: None,
            retry: None,
            quiet_since: now,
            idle_since: now,
            close_reason: None,
            is_out_of_band: false,
        }
    }

    /// Sets the link's packet format. Call this before the peer's REQ or REP is handled.
    pub(crate) fn set_format(&mut self, format: Format) {
        self.format = format;
    }

    /// With a pool, a reliable connection negotiates TID RDMA. Call this before the peer's REQ or
    /// REP is handled.
    pub(crate) fn set_tid_pool(&mut self, tids: Option<TidPool>) {
        self.tids = tids;
    }

    pub(crate) fn connect(
        &mut self,
        route: Route,
        private_data: &[u8],
        now: Instant,
    ) -> Result<(), Error> {
        self.set_private_data(private_data, message::REQUEST_PRIVATE_BYTES)?;
        self.state = CmState::AwaitReply;
        self.queue_with_retries(
            CmBody::Request(self.params.clone(), route),
            self.config.connect_timeout,
            now,
        );
        Ok(())
    }

    /// Handles the REQ `message`, which holds `params`.
    pub(crate) fn handle_request(&mut self, message: &CmMessage, params: &ConnectionParams) {
        self.params.responder_resources = params.initiator_depth.min(RESPONDER_RESOURCES_MAX);
        self.params.initiator_depth = params.responder_resources.min(READ_DEPTH);
        self.transaction = message.transaction;
        self.set_peer(message, params);
    }

    /// Answers the REQ. If the peer has given up meanwhile, the first completion says so.
    pub(crate) fn accept(&mut self, private_data: &[u8], now: Instant) -> Result<(), Error> {
        self.set_private_data(private_data, message::REPLY_PRIVATE_BYTES)?;
        if self.state == CmState::AwaitAccept {
            self.state = CmState::AwaitReady;
            self.queue_with_retries(
                CmBody::Reply(self.params.clone()),
                self.config.connect_timeout,
                now,
            );
        }
        Ok(())
    }

    /// Starts an orderly end, which takes a bounded time.
    pub(crate) fn close(&mut self, now: Instant) {
        match self.state {
            CmState::AwaitReady | CmState::Established => {
                self.state = CmState::AwaitDrain {
                    until: now + DRAIN_TIME,
                };
                self.retry = None;
                self.disconnect_if_finished(now);
            }
            CmState::AwaitReply | CmState::AwaitAccept => self.abandon(CloseReason::Disconnected),
            _ => {}
        }
    }

    /// Ends at once, and tells the peer with one REJ or DREQ that is not repeated.
    pub(crate) fn abandon(&mut self, close_reason: CloseReason) {
        match self.state {
            CmState::AwaitReply => {
                self.queue_message(CmBody::Reject(
                    Rejected::Attempt(self.params.guid),
                    RejectReason::TIMEOUT,
                ));
            }
            CmState::AwaitAccept => {
                self.queue_message(CmBody::Reject(Rejected::Request, RejectReason::REFUSED))
            }
            CmState::AwaitDisconnectReply | CmState::Closed => {}
            _ => {
                self.transaction = new_transaction();
                self.queue_message(self.disconnect_request());
            }
        }
        self.finish(close_reason);
    }

    /// Refuses a request that has not been accepted.
    pub(crate) fn reject(&mut self, reason: RejectReason) {
        if self.state == CmState::AwaitAccept {
            self.queue_message(CmBody::Reject(Rejected::Request, reason));
            self.finish(CloseReason::Disconnected);
        }
    }

    /// Ends at once, without telling the peer.
    pub(crate) fn finish(&mut self, close_reason: CloseReason) {
        self.close_reason.get_or_insert(close_reason);
        self.state = CmState::Closed;
        self.retry = None;
        self.qp.flush();
    }

    /// Whether `message` belongs to this connection.
    pub(crate) fn owns(&self, message: &CmMessage) -> bool {
        match (message.receiver, &self.peer_params) {
            _ if self.is_out_of_band => false,
            (receiver, None) => receiver == self.id,
            (receiver, Some(_)) => {
                (receiver == 0 || receiver == self.id) && message.sender == self.peer_id
            }
        }
    }

    pub(crate) fn handle_message(&mut self, message: &CmMessage, now: Instant) {
        match (&message.body, self.state) {
            (CmBody::Request(..), CmState::AwaitReady) => {
                self.queue_message(CmBody::Reply(self.params.clone()))
            }
            (CmBody::Reply(params), CmState::AwaitReply) => {
                self.set_peer(message, params);
                self.establish(now);
                self.queue_message(CmBody::ReadyToUse);
            }
            (CmBody::Reply(_), CmState::Established) => self.queue_message(CmBody::ReadyToUse),
            (CmBody::ReadyToUse, CmState::AwaitReady) => self.establish(now),
            (CmBody::Reject(_, reason), _) => self.finish(CloseReason::Rejected(*reason)),
            (CmBody::DisconnectRequest(qpn, _), _) if *qpn == self.params.qpn => {
                self.finish(CloseReason::Disconnected);
                self.outgoing = Some(message.answer(CmBody::DisconnectReply));
            }
            (CmBody::DisconnectReply, CmState::AwaitDisconnectReply) => {
                self.finish(CloseReason::Disconnected)
            }
            _ => {}
        }
    }

    pub(crate) fn handle_packet(&mut self, packet: &Packet<&[u8]>, now: Instant) {
        match self.state {
            // A data packet proves that the REP arrived, so it stands in for the RTU.
            CmState::AwaitReady => self.establish(now),
            CmState::Established | CmState::AwaitDrain { .. } => self.quiet_since = now,
            _ => return,
        }
        if !packet.payload.is_empty() {
            self.idle_since = now;
        }
        self.qp.handle_packet(packet, now);
        self.disconnect_if_finished(now);
    }

    /// The next management message. Call this once `poll_transmit` returns `None`, so that a DREQ
    /// follows the last acknowledgement.
    pub(crate) fn poll_message(&mut self, now: Instant) -> Option<CmMessage> {
        self.disconnect_if_finished(now);
        self.outgoing.take().filter(|_| !self.is_out_of_band)
    }

    pub(crate) fn poll_transmit(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        let awaits_peer = self.is_connecting()
            || matches!(
                self.outgoing,
                Some(CmMessage {
                    body: CmBody::ReadyToUse,
                    ..
                })
            );
        if awaits_peer {
            return None;
        }
        let packet = self.qp.poll_transmit(now)?;
        if !packet.payload.is_empty() {
            self.idle_since = now;
        }
        Some(packet)
    }

    /// The next successful completion, and after the last of those, why the connection ended.
    pub(crate) fn poll_completion(&mut self) -> Option<Result<Completion, CloseReason>> {
        self.qp
            .poll_completion()
            .map(Ok)
            .or(self.close_reason.map(Err))
    }

    pub(crate) fn state(&self) -> CmState {
        self.state
    }

    pub(crate) fn is_connecting(&self) -> bool {
        matches!(
            self.state,
            CmState::AwaitReply | CmState::AwaitAccept | CmState::AwaitReady
        )
    }

    pub(crate) fn close_reason(&self) -> Option<CloseReason> {
        self.close_reason
    }

    pub(crate) fn id(&self) -> u32 {
        self.id
    }

    pub(crate) fn mtu(&self) -> Mtu {
        self.mtu
    }

    pub(crate) fn peer_params(&self) -> Option<&ConnectionParams> {
        self.peer_params.as_ref()
    }

    fn set_private_data(&mut self, data: &[u8], max: usize) -> Result<(), Error> {
        if data.len() > max {
            return Err(Error::PrivateDataTooLong {
                len: data.len(),
                max,
            });
        }
        self.params.private_data = data.to_vec();
        Ok(())
    }

    fn set_peer(&mut self, message: &CmMessage, params: &ConnectionParams) {
        let mut attributes = attributes(&self.params, params, self.mtu, &self.config);
        if self.format != Format::Roce {
            attributes.send_psn = attributes.send_psn.widened();
            attributes.receive_psn = attributes.receive_psn.widened();
        }
        self.qp = QueuePair::new(Service::of(&self.config), attributes, self.pool.clone());
        if let (QueuePair::Reliable(qp), Some(tids)) = (&mut self.qp, &self.tids) {
            qp.enable_opfn(tids, self.params.qpn, self.format == Format::Opa9B);
        }
        self.peer_id = message.sender;
        self.peer_params = Some(params.clone());
    }

    fn establish(&mut self, now: Instant) {
        self.state = CmState::Established;
        self.retry = None;
        self.quiet_since = now;
        self.idle_since = now;
    }

    /// Disconnects if the queue pair has failed, or has finished its last work.
    fn disconnect_if_finished(&mut self, now: Instant) {
        let close_reason = match (self.state, self.qp.error()) {
            (CmState::AwaitDisconnectReply | CmState::Closed, _) => return,
            (_, Some(status)) => CloseReason::Failed(status),
            (CmState::AwaitDrain { until }, _) if until <= now || self.qp.is_drained() => {
                CloseReason::Disconnected
            }
            _ => return,
        };
        self.finish(close_reason);
        if !self.is_out_of_band {
            self.state = CmState::AwaitDisconnectReply;
            self.transaction = new_transaction();
            self.queue_with_retries(self.disconnect_request(), DISCONNECT_TIME, now);
        }
    }

    fn disconnect_request(&self) -> CmBody {
        let peer_qp = self.peer_params.as_ref().map(|params| params.qpn);
        CmBody::DisconnectRequest(peer_qp.unwrap_or_default(), self.params.guid)
    }

    fn queue_message(&mut self, body: CmBody) {
        self.outgoing = Some(CmMessage {
            transaction: self.transaction,
            sender: self.id,
            receiver: self.peer_id,
            body,
        });
    }
}

fn attributes(
    ours: &ConnectionParams,
    theirs: &ConnectionParams,
    mtu: Mtu,
    config: &Config,
) -> Attributes {
    Attributes {
        peer_qp: theirs.qpn,
        mtu,
        send_psn: theirs.psn,
        receive_psn: ours.psn,
        initiator_depth: ours.initiator_depth.min(theirs.responder_resources),
        responder_resources: ours.responder_resources,
        rnr_retry: theirs.rnr_retry,
        peer_timeout: config.peer_timeout,
        receive_bytes: config.receive_bytes,
        receive_depth: config.receive_depth,
        credits_are_window: theirs.guid.is_flitfs(),
        paces_responses: !theirs.guid.is_flitfs(),
    }
}

fn new_transaction() -> u64 {
    random::u32().into()
}

/// Both depths are powers of two, because Soft-RoCE rounds a depth up to a power of two.
pub(crate) const READ_DEPTH: u8 = 16;
const RESPONDER_RESOURCES_MAX: u8 = 128;

const DRAIN_TIME: Duration = Duration::from_secs(1);
const DISCONNECT_TIME: Duration = Duration::from_millis(250);

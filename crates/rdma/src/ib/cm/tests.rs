use super::*;
use crate::ib::packet::{Operation, Position};
use crate::ib::simulation::{Node, Simulation};
use crate::work::Work;

/// Does for one connection what an endpoint does, and accepts at once.
impl Node for CmConnection {
    fn transmit(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        self.poll_transmit(now)
            .or_else(|| self.poll_message(now).map(|message| message.packet()))
    }

    fn receive(&mut self, packet: &Packet<&[u8]>, now: Instant) {
        if packet.operation != Operation::Management {
            return self.handle_packet(packet, now);
        }
        let message = CmMessage::parse(packet.payload).unwrap();
        if self.owns(&message) {
            self.handle_message(&message, now);
        } else if let CmBody::Request(params, _) = &message.body {
            self.handle_request(&message, params);
            self.accept(b"from server", now).unwrap();
        }
    }

    fn expire(&mut self, now: Instant) {
        self.handle_timeout(now);
    }

    fn deadline(&self) -> Option<Instant> {
        self.poll_timeout()
    }
}

const SECOND: Duration = Duration::from_secs(1);

fn route(source: &str, destination: &str) -> Route {
    let source = source.parse().unwrap();
    let destination = destination.parse().unwrap();
    Route {
        source,
        destination,
        port: Some(20049),
        mtu: Some(Mtu::MAX),
        service: Some(Service::Reliable),
    }
}

fn connecting(seed: u64) -> Simulation<CmConnection> {
    let now = Instant::now();
    let end = |qpn| {
        CmConnection::new(
            Qpn::new(qpn),
            Mtu::MAX,
            &Config::default(),
            Pool::default(),
            now,
        )
    };
    let mut link = Simulation::new([end(2), end(3)], seed, now);
    link.nodes[0]
        .connect(route("10.0.0.1:5", "10.0.0.2"), b"from client", now)
        .unwrap();
    link
}

fn states(link: &Simulation<CmConnection>) -> [CmState; 2] {
    link.nodes.each_ref().map(CmConnection::state)
}

fn send(end: &mut CmConnection) {
    end.qp.post(Work::Send {
        id: 1,
        data: "hello".into(),
        invalidate: None,
    });
}

#[test]
fn every_message_survives_encoding() {
    let params = |len| ConnectionParams {
        guid: Guid::random(),
        qpn: Qpn::new(0xAB_CDEF),
        psn: Psn::new(0x12_3456),
        responder_resources: 16,
        initiator_depth: 8,
        rnr_retry: 5,
        private_data: vec![9; len],
    };
    for body in [
        CmBody::Request(params(56), route("10.0.0.1:5", "10.0.0.2")),
        CmBody::Request(params(56), route("[fd00::1]:5", "fd00::2")),
        CmBody::MessageReceiptAck,
        CmBody::Reject(Rejected::Request, RejectReason::NO_LISTENER),
        CmBody::Reject(Rejected::Reply, RejectReason::STALE),
        CmBody::Reject(Rejected::Attempt(Guid(7)), RejectReason::TIMEOUT),
        CmBody::Reply(params(196)),
        CmBody::ReadyToUse,
        CmBody::DisconnectRequest(Qpn::new(4), Guid(7)),
        CmBody::DisconnectReply,
    ] {
        let receiver = if let CmBody::Request(..) = body { 0 } else { 3 };
        let message = CmMessage {
            transaction: 1 << 40,
            sender: 2,
            receiver,
            body,
        };
        let mad = message.packet().payload;
        assert_eq!(CmMessage::parse(&mad[..255]), None);
        assert_eq!(CmMessage::parse(&mad), Some(message));
    }
}

#[test]
fn connects_carries_a_message_and_closes_despite_loss() {
    for seed in 0..200 {
        let mut link = connecting(seed);
        link.fault_rate = 0.1;
        link.run(3 * SECOND);
        assert_eq!(states(&link), [CmState::Established; 2], "seed {seed}");
        assert!(
            link.nodes[0]
                .peer_params()
                .unwrap()
                .private_data
                .starts_with(b"from server\0")
        );
        assert!(
            link.nodes[1]
                .peer_params()
                .unwrap()
                .private_data
                .starts_with(b"from client\0")
        );

        let closer = seed as usize % 2;
        let other = 1 - seed as usize % 2;
        send(&mut link.nodes[closer]);
        link.nodes[closer].close(link.now);
        link.run(20 * SECOND);
        assert_eq!(states(&link), [CmState::Closed; 2], "seed {seed}");
        assert!(matches!(
            link.nodes[other].poll_completion(),
            Some(Ok(Completion::Received { .. }))
        ));
        assert!(matches!(link.nodes[other].poll_completion(), Some(Err(_))));
    }
}

#[test]
fn data_establishes_a_connection_whose_rtu_was_lost() {
    let mut link = connecting(0);
    link.lose = Box::new(|from, count| (from, count) == (0, 1));
    link.run(Duration::from_millis(1));
    assert_eq!(states(&link), [CmState::Established, CmState::AwaitReady]);
    send(&mut link.nodes[0]);
    link.run(Duration::from_millis(1));
    assert_eq!(states(&link), [CmState::Established; 2]);
}

#[test]
fn neither_end_stays_half_open() {
    let mut link = connecting(0);
    link.lose = Box::new(|from, count| (from, count) != (0, 0));
    link.run(4 * SECOND);
    assert_eq!(states(&link), [CmState::AwaitReply, CmState::AwaitReady]);
    link.run(2 * SECOND);
    for end in &link.nodes {
        assert_eq!(
            (end.close_reason(), end.poll_timeout()),
            (Some(CloseReason::Unanswered(5 * SECOND)), None)
        );
    }
}

#[test]
fn an_idle_connection_is_nearly_silent_yet_notices_that_the_peer_is_gone() {
    let mut link = connecting(0);
    link.run(600 * SECOND);
    assert_eq!(states(&link), [CmState::Established; 2]);
    assert!(link.sent[0].len() < 30, "{} packets", link.sent[0].len());
    assert!(
        link.nodes
            .iter_mut()
            .all(|end| end.poll_completion().is_none())
    );

    link.lose = Box::new(|_, _| true);
    link.run(77 * SECOND);
    for end in &link.nodes {
        assert_eq!(
            (end.state(), end.close_reason()),
            (
                CmState::Closed,
                Some(CloseReason::Failed(Status::RetryExceeded))
            )
        );
    }
}

#[test]
fn traffic_after_a_long_idle_time_resets_the_keep_alive_interval() {
    let mut link = connecting(0);
    link.run(600 * SECOND);
    send(&mut link.nodes[0]);
    link.run(SECOND);
    link.lose = Box::new(|_, _| true);
    link.run(18 * SECOND);
    assert_eq!(states(&link), [CmState::Closed; 2]);
}

#[test]
fn a_peer_that_stops_in_mid_message_is_dropped_although_it_answers_probes() {
    let mut link = connecting(0);
    link.run(SECOND);
    // End 0 knows nothing of this packet, so it never follows it up.
    let server = &mut link.nodes[1];
    let payload = vec![0; Mtu::MAX.bytes()];
    let first = Packet::new(
        server.params.qpn,
        server.params.psn,
        Operation::Send(Position::First, None),
        &payload[..],
    );
    server.handle_packet(&first, link.now);
    link.run(29 * SECOND);
    assert_eq!(states(&link), [CmState::Established; 2]);
    link.run(2 * SECOND);
    assert_eq!(states(&link), [CmState::Closed; 2]);
}

#[test]
fn both_ends_may_close_at_once() {
    let mut link = connecting(0);
    link.run(SECOND);
    link.nodes.iter_mut().for_each(|end| end.close(link.now));
    link.run(Duration::from_millis(1));
    assert_eq!(states(&link), [CmState::Closed; 2]);
}

#[test]
fn a_message_with_other_ids_belongs_to_another_connection() {
    let mut link = connecting(0);
    link.run(SECOND);
    let sender = link.nodes[0].id();
    let receiver = link.nodes[1].id();
    let message = |sender, receiver| CmMessage {
        transaction: 0,
        sender,
        receiver,
        body: CmBody::ReadyToUse,
    };
    assert!(link.nodes[1].owns(&message(sender, receiver)));
    assert!(!link.nodes[1].owns(&message(sender ^ 1 << 31, receiver)));
    assert!(!link.nodes[1].owns(&message(sender, receiver ^ 1 << 31)));
}

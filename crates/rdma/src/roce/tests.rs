//! Two Linux kernels talking NFSv3 over Soft-RoCE.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use crate::addr::Path;
use crate::ib::cm::message::{CmBody, CmMessage};
use crate::ib::packet::{Operation, Packet, Service};
use crate::ib::{Mtu, Qpn};
use crate::pcap::ethernet_frames;
use crate::roce::wire::{self, WireError};
use crate::roce::{self, icrc};

/// The path, IP identification and UDP payload of each RoCE packet.
fn datagrams() -> Vec<(Path, u16, &'static [u8])> {
    let mut datagrams = Vec::new();
    for ethernet in ethernet_frames(include_bytes!("../../../../tests/captures/nfs3-rxe.pcap")) {
        let word = |offset: usize| u16::from_be_bytes([ethernet[offset], ethernet[offset + 1]]);
        if word(12) == 0x0800 && ethernet[23] == 17 && word(36) == 4791 {
            let ip =
                |offset: usize| Ipv4Addr::from(*ethernet[offset..].first_chunk::<4>().unwrap());
            let path = Path {
                source: SocketAddr::from((ip(26), word(34))),
                destination: (ip(30), 4791).into(),
            };
            datagrams.push((path, word(18), &ethernet[42..34 + usize::from(word(38))]));
        }
    }
    datagrams
}

fn packets() -> impl Iterator<Item = Packet<&'static [u8]>> {
    datagrams()
        .into_iter()
        .map(|(path, _, datagram)| roce::parse(&path, 0, datagram).unwrap())
}

#[test]
fn every_packet_is_read_and_has_the_icrc_that_we_would_send() {
    let mut opcodes = BTreeMap::new();
    for (path, ip_id, datagram) in datagrams() {
        let packet = wire::parse(path.source, path.destination, datagram).unwrap();
        *opcodes.entry(packet.opcode).or_insert(0) += 1;
        let (bytes, icrc) = datagram.split_last_chunk().unwrap();
        assert_eq!(icrc::compute(&path, ip_id, &[bytes]).to_le_bytes(), *icrc);

        let mut damaged = datagram.to_vec();
        damaged[11] ^= 1;
        assert_eq!(
            wire::parse(path.source, path.destination, &damaged),
            Err(WireError::BadIcrc)
        );
    }
    assert_eq!(opcodes.values().sum::<u32>(), 257);
    assert_eq!(
        Vec::from_iter(opcodes.into_keys()),
        [
            0x04, 0x06, 0x07, 0x08, 0x0A, 0x0C, 0x0D, 0x0E, 0x0F, 0x10, 0x11, 0x17, 0x64
        ]
    );
}

#[test]
fn connection_management_is_read_and_agrees_with_the_data_that_follows() {
    let is_management = |packet: &Packet<&[u8]>| packet.operation == Operation::Management;
    let messages: Vec<_> = packets()
        .filter(is_management)
        .map(|p| CmMessage::parse(p.payload).unwrap())
        .collect();
    let bodies: Vec<_> = messages.iter().map(|message| &message.body).collect();
    let [
        CmBody::Request(client, route),
        CmBody::Reply(server),
        CmBody::ReadyToUse,
        CmBody::DisconnectRequest(qpn, _),
        CmBody::DisconnectReply,
    ] = bodies[..]
    else {
        panic!("{bodies:?}");
    };
    assert_eq!(
        (route.source.ip(), route.destination),
        ([10, 77, 0, 3].into(), [10, 77, 0, 2].into())
    );
    assert_eq!(
        (route.port, route.mtu, route.service),
        (Some(20049), Some(Mtu::MAX), Some(Service::Reliable))
    );
    assert_eq!(
        (
            client.initiator_depth,
            client.rnr_retry,
            server.responder_resources
        ),
        (0, 0, 0)
    );
    assert_eq!(
        (messages[1].receiver, *qpn),
        (messages[0].sender, server.qpn)
    );
    assert!(!messages.iter().any(CmMessage::is_from_flitfs));

    let requests = packets()
        .filter(|packet| packet.dest_qp != Qpn::MANAGEMENT && !packet.operation.is_response());
    // The first call and its reply each carry the PSN that their receiver named.
    for (packet, params) in requests.zip([server, client]) {
        assert_eq!((packet.dest_qp, packet.psn), (params.qpn, params.psn));
        assert!(params.private_data.starts_with(&[0xF6, 0xAB, 0x0E, 0x18]));
    }
}

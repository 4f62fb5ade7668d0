use std::net::{Ipv4Addr, SocketAddr};

use super::packet;

/// The packets of a file that tcpdump wrote.
pub(crate) fn ethernet_frames(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = &file[24..];
    std::iter::from_fn(move || {
        let record = rest.split_off(..16)?;
        rest.split_off(..u32::from_le_bytes(*record[8..].first_chunk()?) as usize)
    })
}

#[test]
fn a_datagram_gets_the_headers_that_linux_gave_it() {
    let file = include_bytes!("../../../../tests/captures/nfs3-rxe.pcap");
    let is_roce =
        |frame: &&[u8]| frame[12..14] == [8, 0] && frame[36..38] == 4791_u16.to_be_bytes();
    let real = &ethernet_frames(file).find(is_roce).unwrap()[14..];
    let word = |offset: usize| u16::from_be_bytes([real[offset], real[offset + 1]]);
    let ip = |offset: usize| Ipv4Addr::from(*real[offset..].first_chunk::<4>().unwrap());
    let (source, destination) = (
        SocketAddr::from((ip(12), word(20))),
        (ip(16), word(22)).into(),
    );
    let ours = packet::udp(source, destination, word(4), &real[28..]);
    // Linux leaves out the UDP checksum.
    assert_eq!((&ours[..26], &ours[28..]), (&real[..26], &real[28..]));
}

//! Reads the captures of Linux's own traffic that tests compare our packets with.

use pcap_file::pcap::PcapParser;

/// The packets of a file that tcpdump wrote.
pub(crate) fn ethernet_frames(file: &[u8]) -> Vec<&[u8]> {
    let (mut rest, parser) = PcapParser::new(file).unwrap();
    let mut frames = Vec::new();
    while !rest.is_empty() {
        let (after, packet) = parser.next_packet(rest).unwrap();
        let record = &rest[..rest.len() - after.len()];
        frames.push(&record[record.len() - packet.data().len()..]);
        rest = after;
    }
    frames
}

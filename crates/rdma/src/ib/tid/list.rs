//! The TID entries that one segment lands in, and the packets that fill them.

use std::ops::Range;

use bytes::Bytes;

use super::PAGE_BYTES;
use crate::ib::Mtu;
use crate::ib::packet::Kdeth;

/// Little-endian words, each with a length in pages (10-0), control (21-20) and index (31-22).
pub(super) struct TidList {
    words: Bytes,
    /// The segment's length. The entries may hold more.
    len: u32,
    packet_bytes: u32,
}

/// Where one data packet lands. It never crosses from one entry to the next.
pub(super) struct Placement {
    pub(super) kdeth: Kdeth,
    /// Its bytes, within the segment.
    pub(super) range: Range<usize>,
    /// Its entry's position in the list.
    entry: usize,
}

impl TidList {
    /// How many of our own entries `len` bytes take.
    pub(super) fn entries_for(len: u32) -> usize {
        len.div_ceil(ENTRY_BYTES) as usize
    }

    /// Lays `len` bytes over the pool's entries `numbers`. Two entries share an index, and the
    /// control bits choose between them.
    pub(super) fn new(numbers: &[u16], len: u32, mtu: Mtu) -> Self {
        let word = |(start, &number): (u32, &u16)| {
            let pages = (len - start).min(ENTRY_BYTES).div_ceil(PAGE_BYTES);
            (u32::from(number / 2) << 22 | 1 << (20 + number % 2) | pages).to_le_bytes()
        };
        let starts = (0..len).step_by(ENTRY_BYTES as usize);
        Self {
            words: starts.zip(numbers).flat_map(word).collect(),
            len,
            packet_bytes: mtu.bytes() as u32,
        }
    }

    /// `None` unless the peer's list is well-formed and covers `len` bytes.
    pub(super) fn parse(payload: &[u8], len: u32, mtu: Mtu) -> Option<Self> {
        let is_valid = payload.len().is_multiple_of(WORD_BYTES)
            && payload.len() <= ENTRIES_MAX * WORD_BYTES
            && words(payload).all(|word| (1..=ENTRY_BYTES_MAX).contains(&bytes(word)))
            && (1..=words(payload).map(bytes).sum()).contains(&len);
        is_valid.then(|| Self {
            words: Bytes::copy_from_slice(payload),
            len,
            packet_bytes: mtu.bytes() as u32,
        })
    }

    /// The pool's numbers for a list that we made.
    pub(super) fn numbers(&self) -> impl Iterator<Item = u16> {
        words(&self.words).map(|word| (word >> 21) as u16)
    }

    pub(super) fn payload(&self) -> Bytes {
        self.words.clone()
    }

    /// The list from the entry of `placement` on.
    pub(super) fn payload_from(&self, placement: &Placement) -> Bytes {
        self.words.slice(placement.entry * WORD_BYTES..)
    }

    pub(super) fn packets(&self) -> u64 {
        let packets =
            |(_, span): (u32, Range<u32>)| (span.len() as u32).div_ceil(self.packet_bytes);
        self.spans().map(packets).sum::<u32>().into()
    }

    /// The placement of the segment's packet number `index`.
    pub(super) fn locate(&self, index: u64) -> Option<Placement> {
        let mut index = u32::try_from(index).ok()?;
        for (entry, (word, span)) in self.spans().enumerate() {
            let packets = (span.len() as u32).div_ceil(self.packet_bytes);
            if index >= packets {
                index -= packets;
                continue;
            }
            let offset = index * self.packet_bytes;
            let start = span.start + offset;
            let end = span.end.min(start + self.packet_bytes);
            let kdeth = Kdeth {
                tid: ((word >> 20 & 3) << 10 | word >> 22) as u16,
                offset,
                suppress: end < self.len,
                job_key: 0,
            };
            let range = start as usize..end as usize;
            return Some(Placement {
                kdeth,
                range,
                entry,
            });
        }
        None
    }

    /// Each entry, with its part of the segment.
    fn spans(&self) -> impl Iterator<Item = (u32, Range<u32>)> {
        words(&self.words).scan(0, |start, word| {
            let span = *start..self.len.min(*start + bytes(word));
            *start = span.end;
            Some((word, span))
        })
    }
}

impl Placement {
    /// Whether a packet is for exactly this placement.
    pub(super) fn fits(&self, kdeth: Kdeth, payload: &[u8]) -> bool {
        (kdeth.tid, kdeth.offset, payload.len())
            == (self.kdeth.tid, self.kdeth.offset, self.range.len())
    }
}

fn words(list: &[u8]) -> impl Iterator<Item = u32> {
    list.as_chunks()
        .0
        .iter()
        .map(|&word| u32::from_le_bytes(word))
}

fn bytes(word: u32) -> u32 {
    (word & 0x7FF) * PAGE_BYTES
}

const WORD_BYTES: usize = 4;
const ENTRIES_MAX: usize = 64;
/// The size of our own entries. It is a whole number of packets, so that all packets are equally
/// long.
const ENTRY_BYTES: u32 = 64 << 10;
/// As far as a KDETH offset reaches.
const ENTRY_BYTES_MAX: u32 = 2 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(words: &[u32], len: u32) -> Option<TidList> {
        let payload = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        TidList::parse(&payload, len, Mtu::OPA_MAX)
    }

    #[test]
    fn our_list_has_these_bytes_and_remembers_its_entries() {
        let list = TidList::new(&[6, 511], 68 << 10, Mtu::OPA_MAX);
        assert_eq!(list.payload(), [16, 0, 0xD0, 0, 1, 0, 0xE0, 0x3F][..]);
        assert_eq!(
            (Vec::from_iter(list.numbers()), list.packets()),
            (vec![6, 511], 9)
        );
    }

    #[test]
    fn a_packet_ends_with_its_entry() {
        let list = parse(&[5 << 22 | 3 << 20 | 3, 9 << 22 | 1 << 20 | 4], 20 << 10).unwrap();
        let placements = (0..).map_while(|index| list.locate(index));
        let placements = placements
            .map(|Placement { kdeth, range, .. }| (kdeth.tid, kdeth.offset, range, kdeth.suppress));
        assert_eq!(
            Vec::from_iter(placements),
            [
                (0xC05, 0, 0..8192, true),
                (0xC05, 8192, 8192..12288, true),
                (0x409, 0, 12288..20480, false)
            ]
        );
        assert_eq!(list.packets(), 3);
    }

    #[test]
    fn a_list_must_cover_its_segment_with_few_entries_and_no_empty_one() {
        assert!(parse(&[1; 64], 256 << 10).is_some());
        for words in [&[][..], &[1], &[2, 0], &[1; 65], &[513]] {
            assert!(parse(words, 8192).is_none(), "{words:?}");
        }
        assert!(parse(&[1], 0).is_none());
        assert!(TidList::parse(&[1, 0, 0, 0, 0], 1, Mtu::OPA_MAX).is_none());
    }
}

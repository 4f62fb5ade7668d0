//! The bodies of the fuzz targets in `fuzz/`, and what they share.
//!
//! An input is a [`Script`] for two real ends and the link between them. Without damage the ends
//! follow the protocol, so a few bytes of damage reach states that no blind input would.

use bytes::{Buf, Bytes};
use flitfs_runtime::Pool;

pub use crate::iwarp::fuzz::iwarp;
pub use crate::udp::fuzz::packets;
use crate::work::{Atomic, Memory, Segment, Work};

/// A fuzzer's input, read as a series of choices. Past its end, every choice is 0.
pub(crate) struct Script<'a>(pub(crate) &'a [u8]);

impl<'a> Script<'a> {
    pub(crate) fn is_exhausted(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn byte(&mut self) -> u8 {
        self.0.try_get_u8().unwrap_or(0)
    }

    pub(crate) fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    pub(crate) fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// Makes a few changes to the headers in `packet`, or to its length. Most are relative, and so
    /// mean the same whatever keys and sequence numbers were drawn.
    pub(crate) fn damage(&mut self, packet: &mut Vec<u8>) {
        for _ in 0..=self.byte() % 4 {
            let kind = self.byte();
            let at = usize::from(self.byte());
            let at = at % packet.len().max(1);
            match (kind % 8, packet.get_mut(at)) {
                (0..3, Some(byte)) => *byte = byte.wrapping_add(self.byte()),
                (3, Some(byte)) => *byte = self.byte(),
                (4, _) => {
                    let value = self.pick(&[0, 0xFF]);
                    let run = packet.iter_mut().skip(at).take(self.pick(&[2, 3, 4, 8]));
                    run.for_each(|byte| *byte = value);
                }
                (5, _) => packet.truncate(at),
                (6, _) => packet.truncate(packet.len() - at),
                _ => _ = packet.splice(at..at, self.bytes().iter().copied()),
            }
        }
    }

    /// Memory of up to `bytes_max` for one end to expose, and what the other is to do with it.
    pub(crate) fn transfer(
        &mut self,
        bytes_max: usize,
    ) -> (Memory, impl FnOnce(Segment) -> Work + use<>) {
        thread_local!(static POOL: Pool = Pool::default());
        static DATA: [u8; 640 << 10] = [0; _];
        let len = self.pick(&[0, 1, 8, 255, 1024, 4097, 20_000, 256 << 10, DATA.len()]);
        let kind = self.byte() % 8;
        let len = len.min(bytes_max);
        let id = 0;
        let immediate = 0;
        let data = Bytes::from_static(&DATA[..len]);
        let take = |len| POOL.with(|pool| pool.take(len));
        let memory = match kind {
            0 | 1 => Memory::Readable(data.clone()),
            2 | 3 => Memory::Atomic(take(8)),
            _ => Memory::Writable(take(len)),
        };
        let flag = self.flag();
        let cut = len as u32 / 2;
        let work = move |to: Segment| match kind {
            0 | 1 => Work::Read {
                id,
                into: take(len),
                parts: if flag {
                    vec![(0, to.take(cut)), (cut as usize, to.skip(cut))]
                } else {
                    vec![(0, to)]
                },
            },
            2 => Work::Atomic {
                id,
                target: to,
                atomic: if flag {
                    Atomic::FetchAdd(1)
                } else {
                    Atomic::CompareSwap {
                        compare: 0,
                        swap: 1,
                    }
                },
            },
            3 if flag => Work::WriteImmediate {
                id,
                data: Bytes::new(),
                to: Segment::EMPTY,
                immediate,
            },
            3 => Work::SendImmediate {
                id,
                data,
                immediate,
            },
            4 | 5 => Work::Write { data, to },
            _ => Work::Send {
                id,
                data,
                invalidate: flag.then_some(to.key),
            },
        };
        (memory, work)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_scripts_get_as_far_as_completions() {
        for target in [packets, iwarp] {
            let run = |seed| {
                let mut script = [0; 200];
                fastrand::Rng::with_seed(seed).fill(&mut script);
                target(&script)
            };
            assert!((0..100).map(run).sum::<usize>() > 30);
        }
    }
}

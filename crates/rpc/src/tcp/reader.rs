//! Cuts a byte stream into records.
//!
//! Bytes are read into a pooled buffer until it holds at least the next fragment. The buffer is
//! then frozen and fragments are handed out as slices of it, so a batch of small records costs one
//! system call and a large record is not copied. Only an unfinished tail moves on to the next
//! buffer. An idle connection holds none.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flitfs_rdma::{Buffer, Pool};
use tokio::io::{AsyncRead, ReadBuf};

use super::{LAST_FRAGMENT, MARK_BYTES};
use crate::{Error, MESSAGE_BYTES_MAX};

#[derive(Default)]
pub(crate) struct RecordReader {
    /// Received and not yet handed out. Empty while `filling` is set.
    unparsed: Bytes,
    filling: Option<Filling>,
    /// The fragments so far of a record that has several.
    fragments: Vec<u8>,
    received_bytes: u64,
}

struct Filling {
    buffer: Buffer,
    filled: usize,
    needed: usize,
}

impl RecordReader {
    pub(crate) fn poll_record(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin),
        pool: &Pool,
    ) -> Poll<Result<Bytes, Error>> {
        loop {
            ready!(self.poll_fill(cx, stream))?;
            let Some(&mark) = self.unparsed.first_chunk() else {
                self.start_filling(MARK_BYTES, pool);
                continue;
            };
            let mark = u32::from_be_bytes(mark);
            let len = (mark & !LAST_FRAGMENT) as usize;
            let (bytes, max) = (self.fragments.len() + len, MESSAGE_BYTES_MAX);
            if bytes > max {
                return Poll::Ready(Err(Error::TooLong { bytes, max }));
            }
            if self.unparsed.len() < MARK_BYTES + len {
                self.start_filling(MARK_BYTES + len, pool);
                continue;
            }

            self.unparsed.advance(MARK_BYTES);
            let fragment = self.unparsed.split_to(len);
            let is_last = mark & LAST_FRAGMENT != 0;
            if is_last && self.fragments.is_empty() {
                return Poll::Ready(Ok(fragment));
            }
            self.fragments.extend_from_slice(&fragment);
            if is_last {
                return Poll::Ready(Ok(std::mem::take(&mut self.fragments).into()));
            }
        }
    }

    /// How much has arrived in all, if the last poll stopped in the middle of a record.
    pub(super) fn progress(&self) -> Option<u64> {
        (self.filling.is_some() || !self.fragments.is_empty()).then_some(self.received_bytes)
    }

    fn start_filling(&mut self, needed: usize, pool: &Pool) {
        let tail = std::mem::take(&mut self.unparsed);
        // Taking the next mark along lets a run of large records go without any copy.
        let mut buffer = pool.take(BATCH_BYTES.max(needed + MARK_BYTES));
        buffer[..tail.len()].copy_from_slice(&tail);
        self.filling = Some(Filling {
            buffer,
            filled: tail.len(),
            needed,
        });
    }

    fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Poll<Result<(), Error>> {
        let Some(mut filling) = self.filling.take() else {
            return Poll::Ready(Ok(()));
        };
        while filling.filled < filling.needed {
            let mut room = ReadBuf::new(&mut filling.buffer[filling.filled..]);
            if Pin::new(&mut *stream)
                .poll_read(cx, &mut room)?
                .is_pending()
            {
                self.filling = (filling.filled > 0).then_some(filling);
                return Poll::Pending;
            }
            match room.filled().len() {
                0 => return Poll::Ready(Err(Error::Disconnected)),
                len => {
                    filling.filled += len;
                    self.received_bytes += len as u64;
                }
            }
        }
        filling.buffer.truncate(filling.filled);
        self.unparsed = filling.buffer.freeze();
        Poll::Ready(Ok(()))
    }
}

/// Room for a batch of small records: sixteen 4 KiB transfers and their headers.
const BATCH_BYTES: usize = 72 * 1024;

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::io::AsyncWriteExt;

    use super::*;

    /// Reads records until an error, from `wire` arriving in pieces of at most `piece_bytes`.
    async fn read_all(wire: Vec<u8>, piece_bytes: usize) -> (Vec<Bytes>, Error) {
        let (mut near, mut far) = tokio::io::duplex(piece_bytes);
        tokio::spawn(async move { far.write_all(&wire).await });
        let (mut reader, pool, mut records) =
            (RecordReader::default(), Pool::default(), Vec::new());
        loop {
            match poll_fn(|cx| reader.poll_record(cx, &mut near, &pool)).await {
                Ok(record) => records.push(record),
                Err(error) => return (records, error),
            }
        }
    }

    fn fragment(data: &[u8], flag: u32) -> Vec<u8> {
        [&(data.len() as u32 | flag).to_be_bytes(), data].concat()
    }

    #[tokio::test]
    async fn records_survive_any_fragmenting_and_any_arrival() {
        let mut random = fastrand::Rng::with_seed(1);
        for piece_bytes in [3, 1000, 1 << 20] {
            let (mut wire, mut records) = (Vec::new(), Vec::new());
            for len in [0, 1, 40, BATCH_BYTES - 60, 100, BATCH_BYTES + 1, 7] {
                let record: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
                let (first, last) = record.split_at(random.usize(..=len));
                wire.extend(fragment(&record, LAST_FRAGMENT));
                wire.extend(
                    [
                        fragment(first, 0),
                        fragment(&[], 0),
                        fragment(last, LAST_FRAGMENT),
                    ]
                    .concat(),
                );
                records.extend([record.clone(), record]);
            }
            let (read, end) = read_all(wire, piece_bytes).await;
            assert_eq!(read, records);
            assert!(matches!(end, Error::Disconnected));
        }
    }

    #[tokio::test]
    async fn a_record_over_the_limit_is_refused_at_its_mark() {
        let (_, end) = read_all(b"GET / HTTP/1.1".to_vec(), 64).await;
        assert!(matches!(
            end,
            Error::TooLong {
                bytes: 0x4745_5420,
                ..
            }
        ));

        let mut wire = fragment(&vec![0; MESSAGE_BYTES_MAX], 0);
        wire.extend((LAST_FRAGMENT | 1).to_be_bytes());
        let (_, end) = read_all(wire, 1 << 20).await;
        assert!(matches!(end, Error::TooLong { bytes, .. } if bytes == MESSAGE_BYTES_MAX + 1));
    }
}

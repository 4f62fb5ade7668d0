//! Cuts a byte stream into records.
//!
//! Bytes are read a batch at a time into a pooled buffer, so that many short records cost one
//! system call. A long record is read straight into a buffer of its own, which is taken only once
//! the caller has seen the record's head and asked for the rest. The same read takes the next
//! record's head, so a run of long records is hardly copied. A connection that waits holds no batch
//! buffer.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flitfs_runtime::{Buffer, Pool};
use tokio::io::{AsyncRead, ReadBuf};

use super::{LAST_FRAGMENT, MARK_BYTES};
use crate::transport::HEAD_BYTES;
use crate::{Error, MESSAGE_BYTES_MAX};

#[derive(Default)]
pub(crate) struct RecordReader {
    /// The bytes that have been received and not yet handed out.
    unparsed: Bytes,
    /// Whether `unparsed` lies in a batch buffer.
    holds_batch: bool,
    /// The fragments so far of a record that has several, while it is short.
    fragments: Vec<u8>,
    /// The buffer that the next record needs, once its head has been handed out.
    offered_bytes: Option<usize>,
    long: Option<LongRecord>,
    skipped: Option<SkippedRecord>,
    received_bytes: u64,
}

pub(super) enum Record {
    Whole(Bytes),
    /// The reader goes on only after [`RecordReader::begin_long_record`] or
    /// [`RecordReader::skip_long_record`].
    Long {
        head: Bytes,
        buffer_bytes: usize,
    },
    /// The end of a long record that was skipped.
    Skipped,
}

#[derive(Clone, Copy)]
struct SkippedRecord {
    /// The length of its fragments so far, with all of the current one.
    len: usize,
    /// What is still to come of the current fragment.
    fragment: RecordMark,
}

struct LongRecord {
    buffer: Buffer,
    filled: usize,
    /// What is still to come of the current fragment.
    fragment: RecordMark,
}

/// The word before each fragment of a record.
#[derive(Clone, Copy, Default)]
struct RecordMark {
    len: usize,
    is_last: bool,
}

impl RecordReader {
    /// Polls for a whole record, however long, for a caller that reserves no memory first.
    pub(crate) fn poll_whole(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin + ?Sized),
        pool: &Pool,
    ) -> Poll<Result<Bytes, Error>> {
        loop {
            match ready!(self.poll_record(cx, stream, pool))? {
                Record::Whole(record) => return Poll::Ready(Ok(record)),
                Record::Long { .. } => _ = self.begin_long_record(pool),
                Record::Skipped => {}
            }
        }
    }

    pub(super) fn poll_record(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin + ?Sized),
        pool: &Pool,
    ) -> Poll<Result<Record, Error>> {
        if self.long.is_some() {
            return self
                .poll_long_record(cx, stream, pool)
                .map_ok(Record::Whole);
        }
        if self.skipped.is_some() {
            return self
                .poll_skip(cx, stream, pool)
                .map_ok(|()| Record::Skipped);
        }
        loop {
            let Some(RecordMark { len, is_last }) = self.peek_mark(self.fragments.len())? else {
                ready!(self.poll_batch(cx, stream, pool))?;
                continue;
            };
            let arrived = &self.unparsed[MARK_BYTES..];
            let total = self.fragments.len() + len;
            let is_alone = is_last && self.fragments.is_empty();
            if arrived.len() >= len && (is_alone || total <= SHORT_BYTES_MAX) {
                self.unparsed.advance(MARK_BYTES);
                let fragment = self.unparsed.split_to(len);
                if is_alone {
                    return Poll::Ready(Ok(Record::Whole(fragment)));
                }
                self.fragments.extend_from_slice(&fragment);
                if is_last {
                    return Poll::Ready(Ok(Record::Whole(mem::take(&mut self.fragments).into())));
                }
            } else if total > SHORT_BYTES_MAX && self.fragments.len() + arrived.len() >= HEAD_BYTES
            {
                let head = self
                    .fragments
                    .as_slice()
                    .chain(arrived)
                    .copy_to_bytes(HEAD_BYTES);
                let buffer_bytes =
                    LOOKAHEAD_BYTES + if is_last { total } else { MESSAGE_BYTES_MAX };
                self.offered_bytes = Some(buffer_bytes);
                return Poll::Ready(Ok(Record::Long { head, buffer_bytes }));
            } else {
                ready!(self.poll_batch(cx, stream, pool))?;
            }
        }
    }

    /// Whether a long record's head has been handed out, and it has no buffer yet.
    pub(super) fn is_at_long_record(&self) -> bool {
        self.offered_bytes.is_some()
    }

    /// Takes a buffer for the long record whose head was handed out, and returns the buffer's
    /// length.
    pub(super) fn begin_long_record(&mut self, pool: &Pool) -> usize {
        let buffer_bytes = self.offered_bytes.take().expect("a head was handed out");
        let mut buffer = pool.take(buffer_bytes);
        let fragments = mem::take(&mut self.fragments);
        buffer[..fragments.len()].copy_from_slice(&fragments);
        self.long = Some(LongRecord {
            buffer,
            filled: fragments.len(),
            fragment: RecordMark::default(),
        });
        buffer_bytes
    }

    /// Discards the long record whose head was handed out, without taking a buffer of its size.
    pub(super) fn skip_long_record(&mut self) {
        self.offered_bytes = None;
        self.skipped = Some(SkippedRecord {
            len: mem::take(&mut self.fragments).len(),
            fragment: RecordMark::default(),
        });
    }

    /// Copies the unparsed rest of the last batch, so that the batch buffer returns to the pool.
    pub(super) fn release_batch(&mut self) {
        if mem::take(&mut self.holds_batch) {
            self.unparsed = Bytes::copy_from_slice(&self.unparsed);
        }
    }

    /// How much has arrived in all, if the last poll stopped for the rest of a record.
    pub(super) fn progress(&self) -> Option<u64> {
        let has_begun = self.long.is_some()
            || self.skipped.is_some()
            || !self.unparsed.is_empty()
            || !self.fragments.is_empty();
        (has_begun && !self.is_at_long_record()).then_some(self.received_bytes)
    }

    /// The mark that `unparsed` starts with, in a record that has `earlier_bytes` before it.
    fn peek_mark(&self, earlier_bytes: usize) -> Result<Option<RecordMark>, Error> {
        let Some(word) = self.unparsed.first_chunk().copied().map(u32::from_be_bytes) else {
            return Ok(None);
        };
        let len = (word & !LAST_FRAGMENT) as usize;
        let is_last = word & LAST_FRAGMENT != 0;
        let bytes = earlier_bytes + len;
        let max = MESSAGE_BYTES_MAX;
        if bytes > max {
            return Err(Error::TooLong { bytes, max });
        }
        Ok(Some(RecordMark { len, is_last }))
    }

    fn poll_long_record(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin + ?Sized),
        pool: &Pool,
    ) -> Poll<Result<Bytes, Error>> {
        let mut long = self.long.take().expect("a long record has begun");
        if self.poll_fill(cx, stream, pool, &mut long)?.is_pending() {
            self.long = Some(long);
            return Poll::Pending;
        }
        long.buffer.truncate(long.filled);
        Poll::Ready(Ok(long.buffer.freeze()))
    }

    fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin + ?Sized),
        pool: &Pool,
        long: &mut LongRecord,
    ) -> Poll<Result<(), Error>> {
        while long.fragment.len > 0 || !long.fragment.is_last {
            let room = &mut long.buffer[long.filled..];
            let wanted = long.fragment.len;
            if wanted == 0 {
                match self.peek_mark(long.filled)? {
                    Some(mark) => {
                        self.unparsed.advance(MARK_BYTES);
                        long.fragment = mark;
                    }
                    None => ready!(self.poll_batch(cx, stream, pool))?,
                }
                continue;
            }
            let len = if self.unparsed.is_empty() {
                self.release_batch();
                let room = &mut room[..wanted + LOOKAHEAD_BYTES];
                let len = ready!(self.poll_read(cx, stream, room))?;
                self.unparsed = Bytes::copy_from_slice(&room[len.min(wanted)..len]);
                len.min(wanted)
            } else {
                let len = wanted.min(self.unparsed.len());
                self.unparsed.copy_to_slice(&mut room[..len]);
                len
            };
            long.filled += len;
            long.fragment.len -= len;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_skip(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin + ?Sized),
        pool: &Pool,
    ) -> Poll<Result<(), Error>> {
        while let Some(SkippedRecord { len, mut fragment }) = self.skipped {
            let arrived = fragment.len.min(self.unparsed.len());
            self.unparsed.advance(arrived);
            fragment.len -= arrived;
            self.skipped = Some(SkippedRecord { len, fragment });
            if fragment.len == 0 && fragment.is_last {
                self.skipped = None;
            } else if let Some(fragment) = self.peek_mark(len)? {
                self.unparsed.advance(MARK_BYTES);
                let len = len + fragment.len;
                self.skipped = Some(SkippedRecord { len, fragment });
            } else {
                ready!(self.poll_batch(cx, stream, pool))?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Adds to `unparsed`, which must be no longer than a short record.
    fn poll_batch(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin + ?Sized),
        pool: &Pool,
    ) -> Poll<Result<(), Error>> {
        // Release the old buffer first, so that the pool hands it out again while it is in the
        // processor's cache.
        self.release_batch();
        let mut buffer = pool.take(BATCH_BYTES);
        let kept = self.unparsed.len();
        let len = ready!(self.poll_read(cx, stream, &mut buffer[kept..]))?;
        buffer[..kept].copy_from_slice(&self.unparsed);
        buffer.truncate(kept + len);
        self.unparsed = buffer.freeze();
        self.holds_batch = true;
        Poll::Ready(Ok(()))
    }

    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin + ?Sized),
        room: &mut [u8],
    ) -> Poll<Result<usize, Error>> {
        let mut room = ReadBuf::new(room);
        ready!(Pin::new(stream).poll_read(cx, &mut room))
            .map_err(|error| error.downcast().unwrap_or_else(Error::Io))?;
        self.received_bytes += room.filled().len() as u64;
        Poll::Ready(match room.filled().len() {
            0 => Err(Error::Disconnected),
            len => Ok(len),
        })
    }
}

/// Copies a short record out of its batch, so that keeping it does not pin the whole buffer. A
/// longer record stays, since its copy would need a block as large as the batch's.
pub(super) fn detach(record: Bytes) -> Bytes {
    if record.len() <= SHORT_BYTES_MAX {
        Bytes::copy_from_slice(&record)
    } else {
        record
    }
}

/// The pool's largest size class below that of a batch.
const SHORT_BYTES_MAX: usize = 32 * 1024;
const LOOKAHEAD_BYTES: usize = MARK_BYTES + HEAD_BYTES;
/// Room for a batch of small records: sixteen 4 KiB transfers and their headers.
const BATCH_BYTES: usize = 72 * 1024;

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::task::Waker;

    use tokio::io::AsyncWriteExt;

    use super::*;

    /// Reads records until an error, from `wire` arriving in pieces of at most `piece_bytes`.
    async fn read_all(wire: Vec<u8>, piece_bytes: usize) -> (Vec<Bytes>, Error) {
        let (mut near, mut far) = tokio::io::duplex(piece_bytes);
        tokio::spawn(async move { far.write_all(&wire).await });
        let mut reader = RecordReader::default();
        let pool = Pool::default();
        let mut records = Vec::new();
        loop {
            match poll_fn(|cx| reader.poll_whole(cx, &mut near, &pool)).await {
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
            let mut wire = Vec::new();
            let mut records = Vec::new();
            for len in [
                0,
                1,
                40,
                BATCH_BYTES - 60,
                100,
                BATCH_BYTES + 1,
                SHORT_BYTES_MAX + 1,
                7,
            ] {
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

    #[test]
    fn a_long_record_shows_its_head_first_and_what_follows_it_pins_no_buffer() {
        let record = Vec::from_iter((0..200_000u32).map(|at| at as u8));
        for split in [0, 100, 40_000] {
            let (first, last) = record.split_at(split);
            let wire = [
                fragment(first, 0),
                fragment(last, LAST_FRAGMENT),
                vec![128, 0],
            ]
            .concat();
            let mut reader = RecordReader::default();
            let pool = Pool::default();
            let mut wire = &wire[..];
            let mut cx = Context::from_waker(Waker::noop());
            let Poll::Ready(Ok(Record::Long { head, buffer_bytes })) =
                reader.poll_record(&mut cx, &mut wire, &pool)
            else {
                panic!("no head");
            };
            assert_eq!(head, record[..HEAD_BYTES]);
            assert_eq!(buffer_bytes > MESSAGE_BYTES_MAX, split > SHORT_BYTES_MAX);
            assert_eq!(reader.progress(), None);

            reader.begin_long_record(&pool);
            let Poll::Ready(Ok(whole)) = reader.poll_whole(&mut cx, &mut wire, &pool) else {
                panic!("no record");
            };
            assert_eq!(
                (&whole[..], &reader.unparsed[..]),
                (&record[..], &[128, 0][..])
            );
            let block = whole.as_ptr();
            drop(whole);
            assert_eq!(pool.take(buffer_bytes).as_ptr(), block);
        }
    }

    #[tokio::test]
    async fn the_record_after_a_skipped_one_is_whole() {
        for (split, piece_bytes) in [(0, 1 << 20), (100, 3), (40_000, 1000), (100_000, 1 << 20)] {
            let (first, last) = [7; 100_000].split_at(split);
            let next = fragment(b"next", LAST_FRAGMENT);
            let wire = [fragment(first, 0), fragment(last, LAST_FRAGMENT), next].concat();
            let (mut near, mut far) = tokio::io::duplex(piece_bytes);
            tokio::spawn(async move { far.write_all(&wire).await });
            let mut reader = RecordReader::default();
            let pool = Pool::default();
            let long = poll_fn(|cx| reader.poll_record(cx, &mut near, &pool)).await;
            assert!(matches!(long, Ok(Record::Long { .. })));
            reader.skip_long_record();
            let next = poll_fn(|cx| reader.poll_whole(cx, &mut near, &pool)).await;
            assert_eq!(next.unwrap(), b"next"[..]);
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

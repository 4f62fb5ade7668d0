//! Reading a whole file, with read-ahead.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt};

use super::File;
use crate::Result;
use crate::task::Task;

/// The contents of a file, piece by piece. It is a [`Stream`].
#[derive(Debug)]
pub struct Chunks {
    file: File,
    /// Reads are started ahead only up to here; the file may turn out longer.
    size: u64,
    /// Where the next read starts; `None` after the end or an error.
    offset: Option<u64>,
    reads: VecDeque<Task<Result<Bytes>>>,
}

impl Chunks {
    pub(super) fn new(file: File, size: u64) -> Self {
        Self {
            file,
            size,
            offset: Some(0),
            reads: VecDeque::new(),
        }
    }

    /// The next piece, or `None` at the end of the file and after an error.
    pub async fn next(&mut self) -> Option<Result<Bytes>> {
        StreamExt::next(self).await
    }
}

impl Stream for Chunks {
    type Item = Result<Bytes>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let len = this.file.inner.client.read_bytes_max();
        let Some(offset) = &mut this.offset else {
            return Poll::Ready(None);
        };
        while this.reads.is_empty() || (this.reads.len() < READS_AHEAD && *offset < this.size) {
            let file = this.file.clone();
            let start = *offset;
            let read = async move { file.read_at(start, len).await };
            this.reads.push_back(Task::spawn(read));
            *offset += len as u64;
        }
        let chunk = ready!(this.reads[0].poll_unpin(cx));
        this.reads.pop_front();
        if !chunk.as_ref().is_ok_and(|data| data.len() == len) {
            this.offset = None;
        }
        Poll::Ready(Some(chunk).filter(|chunk| !chunk.as_ref().is_ok_and(Bytes::is_empty)))
    }
}

const READS_AHEAD: usize = 16;

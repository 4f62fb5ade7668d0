//! The state of one connection.
//!
//! The connection's owner and its driver both call [`VerbsConnection::turn`], under one lock that
//! is never contended while they share a loop. However the connection ends, its device resources
//! are dropped first, so the device has released every buffer before the owner learns of the end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::{io, mem};

use flitfs_runtime::Buffer;

use super::ffi::{CmEventKind, DmaBuffer, QpEvent};
use super::regions::ExposedRegions;
use super::resources::DeviceResources;
use super::transfers::Transfer;
use crate::error::{Error, Status};
use crate::work::{Completion, Memory, Segment, Work, check_parts};

pub(super) struct VerbsConnection {
    /// None once the connection has ended.
    resources: Option<DeviceResources>,
    /// Why the connection ended, until the owner is told.
    failure: Option<Error>,
    /// An accepted connection sends nothing before the peer has confirmed it. Nor do we end it
    /// before then, but leave that to the connection manager: on iWARP, disconnecting would wait in
    /// the kernel, and Linux 6.12's Soft-iWARP crashes.
    is_established: bool,
    is_closing: bool,
    waiting: VecDeque<Transfer>,
    /// Unfinished Reads, in the order posted. Each is complete when no request holds its buffer any
    /// more.
    reads: VecDeque<(u64, Arc<DmaBuffer>)>,
    regions: ExposedRegions,
    done: VecDeque<Completion>,
    /// Messages that the owner has taken, whose Receives are yet to be posted again.
    receives_owed: usize,
    had_traffic: bool,
    /// Ticks since the last completion, or since closing began.
    silent_ticks: u32,
    /// Nothing has been posted since the last keep-alive.
    has_only_sent_keep_alives: bool,
    owner_waker: Option<Waker>,
    driver_waker: Option<Waker>,
}

impl VerbsConnection {
    pub(super) fn new(resources: DeviceResources, is_established: bool) -> Self {
        Self {
            resources: Some(resources),
            failure: None,
            is_established,
            is_closing: false,
            waiting: VecDeque::new(),
            reads: VecDeque::new(),
            regions: ExposedRegions::default(),
            done: VecDeque::new(),
            receives_owed: 0,
            had_traffic: false,
            silent_ticks: 0,
            has_only_sent_keep_alives: false,
            owner_waker: None,
            driver_waker: None,
        }
    }

    pub(super) fn post(&mut self, work: Work) {
        self.has_only_sent_keep_alives = false;
        match work {
            Work::Revoke { id, key } => {
                self.regions
                    .revoke(id, key, self.resources.as_mut(), &mut self.waiting)
            }
            _ if self.has_ended() => {}
            Work::Send {
                id,
                data,
                invalidate,
            } => self.waiting.push_back(Transfer::Send {
                id,
                data,
                invalidate,
            }),
            Work::Write { data, .. } if data.is_empty() => {}
            Work::Write { data, to } => self.waiting.push_back(Transfer::Write { data, to }),
            Work::Read { id, into, parts } => self.post_read(id, into, parts),
            Work::SendImmediate { .. } | Work::WriteImmediate { .. } | Work::Atomic { .. } => {
                self.end(Error::Failed(Status::Unsupported))
            }
        }
        wake(&mut self.driver_waker);
    }

    fn post_read(&mut self, id: u64, into: Buffer, parts: Vec<(usize, Segment)>) {
        if let Err(status) = check_parts(&into, &parts) {
            return self.end(Error::Failed(status));
        }
        let dma = DmaBuffer::new(Memory::Writable(into));
        for (offset, from) in parts.into_iter().filter(|(_, from)| from.len > 0) {
            let into = dma.clone();
            self.waiting
                .push_back(Transfer::Read { into, offset, from });
        }
        self.reads.push_back((id, dma));
    }

    pub(super) fn expose(&mut self, mut memory: Memory) -> Result<Segment, Error> {
        memory.allocate();
        if let Memory::Atomic(_) = memory {
            return Err(Error::Failed(Status::Unsupported));
        }
        let Some(resources) = &mut self.resources else {
            return Err(self.failure());
        };
        wake(&mut self.driver_waker);
        self.regions.expose(memory, resources, &mut self.waiting)
    }

    pub(super) fn can_expose(&self) -> bool {
        self.resources
            .as_ref()
            .is_none_or(|resources| resources.exposure_reserve.is_unused())
    }

    pub(super) fn poll_completion(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Completion, Error>> {
        if self.done.is_empty() {
            self.owner_waker = None;
            self.turn();
        }
        match self.done.pop_front() {
            Some(completion) => {
                if let Completion::Received { .. } = completion {
                    self.receives_owed += 1;
                    wake(&mut self.driver_waker);
                }
                Poll::Ready(Ok(completion))
            }
            None if self.has_ended() => Poll::Ready(Err(self.failure())),
            None => {
                self.owner_waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    /// Ends the connection once its posted work is done.
    pub(super) fn close(&mut self) {
        if !mem::replace(&mut self.is_closing, true) {
            self.silent_ticks = 0;
        }
        self.turn();
    }

    pub(super) fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.close();
        if self.has_ended() || self.silent_ticks > CLOSE_TICKS {
            return Poll::Ready(());
        }
        self.owner_waker = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Takes the device's completions, and posts what there is room for.
    pub(super) fn turn(&mut self) {
        match self.collect_completions().and_then(|()| self.submit()) {
            Err(error) => self.end(error),
            Ok(()) if self.is_closing && self.is_established && self.is_idle() => {
                self.end(Error::Disconnected)
            }
            Ok(()) => self.complete_released(),
        }
    }

    fn collect_completions(&mut self) -> Result<(), Error> {
        let Some(resources) = &mut self.resources else {
            return Ok(());
        };
        let any = resources.qp.poll(|event| {
            self.done.push_back(match event {
                QpEvent::Received { data, invalidated } => {
                    Completion::Received { data, invalidated }
                }
                QpEvent::Sent { id } => Completion::Sent { id },
            });
        })?;
        if any {
            self.had_traffic = true;
            self.is_established = true;
            self.silent_ticks = 0;
        }
        Ok(())
    }

    fn submit(&mut self) -> Result<(), Error> {
        let Some(resources) = &mut self.resources else {
            return Ok(());
        };
        // Receives go first, as a Send may invite the peer to use them.
        resources
            .qp
            .post_receives(mem::take(&mut self.receives_owed))?;
        if self.is_established && !self.waiting.is_empty() {
            let before = resources.qp.outstanding();
            resources.post(&mut self.waiting)?;
            self.had_traffic |= resources.qp.outstanding() > before;
        }
        Ok(())
    }

    /// Completes the Reads and revocations whose memory the device has let go of.
    fn complete_released(&mut self) {
        while let Some((id, dma)) = self
            .reads
            .pop_front_if(|(_, dma)| Arc::strong_count(dma) == 1)
        {
            let buffer = Arc::into_inner(dma).and_then(DmaBuffer::into_buffer);
            self.done
                .extend(buffer.map(|buffer| Completion::Read { id, buffer }));
        }
        self.done
            .extend(std::iter::from_fn(|| self.regions.revoked()));
        if !self.done.is_empty() || self.has_ended() {
            wake(&mut self.owner_waker);
        }
    }

    pub(super) fn end(&mut self, error: Error) {
        // Reads that are unfinished now would look finished once the queue pair is gone.
        self.complete_released();
        self.reads.clear();
        if let Some(resources) = self.resources.take() {
            drop(resources);
            self.regions.deregister();
            self.waiting.clear();
            self.failure = Some(error);
            self.complete_released();
            wake(&mut self.driver_waker);
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.resources.is_none()
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty()
            && self
                .resources
                .as_ref()
                .is_none_or(|resources| resources.qp.outstanding() == 0)
    }

    fn failure(&mut self) -> Error {
        self.failure.take().unwrap_or(Error::Disconnected)
    }
}

/// What only the driver calls.
impl VerbsConnection {
    /// Sets the waker by which new work wakes the driver.
    pub(super) fn set_driver(&mut self, waker: &Waker) {
        self.driver_waker.get_or_insert_with(|| waker.clone());
    }

    /// Whether anything was posted or completed since the last call.
    pub(super) fn take_traffic(&mut self) -> bool {
        mem::take(&mut self.had_traffic)
    }

    pub(super) fn arm(&mut self) -> io::Result<()> {
        self.resources
            .as_mut()
            .map_or(Ok(()), |resources| resources.qp.arm())
    }

    pub(super) fn take_notifications(&mut self) -> io::Result<()> {
        self.resources
            .as_mut()
            .map_or(Ok(()), |resources| resources.qp.take_notifications())
    }

    pub(super) fn take_cm_events(&mut self) -> io::Result<()> {
        while let Some(resources) = &mut self.resources
            && let Some(event) = resources.qp.id().event()?
        {
            let error = match event.kind {
                CmEventKind::Established => {
                    self.is_established = true;
                    self.silent_ticks = 0;
                    continue;
                }
                CmEventKind::Disconnected | CmEventKind::Rejected => Error::Disconnected,
                CmEventKind::Unreachable => Error::PeerVanished,
                CmEventKind::DeviceRemoved => Error::DeviceRemoved,
                _ => continue,
            };
            // What arrived before the end is delivered, and may show a better reason for it.
            let cause = self
                .collect_completions()
                .err()
                .filter(|_| matches!(error, Error::Disconnected));
            self.end(cause.unwrap_or(error));
        }
        Ok(())
    }

    /// Whether the peer has answered a keep-alive, and nothing has happened since.
    pub(super) fn is_quiescent(&self) -> bool {
        self.has_only_sent_keep_alives && self.is_idle() && !self.is_closing
    }

    /// Called [`TICKS_PER_TIMEOUT`] times in a peer timeout, and far less often while the
    /// connection is quiescent.
    ///
    /// An idle connection sends nothing, so only a keep-alive reveals that the peer is gone. The
    /// timeout is ours too, because not every device gives up by itself: iWARP leaves that to TCP,
    /// and Soft-RoCE retries for ever if the peer asked for seven retries.
    pub(super) fn tick(&mut self) {
        let Some(resources) = &self.resources else {
            return;
        };
        resources.domain.forget_freed_blocks();
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        if !self.is_established {
            wake(&mut self.owner_waker);
        } else if self.is_closing && self.silent_ticks > CLOSE_TICKS {
            self.end(Error::Disconnected);
        } else if self.silent_ticks > TICKS_PER_TIMEOUT {
            self.end(Error::PeerVanished);
        } else if self.is_idle()
            && (self.has_only_sent_keep_alives || self.silent_ticks >= TICKS_PER_TIMEOUT / 3)
        {
            self.has_only_sent_keep_alives = true;
            self.waiting.push_back(Transfer::KeepAlive);
        }
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

pub(super) const TICKS_PER_TIMEOUT: u32 = 15;
/// How long closing waits for the next sign of progress.
const CLOSE_TICKS: u32 = 2;

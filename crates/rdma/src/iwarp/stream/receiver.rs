//! Checks and carries out the peer's segments, which TCP delivers in order.

use flitfs_runtime::Pool;

use super::StreamResources;
use crate::config::Config;
use crate::iwarp::cause::TerminateCause;
use crate::iwarp::ddp::{DdpBuffer, Header};
use crate::iwarp::negotiation::{MpaParams, Rtr};
use crate::iwarp::rdmap::{Msns, Opcode, ReadRequest};
use crate::work::{Completion, Key, Segment};

pub(super) struct Receiver {
    msns: Msns,
    /// The buffer of a Send that has several segments, and how much of it is filled.
    partial: Option<(flitfs_runtime::Buffer, usize)>,
    receives_posted: usize,
    receive_bytes: usize,
    /// An empty Send as the first segment is the ready-to-receive message, and is not delivered. An
    /// empty Write or Read as RTR has no completion anyway.
    expects_send_rtr: bool,
    pool: Pool,
}

impl Receiver {
    pub(super) fn new(params: MpaParams, config: &Config, pool: Pool) -> Self {
        Self {
            msns: Msns::FIRST,
            partial: None,
            receives_posted: config.receive_depth.max(1),
            receive_bytes: config.receive_bytes,
            expects_send_rtr: !params.is_initiator && params.rtr == Some(Rtr::Send),
            pool,
        }
    }

    pub(super) fn has_receive_posted(&self) -> bool {
        self.receives_posted > 0
    }

    pub(super) fn is_in_mid_send(&self) -> bool {
        self.partial.is_some()
    }

    pub(super) fn post_receive(&mut self) {
        self.receives_posted += 1;
    }

    /// Returns the body of the segment if it is a Terminate.
    pub(super) fn handle_segment<'a>(
        &mut self,
        segment: &'a [u8],
        resources: &mut StreamResources,
    ) -> Result<Option<&'a [u8]>, TerminateCause> {
        let (header, payload) = Header::parse(segment)?;
        let opcode = Opcode::parse(header.control)?;
        let is_last = header.is_last;
        let is_rtr = std::mem::take(&mut self.expects_send_rtr) && is_last && payload.is_empty();
        match header.buffer {
            DdpBuffer::Tagged {
                stag: key,
                offset: addr,
            } => {
                let len = payload.len() as u32;
                place(
                    opcode,
                    Segment { key, len, addr },
                    payload,
                    is_last,
                    resources,
                )?;
            }
            // However odd it is, a Terminate is never answered with another.
            DdpBuffer::Untagged { .. } if opcode == Opcode::Terminate => return Ok(Some(payload)),
            DdpBuffer::Untagged {
                invalidate,
                queue,
                msn,
                offset,
            } => {
                self.check_sequence(opcode, queue, msn, offset)?;
                if opcode == Opcode::ReadRequest {
                    start_read(payload, is_last, resources)?;
                } else if !is_rtr {
                    let key = (opcode == Opcode::SendWithInvalidate).then_some(invalidate);
                    self.receive(payload, is_last, key, resources)?;
                }
                if is_last {
                    self.msns.take(queue);
                }
            }
        }
        Ok(None)
    }

    fn check_sequence(
        &self,
        opcode: Opcode,
        queue: u32,
        msn: u32,
        offset: u32,
    ) -> Result<(), TerminateCause> {
        let expected_msn = self.msns.peek(queue).ok_or(TerminateCause::Queue)?;
        let expected_offset = match &self.partial {
            Some((_, filled)) if opcode != Opcode::ReadRequest => *filled,
            _ => 0,
        };
        if opcode.queue() != Some(queue) {
            Err(TerminateCause::Opcode)
        } else if msn != expected_msn {
            Err(TerminateCause::Msn)
        } else if offset as usize != expected_offset {
            Err(TerminateCause::Offset)
        } else {
            Ok(())
        }
    }

    fn receive(
        &mut self,
        payload: &[u8],
        is_last: bool,
        invalidated: Option<Key>,
        resources: &mut StreamResources,
    ) -> Result<(), TerminateCause> {
        let (mut buffer, start) = self.partial.take().unwrap_or_else(|| {
            let wanted = if is_last { payload.len() } else { usize::MAX };
            (self.pool.take(wanted.min(self.receive_bytes)), 0)
        });
        let end = start + payload.len();
        let room = buffer.get_mut(start..end).ok_or(TerminateCause::TooLong)?;
        room.copy_from_slice(payload);
        if !is_last {
            self.partial = Some((buffer, end));
            return Ok(());
        }
        if let Some(key) = invalidated {
            resources
                .memory
                .invalidate(key)
                .map_err(|_| TerminateCause::CannotInvalidate)?;
        }
        self.receives_posted -= 1;
        buffer.truncate(end);
        let data = buffer.freeze();
        resources
            .completions
            .push_back(Completion::Received { data, invalidated });
        Ok(())
    }
}

fn place(
    opcode: Opcode,
    to: Segment,
    payload: &[u8],
    is_last: bool,
    resources: &mut StreamResources,
) -> Result<(), TerminateCause> {
    match opcode {
        Opcode::Write => {
            resources
                .memory
                .write(to, payload)
                .map_err(TerminateCause::WriteDenied)?;
        }
        Opcode::ReadResponse => {
            let read = resources.reads.place(to, payload, is_last)?;
            resources.completions.extend(read);
        }
        _ => return Err(TerminateCause::Opcode),
    }
    Ok(())
}

fn start_read(
    body: &[u8],
    is_last: bool,
    resources: &mut StreamResources,
) -> Result<(), TerminateCause> {
    let request = ReadRequest::parse(body).filter(|_| is_last);
    let request = request.ok_or(TerminateCause::Malformed)?;
    resources
        .memory
        .readable(request.source)
        .map_err(TerminateCause::ReadDenied)?;
    resources.reads.handle_request(request)
}

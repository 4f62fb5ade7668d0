//! Two connected ends in one process.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use crate::connection::{Channel, Connection};
use crate::ib::memory::MemoryTable;
use crate::work::{Completion, Memory, Segment, Work};
use crate::{Config, Error, Pool, Status};

pub(crate) fn new(config: &Config, a: &[u8], b: &[u8]) -> (Connection, Connection) {
    let sides = Arc::<Mutex<[Side; 2]>>::default();
    let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let end = |index, data: &[u8]| {
        let (sides, receive_bytes) = (sides.clone(), config.receive_bytes);
        Connection::new(
            End {
                sides,
                index,
                receive_bytes,
            },
            addr,
            data.to_vec(),
            Pool::default(),
        )
    };
    (end(0, b), end(1, a))
}

#[derive(Default)]
struct Side {
    memory: MemoryTable,
    completions: VecDeque<Completion>,
    ended: Option<Option<Status>>,
    waker: Option<Waker>,
}

struct End {
    sides: Arc<Mutex<[Side; 2]>>,
    index: usize,
    receive_bytes: usize,
}

impl End {
    fn execute(&self, work: Work, us: &mut Side, peer: &mut Side) -> Result<(), Status> {
        match work {
            Work::Send {
                id,
                data,
                invalidate,
            } => {
                if data.len() > self.receive_bytes {
                    return Err(Status::RemoteInvalidRequest);
                }
                if let Some(key) = invalidate {
                    peer.memory.invalidate(key).ok_or(Status::RemoteAccess)?;
                }
                peer.completions.push_back(Completion::Received {
                    data,
                    invalidated: invalidate,
                });
                us.completions.push_back(Completion::Sent { id });
            }
            Work::Write { data, to } => {
                let len = u32::try_from(data.len())
                    .ok()
                    .filter(|&len| len <= to.len)
                    .ok_or(Status::LocalLength)?;
                peer.memory
                    .writable(Segment { len, ..to })
                    .ok_or(Status::RemoteAccess)?
                    .copy_from_slice(&data);
            }
            Work::Read {
                id,
                mut into,
                parts,
            } => {
                for (offset, from) in parts {
                    let data = peer.memory.readable(from).ok_or(Status::RemoteAccess)?;
                    into.get_mut(offset..offset + data.len())
                        .ok_or(Status::LocalLength)?
                        .copy_from_slice(data);
                }
                us.completions
                    .push_back(Completion::Read { id, buffer: into });
            }
            Work::Revoke { id, key } => us.completions.push_back(Completion::Revoked {
                id,
                buffer: us.memory.revoke(key),
            }),
        }
        Ok(())
    }
}

impl Channel for End {
    fn supports_remote_invalidation(&self) -> bool {
        true
    }

    fn post(&mut self, work: Work) {
        let mut sides = self.sides.lock().unwrap();
        let [us, peer] = sides
            .get_disjoint_mut([self.index, 1 - self.index])
            .unwrap();
        if us.ended.is_none()
            && let Err(status) = self.execute(work, us, peer)
        {
            us.ended = Some(Some(status));
            peer.ended = Some(None);
        }
        sides
            .iter_mut()
            .filter_map(|side| side.waker.take())
            .for_each(Waker::wake);
    }

    fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.sides.lock().unwrap()[self.index].memory.expose(memory)
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>> {
        let us = &mut self.sides.lock().unwrap()[self.index];
        match (us.completions.pop_front(), us.ended) {
            (Some(completion), _) => Poll::Ready(Ok(completion)),
            (None, Some(status)) => {
                Poll::Ready(Err(status.map_or(Error::Disconnected, Error::Failed)))
            }
            (None, None) => {
                us.waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    fn poll_close(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let peer = &mut self.sides.lock().unwrap()[1 - self.index];
        peer.ended.get_or_insert(None);
        peer.waker.take().into_iter().for_each(Waker::wake);
    }
}

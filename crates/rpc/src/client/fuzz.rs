//! A server with no socket, for the `client` target in `fuzz/`. In a fuzzing build every connection
//! goes to it, whatever address a reply may have led the client to.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::task::{Context, Poll};

use bytes::Bytes;
use flitfs_runtime::Pool;
use flitfs_xdr::Message;

use super::connect::Connector;
use super::{Client, Config};
use crate::Error;
use crate::transport::{CallOutcome, RawReply, ReplySize, Requester, RequesterEvent};

/// Returns the reply to a call, or `None` to break the connection.
type Answerer = Box<dyn FnMut(&Bytes) -> Option<Bytes>>;

thread_local!(static ANSWERER: RefCell<Answerer> = RefCell::new(Box::new(|_| None)));

/// Sets what answers the clients that run on this thread.
pub fn answer_with(answerer: impl FnMut(&Bytes) -> Option<Bytes> + 'static) {
    ANSWERER.set(Box::new(answerer));
}

pub(super) async fn connect(config: &Config) -> Result<Client, Error> {
    Client::start(InProcess::default(), config).await
}

#[derive(Default)]
struct InProcess {
    pool: Pool,
    answers: VecDeque<CallOutcome>,
}

impl Connector for InProcess {
    type Requester = Self;

    async fn connect(&mut self) -> Result<Self, Error> {
        Ok(Self::default())
    }

    async fn close(_: Self) {}
}

impl Requester for InProcess {
    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn credits(&self) -> usize {
        16
    }

    fn send(&mut self, xid: u32, call: &Message, _: &ReplySize) -> Result<(), Error> {
        let call = call.clone().into_bytes()?;
        let reply = ANSWERER.with_borrow_mut(|answerer| answerer(&call));
        let reply = Ok(RawReply::whole(reply.ok_or(Error::Disconnected)?));
        self.answers.push_back(CallOutcome { xid, reply });
        Ok(())
    }

    fn poll_event(&mut self, _: &mut Context<'_>) -> Poll<Result<RequesterEvent, Error>> {
        let answer = self.answers.pop_front();
        answer.map_or(Poll::Pending, |answer| {
            Poll::Ready(Ok(RequesterEvent::Ended(answer)))
        })
    }

    fn reverse_bytes_max(&self) -> usize {
        8192
    }

    fn answer_callback(&mut self, _: u32, _: &Message) -> Result<(), Error> {
        Ok(())
    }
}

#[tokio::test]
async fn calls_reach_the_answerer() {
    answer_with(|call| {
        Some(
            [&call[..4], &[0, 0, 0, 1], &[0; 16], &[7; 4]]
                .concat()
                .into(),
        )
    });
    let client = connect(&Config::default()).await.unwrap();
    let procedure = crate::Procedure {
        program: 1,
        version: 1,
        number: 1,
    };
    let reply = client.call(procedure, &crate::Credential::None, &(), ReplySize::new(4));
    assert_eq!(reply.await.unwrap().decode(), Ok([7u8; 4]));
}

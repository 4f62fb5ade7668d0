//! The task behind a client. It owns the connection and the [`CallTable`], obeys the client's
//! commands, and replaces a broken connection as soon as there is a call to send.

use std::pin::pin;
use std::sync::Arc;

use flitfs_rdma::Counters;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{self, Instant};
use tracing::debug;

use super::Config;
use super::calls::{CallTable, ConnectionStatus, Request};
use super::connect::{Connector, TcpConnector};
use crate::Error;
use crate::transport::Requester;

/// What a client tells its driver.
pub(super) enum Command {
    Stop,
    /// Switch from RDMA to TCP. This is sent at most once.
    UseTcp(TcpConnector),
    Reconnect,
    Count(oneshot::Sender<Option<Counters>>),
}

pub(super) struct Driver<C: Connector> {
    connector: C,
    requester: Option<C::Requester>,
    calls: CallTable,
}

impl<C: Connector> Driver<C> {
    pub(super) fn new(
        connector: C,
        requester: C::Requester,
        requests: mpsc::Receiver<Request>,
        config: &Config,
        status: Arc<ConnectionStatus>,
    ) -> Self {
        Self {
            connector,
            requester: Some(requester),
            calls: CallTable::new(requests, config, status),
        }
    }

    /// Runs until it is told to stop or the client is dropped. It drops `commands` only once the
    /// connection is closed, which is what [`Client::close`](super::Client::close) waits for.
    pub(super) async fn run(mut self, mut commands: mpsc::Receiver<Command>) {
        let Some(Command::UseTcp(connector)) = self.work_until_command(&mut commands).await else {
            return self.close().await;
        };
        let mut calls = self.calls;
        drop(self.requester);
        calls.requeue(Error::Disconnected);
        let mut tcp = Driver {
            connector,
            requester: None,
            calls,
        };
        tcp.work_until_command(&mut commands).await;
        tcp.close().await;
    }

    async fn work_until_command(
        &mut self,
        commands: &mut mpsc::Receiver<Command>,
    ) -> Option<Command> {
        loop {
            let command = tokio::select! {
                biased;
                command = commands.recv() => command,
                () = self.work() => None,
            };
            match command {
                Some(Command::Reconnect) => {
                    if self.requester.take().is_some() {
                        self.calls.requeue(Error::Disconnected);
                    }
                }
                Some(Command::Count(sender)) => {
                    let requester = self.requester.as_ref();
                    _ = sender
                        .send(requester.map_or(Some(Counters::default()), Requester::counters));
                }
                _ => return command,
            }
        }
    }

    async fn close(self) {
        drop(self.calls);
        if let Some(requester) = self.requester {
            C::close(requester).await;
        }
    }

    async fn work(&mut self) {
        loop {
            if let Some(requester) = &mut self.requester {
                let Err(error) = self.calls.exchange(requester).await;
                debug!("connection ended: {error}");
                self.requester = None;
                self.calls.requeue(error);
            }
            if !self.calls.wait_for_call().await {
                return;
            }
            self.reconnect().await;
        }
    }

    async fn reconnect(&mut self) {
        let pause = self.calls.pause();
        let mut attempt = pin!(async {
            time::sleep(pause).await;
            self.connector.connect().await
        });
        let result = loop {
            let next_check = self.calls.suspensions.next_check();
            let wake_at = self.calls.deadline().min(next_check);
            let finished = time::timeout_at(wake_at, &mut attempt).await;
            self.calls.discount_suspension();
            match finished {
                Ok(result) => break result,
                Err(_) if Instant::now() >= self.calls.deadline() => return self.calls.time_out(),
                Err(_) => {}
            }
        };
        match result {
            Ok(requester) => {
                self.requester = Some(requester);
                let connections = &self.calls.status.connections;
                connections.send_modify(|count| *count += 1);
            }
            Err(error) => self.calls.note_failure(error),
        }
    }
}

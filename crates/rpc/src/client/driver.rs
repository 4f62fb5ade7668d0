//! The task behind a client. It owns the connection and the [`CallTable`], obeys the client's
//! commands, and replaces a broken connection as soon as there is a call to send.

use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::pin;
use std::sync::Arc;

use flitfs_rdma::Counters;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{self, Instant};
use tracing::debug;

use super::Config;
use super::calls::CallTable;
use super::connect::{Connector, TcpConnector};
use super::request::{ConnectionStatus, Request};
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

    /// Returns the command that ends the work on this transport, or `None` if no call or command can
    /// ever come.
    async fn work_until_command(
        &mut self,
        commands: &mut mpsc::Receiver<Command>,
    ) -> Option<Command> {
        loop {
            let flow = match self.requester {
                Some(_) => self.while_connected(commands).await,
                None => self.while_disconnected(commands).await,
            };
            if let Break(command) = flow {
                return command;
            }
        }
    }

    /// Exchanges calls until the connection ends or a command comes.
    async fn while_connected(
        &mut self,
        commands: &mut mpsc::Receiver<Command>,
    ) -> ControlFlow<Option<Command>> {
        let requester = self.requester.as_mut().expect("it is connected");
        let error = tokio::select! {
            biased;
            command = commands.recv() => match command {
                Some(Command::Reconnect) => Error::Disconnected,
                Some(Command::Count(sender)) => {
                    _ = sender.send(requester.counters());
                    return Continue(());
                }
                _ => return Break(command),
            },
            () = self.connector.invalidated() => Error::Disconnected,
            Err(error) = self.calls.exchange(requester) => error,
        };
        debug!("connection ended: {error}");
        self.requester = None;
        self.calls.status.is_connected.send_replace(false);
        self.calls.requeue(error);
        Continue(())
    }

    /// Waits for a call, and makes one attempt to connect. A command that leaves the work going
    /// must not start that attempt afresh, or regular commands would keep it from ever finishing.
    async fn while_disconnected(
        &mut self,
        commands: &mut mpsc::Receiver<Command>,
    ) -> ControlFlow<Option<Command>> {
        let mut attempt = pin!(async {
            if !self.calls.wait_for_call().await {
                return Break(None);
            }
            self.reconnect().await;
            Continue(())
        });
        loop {
            tokio::select! {
                biased;
                command = commands.recv() => match command {
                    Some(Command::Reconnect) => {}
                    Some(Command::Count(sender)) => _ = sender.send(Some(Counters::default())),
                    _ => return Break(command),
                },
                flow = &mut attempt => return flow,
            }
        }
    }

    async fn close(self) {
        drop(self.calls);
        if let Some(requester) = self.requester {
            C::close(requester).await;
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
                self.calls.status.is_connected.send_replace(true);
                let connections = &self.calls.status.connections;
                connections.send_modify(|count| *count += 1);
            }
            Err(error) => self.calls.note_failure(error),
        }
    }
}

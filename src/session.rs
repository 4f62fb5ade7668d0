//! What every client command shares: its runtime, its connections, and the clean-up at its end.

use std::cell::RefCell;
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;
use std::{future, io, panic};

use flitfs_client::{Client, Options, Transport, Url};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::warn;

use crate::connection_args::ConnectionArgs;
use crate::signals::Signals;

/// A command that works on servers.
pub(crate) trait Command: clap::Args {
    /// The default of `--timeout`, if it is not the library's.
    const TIMEOUT: Option<Duration> = None;

    async fn run(self, session: &Session) -> anyhow::Result<()>;
}

/// A command's own arguments, and the options for reaching a server.
#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct WithServer<C: Command> {
    #[command(flatten)]
    command: C,
    #[command(flatten)]
    connection: ConnectionArgs,
    #[command(flatten)]
    capture: crate::capture::Args,
}

impl<C: Command> WithServer<C> {
    /// Runs the command. A signal cancels the command, and ends the process after the clean-up. A
    /// second signal ends the process at once.
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let options = self.connection.options(C::TIMEOUT)?;
        let is_opa = options.transport == Some(Transport::Opa);
        let session = Session {
            options,
            task: RefCell::default(),
            connecting: RefCell::default(),
            clients: RefCell::default(),
            scratch: RefCell::default(),
        };
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().build()?;
        let result = runtime.block_on(async {
            let mut signals = Signals::stop()?;
            let capture = self.capture.start(is_opa, session.options.clear_rdma)?;
            let (result, mut caught) = tokio::select! {
                result = self.command.run(&session) => (result, None),
                signal = signals.next() => (Ok(()), Some(signal)),
            };
            let clean_up_deadline = async move {
                match caught {
                    Some(_) => tokio::time::sleep(CLEAN_UP_TIMEOUT).await,
                    None => future::pending().await,
                }
            };
            tokio::select! {
                () = session.close() => {}
                () = clean_up_deadline => {
                    warn!("gave up cleaning up: temporary files may be left");
                    let _ = timeout(DISCONNECT_TIMEOUT, session.close_now()).await;
                }
                signal = signals.next() => caught = Some(signal),
            }
            drop(capture);
            if let Some(signal) = caught {
                signal.end_process()?;
            }
            result
        });
        runtime.shutdown_background();
        result
    }
}

/// A command's connections, and all else that must be cleaned up when the command ends.
pub(crate) struct Session {
    options: Options,
    /// The work of [`Self::run_to_completion`].
    task: RefCell<Option<JoinHandle<()>>>,
    /// A connection that is still being made.
    connecting: RefCell<Option<JoinHandle<flitfs_client::Result<Client>>>>,
    clients: RefCell<Vec<Client>>,
    /// The file of [`Self::remove_at_end`].
    scratch: RefCell<Option<(Client, PathBuf)>>,
}

impl Session {
    /// Returns a client that is closed when the command ends. It shares the first client's
    /// connection where it can.
    pub(crate) async fn connect(&self, url: &Url) -> flitfs_client::Result<Client> {
        let first = self.clients.borrow().first().cloned();
        let client = match first {
            Some(first) => first.connect_also(url).await?,
            None => self.connect_first(url).await?,
        };
        self.clients.borrow_mut().push(client.clone());
        Ok(client)
    }

    /// Like `connect`, but shares no connection.
    pub(crate) async fn connect_unshared(&self, url: &Url) -> flitfs_client::Result<Client> {
        let client = self.connect_first(url).await?;
        self.clients.borrow_mut().push(client.clone());
        Ok(client)
    }

    /// Connects in a task that outlives an interruption. The server may already hold state for this
    /// client, which only closing the finished client releases.
    async fn connect_first(&self, url: &Url) -> flitfs_client::Result<Client> {
        let url = url.clone();
        let options = self.options.clone();
        let task = tokio::spawn(async move { Client::connect(&url, &options).await });
        self.connecting.replace(Some(task));
        let joined = future::poll_fn(|cx| {
            let mut task = self.connecting.borrow_mut();
            Pin::new(task.as_mut().expect("it was just put there")).poll(cx)
        });
        let joined = joined.await;
        self.connecting.take();
        joined.unwrap_or_else(|error| panic::resume_unwind(error.into_panic()))
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    /// Runs `work` to its end even if the command is interrupted, so that `work` can clean up.
    pub(crate) async fn run_to_completion<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let (sender, result) = oneshot::channel();
        self.task
            .replace(Some(tokio::spawn(async { drop(sender.send(work.await)) })));
        Ok(result.await?)
    }

    /// Arranges for a file to be removed when the command ends, even after a failure or a signal.
    pub(crate) fn remove_at_end(&self, client: &Client, path: PathBuf) {
        self.scratch.replace(Some((client.clone(), path)));
    }

    async fn close(&self) {
        if let Some(task) = self.task.take() {
            // If the task panicked, the command has failed already.
            let _ = task.await;
        }
        if let Some((client, path)) = self.scratch.take()
            && let Err(error) = client.remove_file(path).await
            && error.kind() != io::ErrorKind::NotFound
        {
            warn!(
                "a scratch file may be left: {}",
                crate::advice::explain(&error)
            );
        }
        if let Some(task) = self.connecting.take()
            && let Ok(Ok(Ok(client))) = timeout(DISCONNECT_TIMEOUT, task).await
        {
            self.clients.borrow_mut().push(client);
        }
        let clients = self.clients.borrow().clone();
        for client in clients {
            client.close().await;
        }
    }

    async fn close_now(&self) {
        for client in self.clients.take() {
            client.close_now().await;
        }
    }
}

const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough for the few calls that end a session, if the server answers.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);

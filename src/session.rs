//! What every client command shares: its options, its runtime, and an orderly end.

use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;
use std::{future, io, panic};

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::{ValueEnum, value_parser};
use flitfs_client::{Client, Lid, Options, Transport, Url, Version};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::warn;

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
    options: ConnectionArgs,
    #[command(flatten)]
    capture: crate::capture::Args,
}

impl<C: Command> WithServer<C> {
    /// Runs the command. A signal drops it, and takes effect once we have cleaned up.
    pub(crate) fn run(self) -> anyhow::Result<()> {
        let mut options = self.options;
        let is_opa = options.transport == TransportChoice::Opa;
        anyhow::ensure!(
            is_opa || (options.lid.is_none() && options.opa_port.is_none()),
            "--lid and --opa-port need --transport opa"
        );
        options.timeout = options.timeout.or(C::TIMEOUT);
        let session = Session {
            options: options.into(),
            task: RefCell::default(),
            connecting: RefCell::default(),
            clients: RefCell::default(),
            scratch: RefCell::default(),
        };
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().build()?;
        let result = runtime.block_on(async {
            let mut signals = Signals::new()?;
            let capture = self.capture.start(is_opa)?;
            let (result, mut caught) = tokio::select! {
                result = self.command.run(&session) => (result, None),
                number = signals.next() => (Ok(()), Some(number)),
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
                number = signals.next() => caught = Some(number),
            }
            drop(capture);
            if let Some(number) = caught {
                // Dying of the signal is what tells a shell to stop its script too.
                signal_hook::low_level::emulate_default_handler(number)?;
            }
            result
        });
        runtime.shutdown_background();
        result
    }
}

/// A command's connections.
pub(crate) struct Session {
    options: Options,
    task: RefCell<Option<JoinHandle<()>>>,
    connecting: RefCell<Option<JoinHandle<flitfs_client::Result<Client>>>>,
    clients: RefCell<Vec<Client>>,
    scratch: RefCell<Option<(Client, PathBuf)>>,
}

impl Session {
    /// Connects until the command ends.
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

    /// It goes on if the command is interrupted, since the server may know of us already.
    async fn connect_first(&self, url: &Url) -> flitfs_client::Result<Client> {
        let (url, options) = (url.clone(), self.options.clone());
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

    /// Does `work`, which cleans up after itself, to its end even if the command is interrupted.
    pub(crate) async fn run_to_completion<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let (sender, result) = oneshot::channel();
        self.task
            .replace(Some(tokio::spawn(async { drop(sender.send(work.await)) })));
        Ok(result.await?)
    }

    /// Has a file removed when the command ends, however it does.
    pub(crate) fn remove_at_end(&self, client: &Client, path: PathBuf) {
        self.scratch.replace(Some((client.clone(), path)));
    }

    async fn close(&self) {
        if let Some(task) = self.task.take() {
            // If it panicked, the command has failed already.
            let _ = task.await;
        }
        if let Some((client, path)) = self.scratch.take()
            && let Err(error) = client.remove_file(path).await
            && error.kind() != io::ErrorKind::NotFound
        {
            warn!("a scratch file may be left: {error}");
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

/// Parses a URL whose path need not be UTF-8.
pub(crate) fn url() -> impl TypedValueParser<Value = Url> {
    OsStringValueParser::new().try_map(Url::parse)
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connection options")]
struct ConnectionArgs {
    /// What carries the calls; a named transport is used or the command fails
    #[arg(long, value_enum, default_value_t = TransportChoice::Auto)]
    transport: TransportChoice,
    /// How long `auto` waits for an RDMA transport before it takes the next [default: 0.4]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    rdma_wait: Option<Duration>,
    /// The version of NFS to use or fail [default: the highest that reaches the path]
    #[arg(long, value_name = "VERSION", value_parser = version())]
    nfs_version: Option<Version>,
    /// The server's RDMA port
    #[arg(long, value_name = "N", default_value_t = Options::default().rdma_port, value_parser = port())]
    rdma_port: u16,
    /// The UDP port on which a flitfs server takes RoCE
    #[arg(long, value_name = "N", default_value_t = Options::default().udp_port, value_parser = port())]
    udp_port: u16,
    /// The UDP port on which a flitfs server takes Omni-Path [default: 4793]
    #[arg(long, value_name = "N", value_parser = port())]
    opa_port: Option<u16>,
    /// This end's Omni-Path LID; 0xc000 or more at either end selects 16B packets [default: 2]
    #[arg(long)]
    lid: Option<Lid>,
    /// The TCP port of the MOUNT service [default: the NFS port, or what rpcbind says]
    #[arg(long, value_name = "N", value_parser = port())]
    mount_port: Option<u16>,
    /// The user to act as [default: yours]
    #[arg(long, value_name = "N")]
    uid: Option<u32>,
    /// The group to act as [default: yours]
    #[arg(long, value_name = "N")]
    gid: Option<u32>,
    /// How long to go on trying while the server does not answer [default: 60; probe: 2 for each step]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// The most calls in flight at once [default: as many as the server allows]
    #[arg(long, value_name = "N")]
    max_calls: Option<NonZeroUsize>,
    /// When RDMA chunks include XDR padding
    #[arg(long, value_name = "WHEN", value_enum, default_value_t = Padding::Auto)]
    xdr_padding: Padding,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TransportChoice {
    Auto,
    Verbs,
    Roce,
    Iwarp,
    Opa,
    Tcp,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Padding {
    Auto,
    Always,
}

impl From<ConnectionArgs> for Options {
    fn from(given: ConnectionArgs) -> Self {
        let mut options = Self::default();
        options.transport = match given.transport {
            TransportChoice::Auto => None,
            TransportChoice::Verbs => Some(Transport::Verbs),
            TransportChoice::Roce => Some(Transport::Roce),
            TransportChoice::Iwarp => Some(Transport::Iwarp),
            TransportChoice::Opa => Some(Transport::Opa),
            TransportChoice::Tcp => Some(Transport::Tcp),
        };
        options.rdma_wait = given.rdma_wait.unwrap_or(options.rdma_wait);
        options.nfs_version = given.nfs_version;
        options.rdma_port = given.rdma_port;
        options.udp_port = given.udp_port;
        options.opa.udp_port = given.opa_port.unwrap_or(options.opa.udp_port);
        options.opa.lid = given.lid;
        options.mount_port = given.mount_port;
        options.uid = given.uid;
        options.gid = given.gid;
        options.timeout = given.timeout.unwrap_or(options.timeout);
        options.calls_max = given.max_calls;
        options.always_pad = given.xdr_padding == Padding::Always;
        options
    }
}

fn version() -> impl TypedValueParser<Value = Version> {
    let versions = [Version::V3, Version::V4_1, Version::V4_2];
    PossibleValuesParser::new(versions.map(Version::name)).try_map(move |name| {
        let named = versions.into_iter().find(|version| version.name() == name);
        named.ok_or("no such version")
    })
}

fn port() -> impl TypedValueParser<Value = u16> {
    value_parser!(u16).range(1..)
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|n| (0.001..=1e8).contains(n));
    let seconds = seconds.ok_or("expected a number of seconds from 0.001 to 100000000")?;
    Ok(Duration::from_secs_f64(seconds))
}

const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// Time for a few calls to a server that answers.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);

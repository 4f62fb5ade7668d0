//! The process that serves a mount: connecting, mounting, and saving everything at the end.

use std::fs::File;
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::path::Path;
use std::pin::pin;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, future, io, mem, panic, thread};

use anyhow::{Context, Result, anyhow, bail};
use flitfs_client::mount::Node;
use flitfs_client::{Client, Error, Follow, Metadata, Options, Transport, Url, escape};
use flitfs_fuse::{MountError, Mounted, Session};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{dup2_stdin, dup2_stdout, setsid};
use rustix::process::{getegid, geteuid};
use tokio::time::timeout;
use tracing::warn;

use super::channel::{Report, ToParent};
use super::control::Listener;
use super::log::Log;
use super::{Args, mount_point, sys};
use crate::signals::Signals;
use crate::{Reported, advice, limits};

/// What ends a mount, other than being unmounted.
pub(super) enum Lifetime {
    /// SIGINT, SIGTERM or SIGHUP.
    Foreground,
    /// SIGINT or SIGTERM, or the end of the parent before the mount works.
    Background(ToParent),
    /// Only the parent, so that a command which is signalled together with the daemon can still
    /// save its state.
    Command(ToParent),
}

pub(super) fn run(args: &Args, lifetime: Lifetime) -> Result<()> {
    let mut options = args.connection.options(None)?;
    options.hard = true;
    lifetime.leave_caller()?;
    limits::prepare()?;
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // Threads that share one connection spend more on waking each other than they gain.
    builder.worker_threads(options.connections.clamp(1, cores));
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(async {
        let _capture = args.capture.start(
            options.transport == Some(Transport::Opa),
            options.clear_rdma,
        )?;
        let daemon = Daemon {
            args,
            signals: lifetime.signals()?,
            lifetime,
        };
        daemon.run(&options).await
    });
    // Requests arrive for as long as the process lives, and would panic without their runtime.
    mem::forget(runtime);
    result
}

impl Lifetime {
    /// Lets go of the caller's descriptors, except for standard error.
    fn leave_caller(&self) -> io::Result<()> {
        let Some(parent) = self.parent() else {
            return Ok(());
        };
        let blocked = match self {
            Self::Command(_) => SigSet::all(),
            _ => SigSet::from(Signal::SIGHUP),
        };
        // Every thread inherits this.
        blocked.thread_set_mask()?;
        sys::close_inherited_descriptors(parent.as_fd())?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null)?;
        Ok(dup2_stdout(&null)?)
    }

    fn signals(&self) -> io::Result<Signals> {
        match self {
            Self::Foreground => Signals::stop(),
            Self::Background(_) => Signals::stop_without_hangup(),
            Self::Command(_) => Ok(Signals::none()),
        }
    }

    fn parent(&self) -> Option<&ToParent> {
        match self {
            Self::Foreground => None,
            Self::Background(parent) | Self::Command(parent) => Some(parent),
        }
    }
}

struct Daemon<'a> {
    args: &'a Args,
    lifetime: Lifetime,
    signals: Signals,
}

impl Daemon<'_> {
    async fn run(mut self, options: &Options) -> Result<()> {
        let (client, root) = tokio::select! {
            connected = connect(&self.args.source.url, &self.args.dir, options) => connected?,
            signal = self.signals.next() => return Ok(signal.end_process()?),
            closed = or_never(self.lifetime.parent().map(ToParent::closed)) => {
                closed?;
                bail!(Reported)
            }
        };
        // The log is opened before mounting, since the mount may cover the log's directory.
        let is_background = matches!(self.lifetime, Lifetime::Background(_));
        let log = is_background.then(|| Log::open(&self.args.dir));
        let result = match self.mount(&client, &root) {
            Ok(session) => self.serve(session, &client, log.as_ref()).await,
            Err(error) => {
                log.into_iter().for_each(Log::remove_if_empty);
                client.close().await;
                return Err(error);
            }
        };
        // After an error the log is kept even if it is empty, as `main` will write the error to it.
        if let (Some(log), Ok(())) = (log, &result) {
            log.remove_if_empty();
        }
        result
    }

    fn mount(&self, client: &Client, root: &Node) -> Result<Session> {
        let dir = &self.args.dir;
        let mut options = self.args.mount_options();
        let failure = || format!("cannot mount on {}", escape(dir));
        let reservation = mount_point::reserve(dir).with_context(failure)?;
        let mounted = Session::mount(client.mount(), root, dir, options.clone());
        drop(reservation);
        let mounted = match (mounted, &self.lifetime) {
            (
                Err(MountError::NoHelper | MountError::HelperUnprivileged),
                Lifetime::Command(parent),
            ) => {
                // The daemon stays outside the namespace, where it still knows the user's groups.
                parent.send(Report::NeedsDevice)?;
                let device = parent.receive_device()?.ok_or(Reported)?;
                options.shown_owner = Some((geteuid().as_raw(), getegid().as_raw()));
                Session::serve(client.mount(), root, device, options)
            }
            (mounted, _) => mounted,
        };
        mounted.with_context(failure)
    }

    async fn serve(&mut self, session: Session, client: &Client, log: Option<&Log>) -> Result<()> {
        end_on_panic(session.mounted().cloned());
        env::set_current_dir("/")?;
        if self.lifetime.parent().is_some() {
            // This must follow the mounting. An automounter lets only its own process group reach
            // the mount point, and would keep us waiting there once we had left that group.
            setsid()?;
        }
        let listener = session.mounted().map(Listener::bind).transpose()?;
        if let Some(log) = log {
            log.replace_stderr()?;
        }
        let report = |parent: &ToParent| parent.send(Report::Mounted).is_ok();
        let is_wanted = self.lifetime.parent().is_none_or(report);
        let is_signalled = is_wanted && self.wait(&session, listener.as_ref()).await;
        if let Some(listener) = &listener {
            listener.stop_accepting();
        }
        let result = self.close(session, client, is_signalled).await;
        if let Some(listener) = listener {
            let error = result.as_ref().err();
            let error = error.map(|error| advice::explain(error.as_ref()));
            listener.report(error).await;
        }
        result
    }

    /// Waits until the mount is to end. Returns whether that is because of a signal.
    async fn wait(&mut self, session: &Session, listener: Option<&Listener>) -> bool {
        let command_end = match &self.lifetime {
            Lifetime::Command(parent) => Some(parent.closed()),
            _ => None,
        };
        tokio::select! {
            () = session.unmounted() => false,
            () = or_never(listener.map(Listener::end_requested)) => false,
            Ok(()) = or_never(command_end) => false,
            _ = self.signals.next() => true,
        }
    }

    /// Saves everything and disconnects, unless a second signal comes before the data is safe.
    async fn close(&mut self, session: Session, client: &Client, is_signalled: bool) -> Result<()> {
        let signals = &mut self.signals;
        let mut second_signal = pin!(async {
            if !is_signalled {
                signals.next().await;
                warn!("{STILL_SAVING}");
            }
            let repeats = async {
                loop {
                    signals.next().await;
                }
            };
            _ = timeout(SIGNAL_REPEAT_WINDOW, repeats).await;
            signals.next().await
        });
        let saved = tokio::select! {
            saved = session.close() => saved,
            _ = &mut second_signal => bail!(GAVE_UP),
        };
        tokio::select! {
            () = client.close() => {}
            _ = second_signal => {}
        }
        let saved = saved.map_err(|cause| Error::new(&self.args.source.url, cause));
        saved.context("data that was written could not be saved")
    }
}

/// Connects, and looks up the directory to mount.
async fn connect(url: &Url, dir: &Path, options: &Options) -> Result<(Client, Node)> {
    let mount_point = Metadata::try_from(&dir.metadata()?)?;
    let client = Client::connect(url, options).await?;
    let mount = client.mount();
    let lookup = async {
        let root = mount.resolve(url.path(), Follow::Yes);
        tokio::try_join!(root, mount.metadata(mount.root()))
    };
    // The calls of a hard client have no time limit of their own.
    let error = match timeout(options.timeout, lookup).await {
        // A server on this machine would follow its export into the mount, and wait for itself.
        Ok(Ok((_, export)))
            if (export.inode, export.version()) == (mount_point.inode, mount_point.version()) =>
        {
            anyhow!(
                "cannot mount on {}: it is the directory that the server exports; choose another",
                escape(dir)
            )
        }
        Ok(Ok((root, _))) if root.metadata.is_dir() => return Ok((client, root)),
        Ok(Ok(_)) => anyhow!("{url}: not a directory; mount the directory that it is in"),
        Ok(Err(cause)) => Error::new(url, cause).into(),
        Err(_) => anyhow!("{url}: the server did not look up the path within --timeout"),
    };
    client.close().await;
    Err(error)
}

/// After a panic, requests might wait for ever for work that nobody does. The end of the process
/// makes the kernel fail them all, and every later call on a file that is open.
fn end_on_panic(mounted: Option<Mounted>) {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        print(info);
        warn!("the mount ends after a bug in flitfs, so data may not have been saved");
        let (sender, detached) = mpsc::channel();
        let mounted = mounted.clone();
        // Unmounting can wait for a request.
        _ = thread::Builder::new().spawn(move || sender.send(mounted.map(|it| it.detach())));
        _ = detached.recv_timeout(PANIC_UNMOUNT_TIMEOUT);
        signal_hook::low_level::exit(PANIC_STATUS);
    }));
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => future::pending().await,
    }
}

pub(super) const STILL_SAVING: &str =
    "still saving what was written; a second signal gives that data up";
pub(super) const GAVE_UP: &str = "ended by a second signal, so data may not have been saved";
/// Signals that come this soon after the first count as part of it. One request to stop often
/// arrives twice: timeout(1) signals its child and then its process group, and a hang-up comes from
/// both the shell and the kernel.
pub(super) const SIGNAL_REPEAT_WINDOW: Duration = Duration::from_secs(1);

const PANIC_UNMOUNT_TIMEOUT: Duration = Duration::from_secs(2);
/// The status with which any Rust program exits after a panic.
const PANIC_STATUS: i32 = 101;

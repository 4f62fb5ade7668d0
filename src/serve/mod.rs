//! `flitfs serve`.

mod advice;
mod args;
mod banner;
mod exports;
mod monitor;
mod ready_file;
mod security;
mod served;
mod shutdown;
mod status;
mod systemd;

use std::convert::Infallible;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use flitfs_client::Capture;
use flitfs_server::fs::{LocalFs, PrivateMounts, SharedState, StateDir};
use flitfs_server::{AnnounceError, Announcement, Builder, Exports, Server, tls};
use parking_lot::Mutex;
use sd_notify::NotifyState;

use self::advice::{explain, explain_state};
pub(crate) use self::args::Args;
use self::banner::Banner;
use self::monitor::Monitor;
use self::ready_file::ReadyFile;
use self::served::{Served, Source};
use self::shutdown::{ServerSlot, Shutdown, run_detached};
use crate::signals::Signals;

/// Serves until a signal stops it.
pub(crate) fn run(args: Args) -> Result<()> {
    if let Some(file) = args.exports.as_deref().filter(|_| args.check) {
        return exports::check(file);
    } else if let Some(file) = args.exports.as_deref().filter(|_| args.systemd_order) {
        return exports::print_systemd_order(file);
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let _entered = runtime.enter();
    let args = Arc::new(args);
    let (stop_signals, reload_signals) =
        if args.exports.is_some() || args.security.tls_cert.is_some() {
            (Signals::stop_without_hangup()?, Some(Signals::reload()?))
        } else {
            (Signals::stop()?, None)
        };
    let mut shutdown = Shutdown::new(stop_signals);

    args.check()?;
    let has_exports_file = args.exports.is_some();
    let (builder, tls) =
        args.security
            .apply(args.builder(), args.requires_keys(), has_exports_file)?;
    if let Some(directory) = &args.dir {
        args.security.check_unserved(directory)?;
        // Report bad options before the state directory is made. The back end is not open yet, so
        // assume that it can act as any user.
        let lenient = builder.clone().acts_as_caller(true);
        lenient.check().map_err(explain)?;
    }
    let ready_file = args
        .ready_file
        .as_deref()
        .map(ReadyFile::reserve)
        .transpose()?;
    let monitor = args.metrics.map(Monitor::bind).transpose()?;
    let metrics = monitor.as_ref().map(|monitor| monitor.addr);

    let own_args = args.clone();
    let started = shutdown.start(move || start(&own_args, builder));
    let (_capture, server, served) = runtime.block_on(started)?;
    let monitor = monitor.map(|monitor| monitor.start(&server)).transpose()?;
    let announcement = announce(&server, &args)?;
    print_to_stderr(
        &Banner {
            source: &served.source,
            args: &args,
            server: &server,
            announcement: announcement.as_ref(),
            metrics,
            certified_host: tls.as_ref().and_then(|tls| tls.host()),
        }
        .to_string(),
    );
    let status_socket = status::bind(served.state_dir.as_deref());
    let ready = ready_file
        .map(|file| file.publish(server.ports(), metrics.map(|addr| addr.port())))
        .transpose()?;
    notify(NotifyState::Ready);
    let stalls = server.stalls();
    let status = status::Responder {
        admin: server.admin(),
        served: &served,
        announcement: announcement.as_ref(),
    };
    let server = Arc::new(Mutex::new(Some(server)));
    let reloading = async {
        match reload_signals {
            Some(signals) => reload_at_each(signals, args.exports.as_deref(), tls, &server).await,
            None => std::future::pending().await,
        }
    };
    runtime.block_on(async {
        tokio::select! {
            () = shutdown.signalled() => {}
            never = reloading => match never {},
            never = status.run(status_socket) => match never {},
        }
    });
    notify(NotifyState::Stopping);
    drop((ready, announcement, monitor));
    runtime.block_on(shutdown.finish(server, &stalls))
}

/// Reloads the certificate and the exports file at each signal. All the signals that arrive during a
/// reload cause one more.
async fn reload_at_each(
    mut signals: Signals,
    file: Option<&Path>,
    tls: Option<tls::Server>,
    server: &ServerSlot,
) -> Infallible {
    loop {
        signals.next().await;
        notify(NotifyState::Reloading);
        let file = file.map(Path::to_owned);
        let tls = tls.clone();
        let server = server.clone();
        let reload = move || {
            match tls.as_ref().map(tls::Server::reload) {
                Some(Ok(())) => tracing::info!("reloaded the certificates"),
                Some(Err(error)) => tracing::error!("keeping the old certificates: {error}"),
                None => {}
            }
            if let Some(file) = file {
                exports::reload(&file, &server);
            }
        };
        if let Err(error) = run_detached(reload).await {
            tracing::error!("cannot reload: {error}");
        }
        notify(NotifyState::Ready);
    }
}

type Started = (Option<Capture>, Server, Served);

/// Starts the server and its capture. The capture file is opened only once the state directory is
/// locked, so that a second server cannot truncate the capture of one that is running.
fn start(args: &Args, builder: Builder) -> Result<Started> {
    match (&args.exports, &args.dir) {
        (Some(file), _) => start_exports(file, args, &builder),
        (None, Some(dir)) => start_directory(dir, args, builder),
        (None, None) => unreachable!("clap demands one of them"),
    }
}

fn start_directory(dir: &Path, args: &Args, builder: Builder) -> Result<Started> {
    let cannot_serve = || format!("cannot serve {dir:?}");
    let dir = dir.canonicalize().with_context(cannot_serve)?;
    let state = StateDir::open(&dir, args.state_dir.as_deref(), args.rw)
        .map_err(explain_state)
        .with_context(cannot_serve)?;
    report_key(state.path(), state.key_is_new());
    let first_state_dir = state.path().map(Path::canonicalize).transpose()?;
    let records = state
        .client_records()
        .map_err(explain_state)
        .with_context(cannot_serve)?;
    let mut builder = builder.key(state.key());
    if let Some(records) = records {
        builder = builder.client_records(records);
    }
    let fs = open_directory(&dir, state, args.crossmnt).with_context(cannot_serve)?;
    let acts_as_caller = fs.acts_as_caller();
    let capture = args
        .capture
        .start(args.serves_opa(), args.security.clear_rdma)?;
    let state_dir = args.state_dir.clone();
    let writable = args.rw;
    let crossmnt = args.crossmnt;
    let may_be_private = crossmnt || LocalFs::is_in_private_mount(&dir)?;
    let reopen = move |dir: &Path| {
        if !may_be_private && LocalFs::is_in_private_mount(dir)? {
            let why = "it has become a FUSE mount that is private to its owner; see --crossmnt";
            return Err(why.into());
        }
        let state = StateDir::open(dir, state_dir.as_deref(), writable).map_err(explain_state)?;
        let key = state.key();
        Ok((open_directory(dir, state, crossmnt)?, key))
    };
    let server = builder
        .acts_as_caller(acts_as_caller)
        .start_directory(&dir, fs, reopen);
    let served = Served {
        source: Source::Directory {
            dir,
            acts_as_caller,
        },
        state_dir: first_state_dir,
    };
    Ok((capture, server.map_err(explain)?, served))
}

fn open_directory(dir: &Path, state: StateDir, crossmnt: bool) -> Result<LocalFs> {
    if crossmnt {
        return Ok(LocalFs::open_with(dir, state, PrivateMounts::Serve)?);
    }
    let fs = LocalFs::open(dir, state)?;
    for path in fs.private_mounts()? {
        tracing::warn!(
            "{path:?} is left out, as a FUSE mount that is private to its owner; \
             to serve it, add --crossmnt"
        );
    }
    Ok(fs)
}

fn start_exports(file: &Path, args: &Args, builder: &Builder) -> Result<Started> {
    let exports = Exports::read(file)?;
    let state = SharedState::open(args.state_dir.as_deref()).map_err(explain_state)?;
    report_key(Some(state.path()), state.key_is_new());
    let state_dir = Some(state.path().canonicalize()?);
    let capture = args
        .capture
        .start(args.serves_opa(), args.security.clear_rdma)?;
    let server = builder.start_exports(&exports, state).map_err(explain)?;
    let file = file.to_owned();
    let exports = exports::served(&server);
    let source = Source::Exports { file, exports };
    Ok((capture, server, Served { source, state_dir }))
}

fn announce(server: &Server, args: &Args) -> Result<Option<Announcement>> {
    if !args.announces() {
        return Ok(None);
    }
    let error = match server.announce() {
        Ok(announcement) => return Ok(Some(announcement)),
        Err(error) => error,
    };
    let advice = match error {
        AnnounceError::Taken { .. } => "; stop that server, or if it is gone, restart rpcbind",
        AnnounceError::Port { .. } => "; start rpcbind, or serve as root",
        _ => "",
    };
    let error = format!("{:#}{advice}", anyhow!(error));
    anyhow::ensure!(!args.rpcbind, error);
    print_to_stderr(&format!(
        "NFSv3 clients must name the ports and cannot lock files, as {error}.\n"
    ));
    Ok(None)
}

/// Reports the server's state to systemd, if systemd started the server.
fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot write to NOTIFY_SOCKET: {error}");
    }
}

fn report_key(path: Option<&Path>, is_new: bool) {
    match path {
        None => print_to_stderr(
            "No state directory can be written, so clients must mount again after a restart. \
             To avoid that, add --state-dir.\n",
        ),
        Some(path) if is_new => print_to_stderr(&format!(
            "Made a new key for file handles in {path:?}. Mounts outlive a restart as long as it is kept.\n"
        )),
        Some(_) => {}
    }
}

/// Ignores a failure, because a server must not stop when nobody reads its standard error.
fn print_to_stderr(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

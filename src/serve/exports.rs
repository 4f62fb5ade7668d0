//! `flitfs serve --exports`: checking, reading and reloading the file.

use std::path::Path;

use anyhow::Result;
use flitfs_server::{Exports, Server};
use tracing::{error, info, warn};

use super::shutdown::ServerSlot;
use crate::{Reported, output, report};

/// Prints the exports of the file that can be served, and fails if the file has errors.
pub(super) fn check(file: &Path) -> Result<()> {
    let exports = Exports::read(file)?;
    for warning in exports.warnings() {
        report(&format_args!("warning: {warning}"));
    }
    exports.errors().iter().for_each(report);
    output::print(exports.to_string())?;
    if !exports.errors().is_empty() {
        return Err(Reported.into());
    }
    Ok(())
}

pub(super) fn print_systemd_order(file: &Path) -> Result<()> {
    let paths = Exports::read_paths(file);
    output::print(super::systemd::order_after_mounts(&paths))
}

/// Reads the file again and applies it. The server itself logs the exports that it leaves out.
pub(super) fn reload(file: &Path, server: &ServerSlot) {
    // Name look-ups can take any time, so read before locking: a shutdown needs the lock too.
    let exports = Exports::read_again(file);
    let server = server.lock();
    let Some(server) = &*server else { return };
    server.reload(&exports).expect(HAS_FILE);
    let exports = served(server);
    for client in server.unreachable_clients(&exports) {
        warn!("{client} cannot connect to any address that the server listens on; see --listen");
    }
    let count = count(&exports);
    if exports.errors().is_empty() {
        info!("reloaded {file:?}: {count}");
    } else {
        error!("reloaded {file:?}, but for the errors above: {count}");
    }
}

pub(super) fn served(server: &Server) -> Exports {
    server.exports().expect(HAS_FILE)
}

pub(super) fn count(exports: &Exports) -> String {
    match exports.paths().len() {
        1 => "1 export".to_owned(),
        count => format!("{count} exports"),
    }
}

const HAS_FILE: &str = "the server was started with an exports file";

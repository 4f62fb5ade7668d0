//! `--capture`, for the server and the client alike.

use std::path::PathBuf;

use anyhow::{Context, Result};
use flitfs_client::Capture;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// Write the software RDMA and TCP traffic to this pcap file, for Wireshark
    #[arg(long, value_name = "FILE", help_heading = "Connection options")]
    capture: Option<PathBuf>,
}

impl Args {
    /// Starts the capture, if one is wanted.
    pub(crate) fn start(&self, has_opa: bool, has_clear_rdma: bool) -> Result<Option<Capture>> {
        let Some(path) = &self.capture else {
            return Ok(None);
        };
        anyhow::ensure!(
            !has_clear_rdma,
            "--capture cannot be used with --clear-rdma: it would hold the session's ID, with which \
             its reader could act as the key's user"
        );
        let capture = if has_opa {
            Capture::start_for_opa(path)
        } else {
            Capture::start(path)
        };
        capture
            .map(Some)
            .with_context(|| format!("cannot capture to {path:?}"))
    }
}

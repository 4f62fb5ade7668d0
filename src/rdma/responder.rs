//! The listening end, which supplies data to whoever is allowed to ask.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use flitfs_rdma::{Completion, Config, Connection, Error, Listener, Provider};
use flitfs_runtime::RateLimitedLog;
use flitfs_server::IpNet;
use tokio::task::JoinSet;
use tracing::{debug, warn};

use super::protocol::{DEPTH_MAX, Operation, Parameters, Pattern, REPORTS_MAX, Report, Request};

/// Configures the listening end to accept UC as well as RC if the provider has both, and to receive
/// nothing larger than a request.
pub(super) fn configure(config: Config, provider: Provider) -> Config {
    Config {
        unreliable: provider.supports_unreliable(),
        receive_bytes: Request::BYTES_MAX,
        receive_depth: usize::from(DEPTH_MAX) + REPORTS_MAX,
        ..config
    }
}

/// Serves loopback and the `allowed` networks until the listener fails.
pub(super) async fn serve(mut listener: Listener, allowed: Vec<IpNet>) -> Result<Infallible> {
    let mut clients = JoinSet::new();
    let refusals = RateLimitedLog::new(REFUSAL_LOG_INTERVAL);
    loop {
        let request = listener.accept().await?;
        while clients.try_join_next().is_some() {}
        let peer = request.peer_addr().ip();
        match admit(request, &allowed, clients.len()) {
            Ok((connection, parameters)) => {
                clients.spawn(async move {
                    let Err(error) = supply(connection, parameters).await;
                    match error.downcast_ref() {
                        Some(Error::Disconnected) => debug!("{peer} has finished"),
                        _ => warn!("lost {peer}: {error:#}"),
                    }
                });
            }
            // Anyone can cause a refusal, so the log gets only so many.
            Err(error) => refusals.warn(format_args!("refused {peer}: {error:#}")),
        }
    }
}

fn admit(
    request: flitfs_rdma::Request,
    allowed: &[IpNet],
    clients: usize,
) -> Result<(Connection, Parameters)> {
    let peer = request.peer_addr().ip();
    ensure!(
        peer.is_loopback() || allowed.iter().any(|network| network.contains(&peer)),
        "that host is not allowed; to let it in, add --allow {peer}"
    );
    let parameters = Parameters::decode(request.private_data())
        .context("it does not ask as this version of `flitfs rdma connect` does")?;
    ensure!(
        clients < CLIENTS_MAX,
        "{CLIENTS_MAX} clients are connected already"
    );
    Ok((request.accept(&parameters.encode())?, parameters))
}

/// Every answer is a slice of one buffer, so a client costs no more than its transfer size.
async fn supply(mut connection: Connection, parameters: Parameters) -> Result<Infallible> {
    let pattern = Pattern::new(connection.pool(), parameters.size);
    let source = match parameters.operation {
        Operation::Read => Some(connection.expose_readable(pattern.bytes.clone())?),
        Operation::Send | Operation::Write => None,
    };
    let mut unfinished = 0;
    loop {
        let request = match connection.completion().await? {
            Completion::Received { data, .. } => Request::decode(&data),
            Completion::Sent { .. } => {
                unfinished -= 1;
                continue;
            }
            _ => None,
        };
        unfinished += 1;
        ensure!(
            unfinished <= UNFINISHED_MAX,
            "it asks for more than it takes"
        );
        match (request, connection.is_reliable()) {
            (Some(Request::Report(number)), _) => {
                let counters = connection.counters().unwrap_or_default().into();
                let report = Report {
                    number,
                    counters,
                    source,
                };
                connection.send(0, report.encode(), None);
            }
            (Some(Request::Transfer(number, None)), true) => {
                connection.send(0, pattern.slice(number), None);
            }
            (Some(Request::Transfer(number, None)), false) => {
                connection.send_with_immediate(0, pattern.slice(number), number);
            }
            (Some(Request::Transfer(number, Some(target))), true) => {
                connection.write(pattern.slice(number), target);
                connection.send(0, Bytes::new(), None);
            }
            (Some(Request::Transfer(number, Some(target))), false) => {
                connection.write_with_immediate(0, pattern.slice(number), target, number);
            }
            (None, _) => bail!("it sent something other than a request"),
        }
    }
}

const CLIENTS_MAX: usize = 8;
/// The most answers that may await their completion. It is well above a client's depth, because a
/// client's next request can overtake its acknowledgement of the last answer.
const UNFINISHED_MAX: usize = 16 * DEPTH_MAX as usize;
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(1);

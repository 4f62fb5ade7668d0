//! The checks on a new connection request (REQ), before the listener's owner sees it.

use std::net::SocketAddr;
use std::time::Duration;

use flitfs_runtime::RateLimitedLog;
use tokio::sync::mpsc;

use super::Endpoint;
use crate::addr::Path;
use crate::config::Config;
use crate::error::RejectReason;
use crate::ib::cm::message::{CmMessage, ConnectionParams, Route};
use crate::ib::{Mtu, Qpn, packet};
use crate::udp::framing::LinkAddress;
use crate::udp::socket;

/// What an endpoint needs to take connection requests for a listener.
pub(in crate::udp) struct ListenState {
    port: u16,
    config: Config,
    /// Which of the listener's endpoints this is.
    index: usize,
    requests: mpsc::Sender<QueuedRequest>,
    refusals: RateLimitedLog,
}

impl ListenState {
    pub(in crate::udp) fn new(
        port: u16,
        config: Config,
        index: usize,
        requests: mpsc::Sender<QueuedRequest>,
    ) -> Self {
        Self {
            port,
            config,
            index,
            requests,
            refusals: RateLimitedLog::new(REFUSAL_LOG_INTERVAL),
        }
    }

    /// Logs a refusal that an administrator can do something about.
    pub(super) fn log_rejection(
        &self,
        path: &Path,
        link: LinkAddress,
        route: &Route,
        reason: RejectReason,
    ) {
        let cause = match reason {
            RejectReason::NO_LISTENER => format!(
                "it asked for RDMA port {}; use port {}",
                route.port.unwrap_or(0),
                self.port
            ),
            RejectReason::BAD_MTU => format!(
                "its packets of {} bytes do not fit this host's link; give both ends the same MTU",
                route.mtu.map_or(0, Mtu::bytes)
            ),
            RejectReason::NO_RESOURCES => "too many connections; try again later".to_owned(),
            _ => return,
        };
        self.log_refusal(path, link, &cause);
    }

    pub(super) fn log_refusal(&self, path: &Path, link: LinkAddress, cause: &str) {
        let peer = path.source.ip();
        self.refusals
            .warn(format_args!("refused {link} from {peer}: {cause}"));
    }
}

/// A half-open connection that the listener has yet to hand to its owner.
pub(in crate::udp) struct QueuedRequest {
    pub(in crate::udp) index: usize,
    pub(in crate::udp) qpn: Qpn,
    pub(in crate::udp) path: Path,
    pub(in crate::udp) answered: SocketAddr,
}

impl Endpoint {
    /// Passes a new REQ, which came along `path`, to the listener.
    pub(super) fn handle_connect_request(
        &mut self,
        path: &Path,
        link: LinkAddress,
        message: &CmMessage,
        params: &ConnectionParams,
        route: &Route,
    ) -> Result<(), RejectReason> {
        let listener = self
            .listener
            .as_ref()
            .filter(|listener| route.port == Some(listener.port));
        let listener = listener.ok_or(RejectReason::NO_LISTENER)?;
        let holds_standard_port =
            self.framing.is_standard() && path.source.port() == path.destination.port();
        if params.guid.is_flitfs() && holds_standard_port {
            return Err(RejectReason::PORT_REDIRECT);
        }
        let is_offered = match route.service {
            Some(packet::Service::Unreliable) => listener.config.unreliable,
            other => other.is_some(),
        };
        if !is_offered || !params.qpn.is_ordinary() {
            return Err(RejectReason::BAD_TRANSPORT);
        }
        let half_open = self
            .connections
            .values()
            .filter(|connection| connection.cm.is_connecting())
            .count();
        if half_open >= HALF_OPEN_MAX || self.connections.len() >= CONNECTIONS_MAX {
            return Err(RejectReason::NO_RESOURCES);
        }
        // A REP has no way to ask for a smaller MTU.
        let back = path.reply_path(params.guid.is_flitfs());
        let (_, mtu_max) = socket::route(self.framing, back.destination)
            .map_err(|_| RejectReason::NO_RESOURCES)?;
        let mtu = route
            .mtu
            .filter(|&mtu| Some(mtu) <= mtu_max)
            .ok_or(RejectReason::BAD_MTU)?;

        let index = listener.index;
        let mut config = listener.config.clone();
        config.unreliable = route.service == Some(packet::Service::Unreliable);
        let permit = listener
            .requests
            .clone()
            .try_reserve_owned()
            .map_err(|_| RejectReason::NO_RESOURCES)?;
        let (qpn, connection) = self
            .insert(back, link, mtu, &config)
            .ok_or(RejectReason::NO_RESOURCES)?;
        connection.cm.handle_request(message, params);
        permit.send(QueuedRequest {
            index,
            qpn,
            path: *path,
            answered: back.destination,
        });
        Ok(())
    }
}

const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(5);
/// The most half-open connections on one event loop.
pub(in crate::udp) const HALF_OPEN_MAX: usize = 256;
/// The most connections on one event loop.
const CONNECTIONS_MAX: usize = 4096;

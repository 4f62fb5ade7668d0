//! Monitoring through this machine's `rpc.statd`, which gets the clients' SM_NOTIFY if it runs.
//!
//! statd can come and go, so it is looked for again and again while there are clients. It is asked
//! to call NLM version 4 under the address that the client uses. The kernel asks for version 3
//! under the machine's name, so neither replaces or removes the other's entries.
//!
//! statd calls back over UDP on 127.0.0.1, where any local user could pose as it. So the callback
//! must bring a key that only statd was given.

use std::collections::HashSet;
use std::hash::Hasher;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use flitfs_nfs::nlm::{self, Netobj, StatusChanged};
use flitfs_nfs::{Request, nsm};
use flitfs_rpc::{CallHeader, Error, Refusal, ReplyHeader, Transport};
use flitfs_runtime::RateLimitedLog;
use flitfs_xdr::{Decoder, Encode};
use siphasher::sip128::{Hasher128, SipHasher};
use subtle::ConstantTimeEq;
use tokio::net::UdpSocket;
use tokio::sync::SetOnce;
use tokio::time::timeout;

use crate::nlm::Nlm;
use crate::nlm::remote::Service;
use crate::nlm::restart_report::{ReportSource, RestartReport};
use crate::state::NlmRoute;

/// What one run of statd has been asked to monitor.
#[derive(Default)]
struct Monitored {
    statd_port: u16,
    entries: HashSet<Entry>,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
struct Entry {
    client: IpAddr,
    server: IpAddr,
}

impl Nlm {
    /// Keeps statd's list in step with the table of hosts. `port` is the server's UDP port.
    pub(in crate::nlm) async fn monitor_through_statd(&self, port: u16) {
        let has_statd = SetOnce::new();
        let updating = async {
            let mut monitored = Monitored::default();
            loop {
                _ = timeout(LOOK_INTERVAL, self.hosts.changed.notified()).await;
                let wanted = HashSet::from_iter(self.hosts.all().iter().map(|host| Entry {
                    client: host.route.client.ip(),
                    server: host.route.server.ip(),
                }));
                if wanted.is_empty() && monitored.entries.is_empty() {
                    continue;
                }
                let Some(statd) = self.find_statd(port).await else {
                    monitored = Monitored::default();
                    continue;
                };
                _ = has_statd.set(());
                if let Err(error) = self.update(&statd, &mut monitored, &wanted).await {
                    LOG.warn(format_args!(
                        "cannot monitor clients through statd: {error}"
                    ));
                }
            }
        };
        let listening = async {
            has_statd.wait().await;
            // This fails if the server listens there anyway.
            if let Ok(socket) = UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).await {
                loop {
                    self.answer_statd(&socket).await;
                }
            }
        };
        tokio::join!(updating, listening);
    }

    /// statd's callback. statd believes the name in an SM_NOTIFY whoever has sent it.
    pub(super) fn status_changed(&self, call: StatusChanged<'_>) {
        let is_authentic: bool = self.key(call.host).ct_eq(&call.private).into();
        let address = str::from_utf8(call.host.0)
            .ok()
            .and_then(|text| text.parse().ok());
        let Some(address) = address.filter(|_: &IpAddr| is_authentic) else {
            return;
        };
        let report = RestartReport {
            state: call.state,
            source: ReportSource::Statd,
        };
        for host in self.hosts.matching(|host| host.client.host == address) {
            if host.nsm_state.load(SeqCst) != call.state {
                self.check_report(host, report);
            }
        }
    }

    /// Finds a statd whose callbacks would come to this server.
    async fn find_statd(&self, own_port: u16) -> Option<Service> {
        let lock_manager = self.remote.find_exactly::<nlm::Null>(LOOPBACK).await.ok()?;
        let statd = self.remote.find_exactly::<nsm::Null>(LOOPBACK).await.ok()?;
        (lock_manager.port() == own_port && statd.port() != own_port).then_some(statd)
    }

    async fn update(
        &self,
        statd: &Service,
        monitored: &mut Monitored,
        wanted: &HashSet<Entry>,
    ) -> Result<(), Error> {
        if std::mem::replace(&mut monitored.statd_port, statd.port()) != statd.port() {
            monitored.entries.retain(|entry| !wanted.contains(entry));
        }
        for entry in wanted - &monitored.entries {
            let names = entry.names();
            let id = monitor_id(&names);
            let private = self.key(id.host);
            let reply = statd.call(&nsm::Monitor { id, private }).await?;
            if reply.decode::<nsm::StatResults>()?.has_failed {
                LOG.warn(format_args!(
                    "statd refuses to monitor {}, whose locks may outlast its restart",
                    entry.client
                ));
            } else {
                monitored.entries.insert(entry);
            }
        }
        for entry in &monitored.entries - wanted {
            statd
                .call(&nsm::Unmonitor(monitor_id(&entry.names())))
                .await?;
            monitored.entries.remove(&entry);
        }
        Ok(())
    }

    /// Answers one datagram, on a socket that serves nothing but statd's callback.
    async fn answer_statd(&self, socket: &UdpSocket) -> Option<()> {
        let mut datagram = Vec::with_capacity(CALLBACK_BYTES_MAX);
        let (_, sender) = socket.recv_buf_from(&mut datagram).await.ok()?;
        let datagram = Bytes::from(datagram);
        let mut arguments = Decoder::new(&datagram);
        let CallHeader { xid, procedure, .. } = CallHeader::decode(&mut arguments).ok()?.ok()?;
        let status =
            if (procedure.program, procedure.number) == (nlm::PROGRAM, StatusChanged::NUMBER) {
                self.status_changed(arguments.decode().ok()?);
                Ok(())
            } else {
                Err(Refusal::ProgramUnavailable)
            };
        let reply = ReplyHeader { xid, status }.to_message();
        socket.send_to(reply.reduced(), sender).await.ok().map(drop)
    }

    /// The secret that a callback about `host` must bring.
    fn key(&self, host: Netobj<'_>) -> [u8; 16] {
        let mut hasher = SipHasher::new_with_key(&self.state.secret);
        hasher.write(b"statd callback ");
        hasher.write(host.0);
        hasher.finish128().as_bytes()
    }
}

impl Entry {
    fn names(self) -> [String; 2] {
        [self.client, self.server].map(|address| address.to_string())
    }
}

fn monitor_id([client, server]: &[String; 2]) -> nsm::MonitorId<'_> {
    nsm::MonitorId {
        host: Netobj(client.as_bytes()),
        own_name: Netobj(server.as_bytes()),
        program: nlm::PROGRAM,
        version: nlm::VERSION,
        procedure: StatusChanged::NUMBER,
    }
}

static LOG: RateLimitedLog = RateLimitedLog::new(Duration::from_secs(600));

/// statd takes requests only from this address.
const LOOPBACK: NlmRoute = NlmRoute {
    transport: Transport::Udp,
    client: SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0),
    server: SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0),
};
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const CALLBACK_BYTES_MAX: usize = 2048;

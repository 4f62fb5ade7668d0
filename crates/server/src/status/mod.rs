//! Tells an administrator who holds what, and evicts clients.
//!
//! This is wanted most when something hangs. So it takes no lock that a reload holds, and waits
//! only a moment for any file system.

mod paths;
mod report;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use flitfs_rpc::{Transport, TransportSecurity};
use futures_util::future::join_all;
use siphasher::sip::SipHasher24;
use tokio::time::timeout;

pub use self::report::{ClientStatus, ExportStatus, Held, HeldKind, LeftOut, Status};
use crate::export::{ExportTable, FileId, ServedExport};
use crate::service::NfsService;
use crate::state::{Client, PrincipalId, State, StateItem};
use crate::{Server, Stalls};

/// Looks into a running [`Server`], from any tokio runtime that has timers. It does not keep the
/// server alive.
#[derive(Clone)]
pub struct Admin {
    service: Weak<NfsService>,
    stalls: Arc<Stalls>,
}

impl Server {
    /// A handle that shows the server's exports and clients, and can evict a client.
    pub fn admin(&self) -> Admin {
        Admin {
            service: Arc::downgrade(self.service()),
            stalls: self.stalls(),
        }
    }
}

impl Admin {
    /// Whether the user `uid` is certain to be root or the serving user.
    pub fn is_own_user(uid: u32) -> bool {
        crate::admission::is_own_user(uid)
    }

    /// What the server serves now, and to whom. `None` once it has stopped.
    pub async fn status(&self) -> Option<Status> {
        let service = self.service.upgrade()?;
        let (table, state) = (service.table(), service.state());
        let v3_peers = service.v3_peers();
        drop(service);

        let clients = state.leased_clients();
        let items = join_all(clients.iter().map(|client| state.items_of(client))).await;
        let files = items.iter().flatten().map(|(file, _)| *file);
        let paths = paths::find(&table, &state, files.collect()).await;
        let describe = |(client, items): (&Arc<Client>, Vec<_>)| {
            let mut held = Vec::from_iter(items.into_iter().map(|item| held(&table, &paths, item)));
            held.sort_by(|a, b| (&a.export, &a.path).cmp(&(&b.export, &b.path)));
            let description = client.describe();
            ClientStatus {
                id: Some(public_id(&state, client)),
                address: client.host.to_canonical(),
                name: description.name,
                version: description.version,
                transports: description.connections.iter().map(|it| it.0).collect(),
                principal: match &client.name.principal {
                    PrincipalId::Anonymous | PrincipalId::Uid(_) => None,
                    PrincipalId::Kerberos(name) => Some(name.to_vec()),
                    PrincipalId::Key(key) => Some(key.to_string().into()),
                },
                security: description
                    .connections
                    .iter()
                    .map(|it| it.1.name())
                    .collect(),
                is_expired: client.lease.is_expired(),
                held,
            }
        };
        let mut clients = Vec::from_iter(clients.iter().zip(items).map(describe));
        let v3_peers = v3_peers
            .iter()
            .map(|peer| (peer.addr.ip(), (peer.transport, peer.security)));
        add_v3_connections(&mut clients, v3_peers);
        for client in &mut clients {
            client.transports.sort_by_key(Transport::to_string);
            client.transports.dedup();
            client.security.sort_unstable();
            client.security.dedup();
        }
        clients
            .sort_by(|a, b| (a.address, a.version, &a.name).cmp(&(b.address, b.version, &b.name)));

        let left_out = table.exclusions.iter().map(|exclusion| LeftOut {
            path: exclusion.path.clone(),
            causes: exclusion.causes.clone(),
        });
        Some(Status {
            exports: self.exports(&table),
            left_out: left_out.collect(),
            errors: table.errors.clone(),
            is_in_grace: state.recovery.is_in_grace(),
            clients,
        })
    }

    /// Takes all opens, locks and delegations from the client that has `target` as its
    /// [ID](ClientStatus::id), or from every client that has it as its address. Returns how many
    /// clients that were.
    ///
    /// They cannot reclaim any of it, but may go on using the server. This waits a few seconds at
    /// most for their files to be released.
    pub async fn evict(&self, target: &str) -> usize {
        let Some(state) = self.service.upgrade().map(|service| service.state()) else {
            return 0;
        };
        let address = target.parse().ok().map(|ip: IpAddr| ip.to_canonical());
        let mut clients = state.leased_clients();
        clients.retain(|client| {
            Some(client.host.to_canonical()) == address || public_id(&state, client) == target
        });
        for client in &clients {
            let name = client.describe().name;
            tracing::warn!(
                "client \"{}\" at {} is evicted by the administrator; its files are closed",
                name.escape_ascii(),
                client.host
            );
            state.end_client(client);
        }
        let released = join_all(clients.iter().map(|client| client.wait_until_released()));
        _ = timeout(RELEASE_WAIT, released).await;
        clients.len()
    }

    fn exports(&self, table: &ExportTable) -> Vec<ExportStatus> {
        let stalled = self.stalls.paths();
        let describe = |export: &ServedExport| ExportStatus {
            path: export.paths[0].clone(),
            clients: export.rules.iter().map(ToString::to_string).collect(),
            is_stalled: stalled.contains(&export.paths[0]),
        };
        let mut exports = Vec::from_iter(table.exports.iter().map(describe));
        exports.sort_by(|a, b| a.path.cmp(&b.path));
        exports
    }
}

/// The ID that is shown for a client. Its client ID must stay secret, because knowing that is
/// enough to use it.
fn public_id(state: &State, client: &Client) -> String {
    let hash = SipHasher24::new_with_key(&state.secret).hash(&client.id.to_be_bytes());
    format!("{:012x}", hash >> 16)
}

fn held(
    table: &ExportTable,
    paths: &HashMap<FileId, PathBuf>,
    (file, item): (FileId, StateItem),
) -> Held {
    let export = table
        .position(file.export())
        .map(|position| &table.exports[position].paths[0]);
    Held {
        export: export.cloned(),
        path: export
            .zip(paths.get(&file))
            .map(|(export, path)| export.join(path)),
        kind: match item {
            StateItem::Open(share) => HeldKind::Open {
                access: share.access(),
                deny: share.deny(),
            },
            StateItem::Lock(lock) => HeldKind::Lock(lock),
            StateItem::Delegation { is_recalled } => HeldKind::Delegation { is_recalled },
        },
    }
}

/// NFSv3 has no clients but those of the lock service. So its connections are added to these, by
/// host, and each further host gets an entry of its own.
fn add_v3_connections(
    clients: &mut Vec<ClientStatus>,
    peers: impl Iterator<Item = (IpAddr, (Transport, TransportSecurity))>,
) {
    let mut hosts: BTreeMap<IpAddr, Vec<_>> = BTreeMap::new();
    for (address, connection) in peers {
        hosts.entry(address).or_default().push(connection);
    }
    let mut lock_hosts = HashSet::new();
    for client in clients.iter_mut().filter(|client| client.version == V3) {
        for &(transport, security) in hosts.get(&client.address).into_iter().flatten() {
            client.transports.push(transport);
            client.security.push(security.name());
        }
        lock_hosts.insert(client.address);
    }
    hosts.retain(|address, _| !lock_hosts.contains(address));
    clients.extend(
        hosts
            .into_iter()
            .map(|(address, connections)| ClientStatus {
                id: None,
                address,
                name: Vec::new(),
                version: V3,
                transports: connections.iter().map(|it| it.0).collect(),
                principal: None,
                security: connections.iter().map(|it| it.1.name()).collect(),
                is_expired: false,
                held: Vec::new(),
            }),
    );
}

const V3: &str = "3";
const RELEASE_WAIT: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lock_client_at_an_address_gets_its_connections() {
        let [shared, other] = [[192, 0, 2, 1], [192, 0, 2, 2]].map(IpAddr::from);
        let lock_client = ClientStatus {
            id: Some("id".into()),
            address: shared,
            name: Vec::new(),
            version: V3,
            transports: Vec::new(),
            principal: None,
            security: Vec::new(),
            is_expired: false,
            held: Vec::new(),
        };
        let mut clients = vec![lock_client; 2];
        let peers =
            [shared, other].map(|address| (address, (Transport::Tcp, TransportSecurity::None)));
        add_v3_connections(&mut clients, peers.into_iter());
        let addresses = Vec::from_iter(clients.iter().map(|client| client.address));
        assert_eq!(addresses, [shared, shared, other]);
        assert!(clients.iter().all(|it| it.transports == [Transport::Tcp]));
    }
}

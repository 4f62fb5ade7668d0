use std::io;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use flitfs_fs::{ClientRecords, FileSystem};
use flitfs_rpc::Transport;
use ipnet::IpNet;

use crate::StartError;
use crate::admission::Admission;
use crate::export::{Export, Identities, Squash, User};
use crate::server::{Listen, Ports, Server};
use crate::service::Nfs;
use crate::v4::State;

/// The settings of a [`Server`] that is yet to start.
///
/// The defaults are safe: read-only, on loopback, for root and this process's user, root squashed.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    listen: Listen,
    allowed: Vec<IpNet>,
    secure: bool,
    writable: bool,
    squash: Squash,
    squash_to: Option<User>,
    acts_as_caller: bool,
    key: Option<[u8; 16]>,
    lease: Duration,
    client_records: Option<Arc<ClientRecords>>,
}

impl Server {
    /// The default settings.
    pub fn builder() -> Builder {
        Builder {
            listen: Listen::default(),
            allowed: Vec::new(),
            secure: false,
            writable: false,
            squash: Squash::Root,
            squash_to: None,
            acts_as_caller: User::current().uid == 0,
            key: None,
            lease: LEASE,
            client_records: None,
        }
    }
}

impl Builder {
    /// Starts to serve `fs` as `/`. Clients can connect as soon as this returns.
    pub fn start<F: FileSystem>(&self, fs: Arc<F>) -> Result<Server, StartError> {
        Server::start(&Arc::new(self.service(fs)?), &self.listen)
    }

    pub(crate) fn service<F: FileSystem>(&self, fs: Arc<F>) -> Result<Nfs<F>, StartError> {
        self.check()?;
        let identities = Identities::new(self.squash, self.squash_to, self.acts_as_caller)?;
        let key = self.key.map_or_else(random, Ok)?;
        let state = Arc::new(State::new(self.lease, self.client_records.clone())?);
        let export = Export::new(fs, key, random()?, self.writable, identities, state.clone());
        let admission = Admission::new(self.allowed.clone(), self.secure);
        Ok(Nfs::new(
            export,
            state,
            admission,
            self.listen.includes(Transport::Tcp),
        ))
    }

    /// Finds the settings that contradict each other, as [`Self::start`] would.
    pub fn check(&self) -> Result<(), StartError> {
        let exposed = self.listen.addresses.iter().find(|ip| !ip.is_loopback());
        if let Some(&listen) = exposed
            && self.allowed.is_empty()
        {
            return Err(StartError::NobodyAllowed { listen });
        }
        let serving = User::current().uid;
        let squash = self.squash_to.map_or(serving, |user| user.uid);
        if self.writable && self.squash == Squash::All && !self.acts_as_caller && squash != serving
        {
            return Err(StartError::CannotActAs { serving, squash });
        }
        Ok(())
    }

    /// Lets clients change files.
    pub fn writable(mut self, writable: bool) -> Self {
        self.writable = writable;
        self
    }

    /// Adds an address to listen on, in place of `127.0.0.1` and `::1`.
    ///
    /// `::` takes IPv4 as well. Any but a loopback address needs [`Self::allow`].
    pub fn listen(mut self, address: IpAddr) -> Self {
        self.listen.addresses.push(address.to_canonical());
        self
    }

    /// Lets in a host or network. Every user there can then claim any user ID.
    ///
    /// Verbs is served only if there is one.
    pub fn allow(mut self, network: impl Into<IpNet>) -> Self {
        self.allowed.push(network.into());
        self.listen.allows_addresses = true;
        self
    }

    /// Demands a source port below 1024 of TCP clients, which includes everyone's MOUNT calls.
    ///
    /// RDMA then carries only NFSv3, as NFSv4 would get around that check.
    pub fn secure(mut self, secure: bool) -> Self {
        self.secure = secure;
        self
    }

    /// Serves NFS over exactly these transports, or fails to start. MOUNT is always on TCP.
    ///
    /// The default is TCP and whichever others can be had, but for Omni-Path; see [`Server::skipped`].
    pub fn transports(mut self, transports: impl IntoIterator<Item = Transport>) -> Self {
        self.listen.transports = Some(transports.into_iter().collect());
        self
    }

    /// Sets the TCP port of NFS and MOUNT, by default 2049. 0 takes any free one.
    pub fn tcp_port(mut self, port: u16) -> Self {
        self.listen.tcp_port = port;
        self
    }

    /// Sets the RDMA service port, by default 20049. 0 takes any free one.
    pub fn rdma_port(mut self, port: u16) -> Self {
        self.listen.rdma_port = port;
        self
    }

    /// Sets RoCE's UDP port. 0 takes any free one. Only flitfs clients reach any but 4791.
    pub fn udp_port(mut self, port: u16) -> Self {
        self.listen.udp_port = port;
        self
    }

    /// Sets Omni-Path's UDP port, by default 4793. 0 takes any free one.
    pub fn opa_port(mut self, port: u16) -> Self {
        self.listen.opa.udp_port = port;
        self
    }

    /// Sets the server's Omni-Path LID, by default 1. An extended one makes every connection 16B.
    pub fn lid(mut self, lid: crate::Lid) -> Self {
        self.listen.opa.lid = Some(lid);
        self
    }

    /// Takes whichever ports are free, so that many servers can run at once.
    pub fn any_ports(self) -> Self {
        self.tcp_port(0).rdma_port(0).udp_port(0).opa_port(0)
    }

    /// Takes the ports that an earlier server had.
    pub fn ports(self, ports: Ports) -> Self {
        self.tcp_port(ports.tcp)
            .rdma_port(ports.rdma.unwrap_or(0))
            .udp_port(ports.udp.unwrap_or(0))
            .opa_port(ports.opa.unwrap_or(0))
    }

    /// Chooses whose claimed identity is replaced by the squash user.
    pub fn squash(mut self, squash: Squash) -> Self {
        self.squash = squash;
        self
    }

    /// Sets the squash user. The default is `nobody` if the file system
    /// [acts as the caller](Self::acts_as_caller), and otherwise this process's user.
    pub fn squash_to(mut self, user: User) -> Self {
        self.squash_to = Some(user);
        self
    }

    /// Says whether the file system can make files that belong to any caller; by default, whether
    /// this process is root. If it cannot, other users may not create files.
    pub fn acts_as_caller(mut self, acts_as_caller: bool) -> Self {
        self.acts_as_caller = acts_as_caller;
        self
    }

    /// Sets the secret that signs file handles. The default is a random one, with which no handle
    /// outlives the server.
    pub fn key(mut self, key: [u8; 16]) -> Self {
        self.key = Some(key);
        self
    }

    /// Sets how long a silent NFSv4 client keeps its opens and locks, by default 90 s.
    pub fn lease_seconds(mut self, seconds: NonZeroU16) -> Self {
        self.lease = Duration::from_secs(seconds.get().into());
        self
    }

    /// Lets NFSv4 clients reclaim their opens and locks from the next server that has these records
    /// and the same [key](Self::key). Without any they cannot. Run one server on them at a time.
    pub fn client_records(mut self, records: ClientRecords) -> Self {
        self.client_records = Some(Arc::new(records));
        self
    }
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// The same as Linux nfsd's.
const LEASE: Duration = Duration::from_secs(90);

//! The settings of a server, and the ways to start one.

mod security;

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use flitfs_fs::{ClientRecords, FileSystem, LocalFs, SharedState};
use flitfs_rpc::gss::Keytab;
use flitfs_rpc::tls::{self, PrivateKey, PublicKey};
use flitfs_rpc::{Flavor, Transport};
use ipnet::IpNet;
use rustix::process;

use crate::admission::AccessControl;
use crate::export::ExportTable;
use crate::listen::{ListenConfig, Ports};
use crate::loader::{DirectoryLoader, ExportsLoader, SetLoader, TableInstaller};
use crate::policy::{Advice, Clients, ManagedGroups, Options, Squash, User, XprtSec};
use crate::random::random;
use crate::server::{Loader, Server};
use crate::service::NfsService;
use crate::state::State;
use crate::{Export, Exports, StartError};

/// Configures and starts a [`Server`].
///
/// The defaults are safe. The server is read-only, listens on loopback, lets in only root and the
/// user of this process, and squashes root.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    listen: ListenConfig,
    allowed: Vec<IpNet>,
    secure: bool,
    trusts_rdma: bool,
    manages_gids: bool,
    has_metrics: bool,
    lists_exports_to_all: Option<bool>,
    writable: bool,
    squash: Squash,
    squash_to: Option<User>,
    acts_as_caller: bool,
    key: Option<[u8; 16]>,
    lease: Duration,
    client_records: Option<Arc<ClientRecords>>,
    advice: Option<&'static Advice>,
    rpcbind_port: u16,
    own_key: Option<PrivateKey>,
    allowed_keys: Vec<(PublicKey, User)>,
    clear_rdma: bool,
    tls: Option<tls::Server>,
    keytab: Option<Keytab>,
    flavors: Option<Vec<Flavor>>,
    xprtsec: Option<Vec<XprtSec>>,
}

impl Server {
    /// Returns a builder with the default settings.
    pub fn builder() -> Builder {
        Builder {
            listen: ListenConfig::default(),
            allowed: Vec::new(),
            secure: false,
            trusts_rdma: false,
            manages_gids: false,
            has_metrics: false,
            lists_exports_to_all: None,
            writable: false,
            squash: Squash::Root,
            squash_to: None,
            acts_as_caller: User::current().uid == 0,
            key: None,
            lease: LEASE,
            client_records: None,
            advice: None,
            rpcbind_port: flitfs_nfs::rpcbind::PORT,
            own_key: None,
            allowed_keys: Vec::new(),
            clear_rdma: false,
            tls: None,
            keytab: None,
            flavors: None,
            xprtsec: None,
        }
    }
}

impl Builder {
    /// Starts to serve `fs` as `/`. Clients can connect as soon as this returns.
    pub fn start<F: FileSystem>(&self, fs: Arc<F>) -> Result<Server, StartError> {
        self.check()?;
        let options = self.options()?;
        let key = self.key_or_random()?;
        let mut loader = SetLoader::new(self.installer(key)?);
        let export = self.export(fs, &options).key(key);
        loader.load(vec![export], Advice::BUILDER)?;
        let squash_user = options.squash_rules.squash_user();
        Server::start(
            Loader::Set(loader),
            &self.listen_for_directory()?,
            squash_user,
        )
    }

    /// Starts to serve `exports`, which [`Server::set_exports`] can replace.
    ///
    /// Each export names its own clients and options, so this fails if [`Self::allow`],
    /// [`Self::writable`], [`Self::secure`] or squashing has been set. [`Self::key`] signs the
    /// handles of the pseudo file system, which leads NFSv4 clients to the exports.
    pub fn start_with(
        &self,
        exports: impl IntoIterator<Item = Export>,
    ) -> Result<Server, StartError> {
        let exports = Vec::from_iter(exports);
        let mut listen = self.listen_for_exports()?;
        let mut rules = exports.iter().flat_map(|export| &export.rules);
        listen.allows_addresses |= rules.any(|rule| rule.clients != Clients::OwnUsers);
        let mut loader = SetLoader::new(self.installer(self.key_or_random()?)?);
        loader.load(exports, Advice::LIBRARY)?;
        Server::start(Loader::Set(loader), &listen, User::NOBODY)
    }

    /// Like [`Self::start`], for the local directory `fs` at the canonical `path`. If a mount or an
    /// unmount puts another directory at `path`, the server serves that one instead.
    ///
    /// `reopen` opens the directory at `path`, and gives the [key](Self::key) for its handles.
    /// It is called after `fs` has been closed, and every second for as long as it fails.
    pub fn start_directory(
        &self,
        path: &Path,
        fs: LocalFs,
        reopen: impl FnMut(&Path) -> Result<(LocalFs, [u8; 16]), Box<dyn Error + Send + Sync>>
        + Send
        + 'static,
    ) -> Result<Server, StartError> {
        self.check()?;
        let options = self.options()?;
        let key = self.key_or_random()?;
        let squash_user = options.squash_rules.squash_user();
        let settings = self.clone();
        let export = move |fs| settings.export(fs, &options);
        let mut loader = DirectoryLoader::new(self.installer(key)?, path, export, Box::new(reopen));
        loader.load(fs, key).map_err(|source| StartError::Export {
            path: path.to_owned(),
            source,
        })?;
        Server::start(
            Loader::Directory(loader),
            &self.listen_for_directory()?,
            squash_user,
        )
    }

    /// Starts to serve the directories of an exports file, each under its full path. See also
    /// [`Server::reload`].
    ///
    /// What cannot be served is logged and left out; see [`Server::exports`]. The server follows
    /// mounts and directories as they come and go.
    ///
    /// The file names the clients and their options, so this fails if [`Self::allow`],
    /// [`Self::writable`], [`Self::secure`] or squashing has been set. Keys and client records come
    /// from `state`.
    pub fn start_exports(
        &self,
        exports: &Exports,
        state: SharedState,
    ) -> Result<Server, StartError> {
        let listen = self.listen_for_exports()?;
        let records = state.client_records();
        let records =
            records.map_err(|error| StartError::ClientRecords(io::Error::other(error)))?;
        let mut settings = self.clone().client_records(records);
        settings.lists_exports_to_all.get_or_insert(true);
        let installer = settings.installer(state.key())?;
        let loader = ExportsLoader::new(installer, exports, state, !listen.allows_addresses);
        Server::start(Loader::File(Box::new(loader)), &listen, User::NOBODY)
    }

    /// Builds the service that [`Self::start`] would run, without sockets or event loops.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn service<F: FileSystem>(&self, fs: Arc<F>) -> Result<NfsService, StartError> {
        self.check()?;
        self.serve(self.table(fs)?)
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn table<F: FileSystem>(&self, fs: Arc<F>) -> Result<ExportTable, StartError> {
        let key = self.key_or_random()?;
        let export = self.export(fs, &self.options()?).key(key);
        let served = export.served_from(Arc::new(export.open(None, None)?));
        Ok(ExportTable::new(vec![served], key, Advice::BUILDER)?)
    }

    fn installer(&self, key: [u8; 16]) -> Result<TableInstaller, StartError> {
        let service = self.serve(ExportTable::empty(Advice::LIBRARY))?;
        let lists_exports_to_all = self.lists_exports_to_all == Some(true);
        Ok(TableInstaller::new(
            service,
            key,
            lists_exports_to_all,
            self.advice,
        ))
    }

    fn serve(&self, table: ExportTable) -> Result<NfsService, StartError> {
        let state = State::new(self.lease, self.client_records.clone())?;
        let security = self.security()?;
        Ok(NfsService::new(
            AccessControl::new(table, self.trusts_rdma, security.admits_by_keys()),
            Arc::new(state),
            self.manages_gids.then(ManagedGroups::default),
            self.listen.includes(Transport::Tcp),
            self.rpcbind_port,
            security,
        )
        .with_metrics(self.has_metrics.then(Arc::default)))
    }

    /// Turns these settings into one export, `/`, with the same `options` for every client.
    fn export<F: FileSystem>(&self, fs: Arc<F>, options: &Options) -> Export {
        let export = Export::new("/", fs).acts_as_caller(self.acts_as_caller);
        let allow = |export: Export, &network: &IpNet| export.client(network, options.clone());
        let export = self.allowed.iter().fold(export.keep_fsids(true), allow);
        if self.own_key.is_some() && self.allowed.is_empty() {
            return export.client(Clients::Anyone, options.clone());
        }
        let mut export = export.client(Clients::OwnUsers, options.clone());
        // `showmount -e` lists "localhost" only if there is no other client, because an empty list
        // would mean everyone.
        if let [_, .., own_users] = &mut export.rules[..] {
            own_users.name.clear();
        }
        export
    }

    fn options(&self) -> io::Result<Options> {
        let options = Options::new()
            .writable(self.writable)
            .secure(self.secure)
            .crossmnt(true)
            .flavors(self.effective_flavors())
            .xprtsec(self.effective_xprtsec())
            .squash(self.squash);
        Ok(match self.squash_to {
            Some(user) => options.squash_to(user),
            None if self.acts_as_caller => options,
            None => {
                let groups = process::getgroups()?.into_iter().map(|gid| gid.as_raw());
                options.squash_to(User::current()).squash_groups(groups)
            }
        })
    }

    fn key_or_random(&self) -> io::Result<[u8; 16]> {
        self.key.map_or_else(random, Ok)
    }

    /// Checks the settings for exports that name their own clients, and returns where to listen.
    fn listen_for_exports(&self) -> Result<ListenConfig, StartError> {
        let is_squash_set = self.squash != Squash::Root || self.squash_to.is_some();
        let is_security_set = self.flavors.is_some() || self.xprtsec.is_some();
        if self.writable
            || self.secure
            || is_squash_set
            || is_security_set
            || !self.allowed.is_empty()
        {
            return Err(StartError::TwoPolicies);
        }
        self.listen.check()?;
        let mut listen = self.listen_with_security(&self.security()?, true)?;
        listen.allows_addresses |= listen.addresses.iter().any(|ip| !ip.is_loopback());
        Ok(listen)
    }

    /// Fails if the settings contradict each other, as [`Self::start`] would.
    pub fn check(&self) -> Result<(), StartError> {
        self.listen.check()?;
        let exposed = self.listen.addresses.iter().find(|ip| !ip.is_loopback());
        if let Some(&listen) = exposed
            && self.allowed.is_empty()
            && self.own_key.is_none()
        {
            return Err(StartError::NobodyAllowed { listen });
        }
        self.listen_for_directory()?;
        if let Some(why) = self
            .security()?
            .obstacle(&self.options()?, self.advice.unwrap_or(Advice::BUILDER))
        {
            return Err(StartError::Unusable(why));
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
    /// `::` accepts IPv4 too. An address other than loopback needs [`Self::allow`] or
    /// [`Self::require_keys`].
    pub fn listen(mut self, address: IpAddr) -> Self {
        self.listen.addresses.push(address.to_canonical());
        self
    }

    /// Lets in a host or network. Every user there can then claim any user ID.
    ///
    /// An RDMA device (verbs) is served only if some host or network is allowed.
    pub fn allow(mut self, network: impl Into<IpNet>) -> Self {
        self.allowed.push(network.into());
        self.listen.allows_addresses = true;
        self
    }

    /// Requires TCP clients to use a source port below 1024. That includes every client's MOUNT
    /// calls, which are always on TCP.
    ///
    /// RDMA has no such ports, so its clients are refused unless [`Self::trust_rdma`] is set.
    pub fn secure(mut self, secure: bool) -> Self {
        self.secure = secure;
        self
    }

    /// Counts every RDMA connection as coming from a privileged port, as Linux nfsd does. Any user
    /// of an allowed host can then get around `secure`, by connecting with software RDMA.
    pub fn trust_rdma(mut self, trusts: bool) -> Self {
        self.trusts_rdma = trusts;
        self
    }

    /// Looks up each caller's groups on this machine, instead of using the list in the call, which
    /// holds at most 16.
    pub fn manage_gids(mut self, manages: bool) -> Self {
        self.manages_gids = manages;
        self
    }

    /// Counts and times what is served, for [`Server::metrics`].
    pub fn metrics(mut self, has_metrics: bool) -> Self {
        self.has_metrics = has_metrics;
        self
    }

    /// Sets whether a host that has no export may list all exports and mounts, as `showmount`
    /// does. By default it may do so only if the server has an exports file, as with mountd.
    pub fn list_exports_to_all(mut self, lists: bool) -> Self {
        self.lists_exports_to_all = Some(lists);
        self
    }

    /// Sets the memory for the buffers of all calls and replies, by default 256 MiB. Calls wait
    /// while all of it is in use.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.listen.memory = bytes;
        self
    }

    /// Serves NFS over exactly these transports, or fails to start. MOUNT is always on TCP.
    ///
    /// The default is TCP and every available kind of RDMA except Omni-Path. [`Server::skipped`]
    /// says why any of those is not served.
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

    /// Sets RoCE's UDP port, by default 4791. 0 takes any free one. Only flitfs clients can reach a
    /// port other than 4791.
    pub fn udp_port(mut self, port: u16) -> Self {
        self.listen.udp_port = port;
        self
    }

    /// Sets Omni-Path's UDP port, by default 4793. 0 takes any free one.
    pub fn opa_port(mut self, port: u16) -> Self {
        self.listen.opa.udp_port = port;
        self
    }

    /// Sets the server's Omni-Path LID, by default 1. With an extended LID, every connection uses
    /// 16B packets.
    pub fn lid(mut self, lid: crate::Lid) -> Self {
        self.listen.opa.lid = Some(lid);
        self
    }

    /// Takes whichever ports are free, so that many servers can run at once.
    pub fn any_ports(self) -> Self {
        self.tcp_port(0).rdma_port(0).udp_port(0).opa_port(0)
    }

    /// Uses the ports that an earlier server had.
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

    /// Declares whether the file system can create files that belong to any caller. The default is
    /// `true` if this process runs as root. If it cannot, only root and the serving user may create
    /// files.
    pub fn acts_as_caller(mut self, acts_as_caller: bool) -> Self {
        self.acts_as_caller = acts_as_caller;
        self
    }

    /// Sets the secret that signs file handles. The default is a random key, so that no handle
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

    /// Lets clients reclaim their opens and locks from the next server that has these records
    /// and the same [key](Self::key). Without records, clients cannot reclaim. Only one server may
    /// use the records at a time.
    pub fn client_records(mut self, records: ClientRecords) -> Self {
        self.client_records = Some(Arc::new(records));
        self
    }

    /// Sets the advice that the log gives when a client is refused. The default names the settings
    /// of this library, or the options of the exports file.
    pub fn advice(mut self, advice: &'static Advice) -> Self {
        self.advice = Some(advice);
        self
    }

    /// For tests, which cannot bind port 111: sets the port at which the lock manager asks each
    /// host's rpcbind. With 0, it calls nobody.
    #[doc(hidden)]
    pub fn rpcbind_port(mut self, port: u16) -> Self {
        self.rpcbind_port = port;
        self
    }
}

/// The default lease, which is that of Linux's nfsd.
const LEASE: Duration = Duration::from_secs(90);

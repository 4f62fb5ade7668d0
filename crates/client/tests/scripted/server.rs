//! A small NFS server in memory, with the faults that a test asks for.

use std::sync::Arc;

use bytes::Bytes;
use flitfs_client::{Client, Options, Transport, Url};
use flitfs_nfs::v3::{self, FileType, Handle, Status};
use flitfs_nfs::{Outcome, Request, mount};
use flitfs_rpc::Refusal;
use flitfs_rpc::server::{Call, Peer, Program, Server, Service};
use flitfs_xdr::{Decode, Decoder, List, Message};
use parking_lot::{Mutex, MutexGuard};

pub(crate) const TOP: usize = 0;
/// The most that the server reads or writes in one call.
pub(crate) const TRANSFER_BYTES: usize = 8192;

#[derive(Default)]
pub(crate) struct Faults {
    /// Reads and writes move at most this many bytes.
    pub(crate) short: Option<usize>,
    /// No optional attributes or handles are sent.
    pub(crate) omits_optional_results: bool,
    /// Every write is unstable, whatever was asked for.
    pub(crate) unstable_only: bool,
    pub(crate) no_readdirplus: bool,
    pub(crate) no_exclusive_create: bool,
    /// A cookie is refused once its directory has more or fewer entries.
    pub(crate) checks_cookies: bool,
    /// FSINFO has the limits of go-nfs, and what is set on a symlink lands on its target.
    pub(crate) is_go_nfs: bool,
    /// Cookies are taken modulo this.
    pub(crate) cookie_cycle: Option<u64>,
    /// Runs before each NFS procedure, with its number. A status fails the call.
    pub(crate) before: Option<Hook>,
}

type Hook = Box<dyn FnMut(&mut Files, u32) -> Option<Status> + Send>;

pub(crate) struct Node {
    kind: FileType,
    pub(crate) data: Vec<u8>,
    /// What is left of `data` after a restart.
    pub(crate) stable: Vec<u8>,
    pub(crate) entries: Vec<(Vec<u8>, usize)>,
    pub(crate) mtime: u32,
    pub(crate) mode: u32,
    /// The verifier of the exclusive CREATE that made the file.
    verifier: Option<[u8; 8]>,
}

#[derive(Default)]
pub(crate) struct Files {
    pub(crate) nodes: Vec<Node>,
    boots: u64,
    /// How many MNT calls were granted, and how many UMNT calls came.
    pub(crate) mounts: (usize, usize),
    /// The procedures that were called.
    pub(crate) log: Vec<u32>,
}

impl Files {
    /// Adds an entry, whether or not its name is possible or taken.
    pub(crate) fn add(&mut self, dir: usize, name: &[u8], kind: FileType, data: &[u8]) -> usize {
        let id = self.nodes.len();
        self.nodes.push(Node {
            kind,
            data: data.into(),
            stable: data.into(),
            entries: Vec::new(),
            mtime: 1,
            mode: 0o755,
            verifier: None,
        });
        if id != TOP {
            self.nodes[dir].entries.push((name.into(), id));
        }
        id
    }

    pub(crate) fn restart(&mut self) {
        self.boots += 1;
        for node in &mut self.nodes {
            node.data = node.stable.clone();
        }
    }

    pub(crate) fn find(&self, dir: usize, name: &[u8]) -> Option<usize> {
        let mut entries = self.nodes[dir].entries.iter();
        entries.find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    fn unlink(&mut self, entry: v3::DirOpArgs) -> Result<usize, Status> {
        let found = self.find(id(entry.dir), entry.name).ok_or(Status::NOENT)?;
        if !self.nodes[found].entries.is_empty() {
            return Err(Status::NOTEMPTY);
        }
        let entries = &mut self.nodes[id(entry.dir)].entries;
        entries.retain(|(name, _)| name != entry.name);
        Ok(found)
    }

    fn attributes(&self, id: usize) -> v3::Attributes {
        let node = &self.nodes[id];
        let time = v3::Time {
            seconds: node.mtime,
            nanoseconds: 0,
        };
        v3::Attributes {
            kind: node.kind,
            mode: node.mode,
            nlink: 1,
            uid: OWNER,
            gid: OWNER,
            size: node.data.len() as u64,
            used: 0,
            rdev: v3::Device::default(),
            fsid: 1,
            fileid: id as u64,
            atime: time,
            mtime: time,
            ctime: time,
        }
    }
}

/// Not the user who runs the tests.
const OWNER: u32 = 54321;

/// Exports [`TOP`] as `/export`.
pub(crate) struct ScriptedServer {
    service: Arc<ScriptedService>,
    /// The port that [`Self::connect`] uses, which a test may replace with a relay's.
    pub(crate) port: u16,
    _server: Server,
}

impl ScriptedServer {
    pub(crate) fn start(faults: Faults) -> Self {
        let mut files = Files::default();
        files.add(TOP, b"", FileType::Directory, b"");
        let service = Arc::new(ScriptedService {
            files: Mutex::new(files),
            faults: Mutex::new(faults),
        });
        let server = Server::new().unwrap();
        let bound = server
            .listen_tcp(service.clone(), ([127, 0, 0, 1], 0).into())
            .unwrap();
        Self {
            service,
            port: bound.local_addr().port(),
            _server: server,
        }
    }

    pub(crate) fn files(&self) -> MutexGuard<'_, Files> {
        self.service.files.lock()
    }

    pub(crate) async fn try_connect(&self, path: &str) -> flitfs_client::Result<Client> {
        let url = Url::parse(format!("nfs://127.0.0.1:{}{path}", self.port)).unwrap();
        let mut options = Options::default();
        options.transport = Some(Transport::Tcp);
        Client::connect(&url, &options).await
    }

    pub(crate) async fn connect(&self) -> Client {
        self.try_connect("/export").await.unwrap()
    }
}

struct ScriptedService {
    files: Mutex<Files>,
    faults: Mutex<Faults>,
}

impl Service for ScriptedService {
    type Session = ();
    type Handler = ();

    fn programs(&self) -> &[Program<()>] {
        &[
            Program {
                number: v3::PROGRAM,
                versions: 3..=3,
                transports: |_| true,
                handler: (),
            },
            Program {
                number: mount::PROGRAM,
                versions: 3..=3,
                transports: |_| true,
                handler: (),
            },
        ]
    }

    async fn admit(&self, _: &Peer) -> Option<()> {
        Some(())
    }

    async fn call(
        &self,
        (): &(),
        (): (),
        mut call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        let number = call.procedure.number;
        if call.procedure.program == mount::PROGRAM {
            let mounts = &mut self.files.lock().mounts;
            return answer_mount(number, &mut call.arguments, results, mounts);
        }
        let mut files = self.files.lock();
        let mut faults = self.faults.lock();
        files.log.push(number);
        let failure = faults
            .before
            .as_mut()
            .and_then(|hook| hook(&mut files, number));
        let exchange = Exchange {
            arguments: call.arguments,
            results,
            failure,
        };
        let files = &mut *files;
        let faults = &*faults;
        Nfs { files, faults }.answer(number, exchange)
    }
}

fn answer_mount(
    number: u32,
    arguments: &mut Decoder,
    results: &mut Message,
    (mounted, unmounted): &mut (usize, usize),
) -> Result<(), Refusal> {
    let export = |path| mount::Export {
        path,
        groups: List::default(),
    };
    if number == mount::Exports::NUMBER {
        results.put(&List(vec![export(b"/export"), export(b"/export/closed")]));
    } else if number == mount::Mount::NUMBER {
        results.put(&match arguments.decode::<mount::Mount>()?.path {
            b"/export" => {
                *mounted += 1;
                Outcome::Ok(mount::Mounted {
                    handle: handle(TOP),
                    flavors: vec![mount::AUTH_SYS],
                })
            }
            _ => Outcome::Failed(Status::ACCES, ()),
        });
    } else if number == mount::Unmount::NUMBER {
        assert_eq!(arguments.decode::<mount::Unmount>()?.path, b"/export");
        *unmounted += 1;
    }
    Ok(())
}

struct Exchange<'a> {
    arguments: Decoder<'a>,
    results: &'a mut Message,
    failure: Option<Status>,
}

impl<'a> Exchange<'a> {
    fn run<'r, P: v3::Procedure + Decode<'a>>(
        mut self,
        procedure: impl FnOnce(P) -> Result<P::Ok<'r>, Status>,
    ) -> Result<(), Refusal> {
        let arguments = self.arguments.decode()?;
        let result = self.failure.map_or_else(|| procedure(arguments), Err);
        self.results.put(&match result {
            Ok(results) => Outcome::Ok(results),
            Err(status) => Outcome::Failed(status, P::Failed::default()),
        });
        Ok(())
    }
}

struct Nfs<'a> {
    files: &'a mut Files,
    faults: &'a Faults,
}

impl Nfs<'_> {
    fn answer(mut self, number: u32, call: Exchange) -> Result<(), Refusal> {
        let wcc = v3::Wcc::default();
        match number {
            v3::GetAttr::NUMBER => {
                call.run(|a: v3::GetAttr| Ok(self.files.attributes(id(a.object))))
            }
            v3::SetAttr::NUMBER => {
                call.run(|a: v3::SetAttr| self.set_through(id(a.object), a.attributes).and(Ok(wcc)))
            }
            v3::Lookup::NUMBER => call.run(|a: v3::Lookup| self.lookup(a.entry)),
            v3::ReadLink::NUMBER => call.run(|a: v3::ReadLink| {
                let target = Bytes::from(self.files.nodes[id(a.symlink)].data.clone()).into();
                let attributes = None;
                Ok(v3::ReadLinkOk { attributes, target })
            }),
            v3::Read::NUMBER => call.run(|a: v3::Read| Ok(self.read(a))),
            v3::Write::NUMBER => call.run(|a: v3::Write| Ok(self.write(a))),
            v3::Commit::NUMBER => call.run(|a: v3::Commit| {
                let node = &mut self.files.nodes[id(a.file)];
                node.stable = node.data.clone();
                let verifier = self.files.boots.to_be_bytes();
                Ok(v3::CommitOk { wcc, verifier })
            }),
            v3::Create::NUMBER => call.run(|a: v3::Create| self.create(a)),
            v3::MkDir::NUMBER => {
                call.run(|a: v3::MkDir| self.make(a.entry, FileType::Directory, None))
            }
            v3::Symlink::NUMBER => call.run(|a: v3::Symlink| {
                let made = self.make(a.entry, FileType::Symlink, None)?;
                let link = self.files.nodes.len() - 1;
                self.files.nodes[link].data = a.target.into_bytes().unwrap().into();
                self.set_through(link, a.attributes).and(Ok(made))
            }),
            v3::Remove::NUMBER => call.run(|a: v3::Remove| self.files.unlink(a.entry).and(Ok(wcc))),
            v3::RmDir::NUMBER => call.run(|a: v3::RmDir| self.files.unlink(a.entry).and(Ok(wcc))),
            v3::Rename::NUMBER => call.run(|a: v3::Rename| {
                let entry = (a.to.name.into(), self.files.unlink(a.from)?);
                self.files.nodes[id(a.to.dir)].entries.insert(0, entry);
                Ok(v3::Renamed::default())
            }),
            v3::ReadDir::NUMBER => {
                call.run(|a: v3::ReadDir| Ok(self.list(a.dir, a.cookie, |plus| plus.entry)))
            }
            v3::ReadDirPlus::NUMBER => call.run(|a: v3::ReadDirPlus| {
                let listing = self.list(a.dir, a.cookie, |plus| plus);
                if a.cookie != 0 && a.verifier != listing.verifier {
                    return Err(Status::BAD_COOKIE);
                }
                Some(listing)
                    .filter(|_| !self.faults.no_readdirplus)
                    .ok_or(Status::NOTSUPP)
            }),
            v3::FsInfo::NUMBER if self.faults.is_go_nfs => call.run(|_: v3::FsInfo| {
                let mut info = info();
                info.read.max = 1 << 30;
                info.file_bytes_max = 1 << 62;
                Ok(info)
            }),
            v3::FsInfo::NUMBER => call.run(|_: v3::FsInfo| Ok(info())),
            _ => Err(Refusal::ProcedureUnavailable),
        }
    }

    fn optional<T>(&self, value: T) -> Option<T> {
        (!self.faults.omits_optional_results).then_some(value)
    }

    fn cut(&self, count: u32) -> usize {
        assert!(
            count as usize <= TRANSFER_BYTES,
            "FSINFO's limit is ignored"
        );
        self.faults.short.unwrap_or(usize::MAX).min(count as usize)
    }

    /// Sets the mode and time of a symlink's target in [`TOP`], if the server does so.
    fn set_through(&mut self, link: usize, to: v3::SetAttributes) -> Result<(), Status> {
        let link = &self.files.nodes[link];
        let sets_nothing = to.mode.is_none() && matches!(to.mtime, v3::SetTime::Keep);
        if !self.faults.is_go_nfs || link.kind != FileType::Symlink || sets_nothing {
            return Ok(());
        }
        let target = self.files.find(TOP, &link.data).ok_or(Status::IO)?;
        let target = &mut self.files.nodes[target];
        target.mode = to.mode.unwrap_or(target.mode);
        if let v3::SetTime::Client(time) = to.mtime {
            target.mtime = time.seconds;
        }
        Ok(())
    }

    fn lookup(&self, entry: v3::DirOpArgs) -> Result<v3::LookupOk, Status> {
        let found = self.files.find(id(entry.dir), entry.name);
        let found = found.ok_or(Status::NOENT)?;
        Ok(v3::LookupOk {
            object: handle(found),
            attributes: self.optional(self.files.attributes(found)),
            dir_attributes: None,
        })
    }

    fn create(&mut self, call: v3::Create) -> Result<v3::Created, Status> {
        let verifier = match call.how {
            v3::CreateHow::Exclusive(_) if self.faults.no_exclusive_create => {
                return Err(Status::NOTSUPP);
            }
            v3::CreateHow::Exclusive(verifier) => Some(verifier),
            _ => None,
        };
        self.make(call.entry, FileType::Regular, verifier)
    }

    fn make(
        &mut self,
        entry: v3::DirOpArgs,
        kind: FileType,
        verifier: Option<[u8; 8]>,
    ) -> Result<v3::Created, Status> {
        let made = match self.files.find(id(entry.dir), entry.name) {
            Some(found) if verifier.is_some() && self.files.nodes[found].verifier == verifier => {
                found
            }
            Some(_) => return Err(Status::EXIST),
            None => self.files.add(id(entry.dir), entry.name, kind, b""),
        };
        self.files.nodes[made].verifier = verifier;
        Ok(v3::Created {
            object: self.optional(handle(made)),
            attributes: self.optional(self.files.attributes(made)),
            dir_wcc: v3::Wcc::default(),
        })
    }

    fn read(&self, call: v3::Read) -> v3::ReadOk {
        let data = &self.files.nodes[id(call.file)].data;
        let rest = data.get(call.offset as usize..).unwrap_or_default();
        let count = self.cut(call.count).min(rest.len());
        v3::ReadOk {
            attributes: self.optional(self.files.attributes(id(call.file))),
            count: count as u32,
            eof: count == rest.len(),
            data: Bytes::copy_from_slice(&rest[..count]).into(),
        }
    }

    fn write(&mut self, call: v3::Write) -> v3::WriteOk {
        let start = call.offset as usize;
        let count = self.cut(call.count);
        let data = call.data.into_bytes().unwrap();
        let put = |file: &mut Vec<u8>| {
            file.resize(file.len().max(start + count), 0);
            file[start..][..count].copy_from_slice(&data[..count]);
        };
        let node = &mut self.files.nodes[id(call.file)];
        put(&mut node.data);
        let committed = if self.faults.unstable_only {
            v3::Stability::Unstable
        } else {
            call.stable
        };
        if committed != v3::Stability::Unstable {
            put(&mut node.stable);
        }
        v3::WriteOk {
            wcc: v3::Wcc::default(),
            count: count as u32,
            committed,
            verifier: self.files.boots.to_be_bytes(),
        }
    }

    /// A cookie is an index, so that removals make a listing skip entries.
    fn list<'s, E>(
        &'s self,
        dir: Handle,
        cookie: u64,
        shape: impl Fn(v3::EntryPlus<'s>) -> E,
    ) -> v3::Listing<E> {
        let all = &self.files.nodes[id(dir)].entries;
        let page = (1..).zip(all).skip(cookie as usize).take(PAGE_ENTRIES);
        let entries = page.map(|(next, (name, file))| v3::EntryPlus {
            entry: v3::Entry {
                fileid: *file as u64,
                name,
                cookie: next % self.faults.cookie_cycle.unwrap_or(u64::MAX),
            },
            attributes: self.optional(self.files.attributes(*file)),
            handle: self.optional(handle(*file)),
        });
        v3::Listing {
            dir_attributes: None,
            verifier: if self.faults.checks_cookies {
                (all.len() as u64).to_be_bytes()
            } else {
                [0; 8]
            },
            entries: List(entries.map(shape).collect()),
            eof: cookie as usize + PAGE_ENTRIES >= all.len(),
        }
    }
}

const PAGE_ENTRIES: usize = 3;

fn info() -> v3::FsInfoOk {
    let sizes = v3::TransferSizes {
        max: TRANSFER_BYTES as u32,
        preferred: TRANSFER_BYTES as u32,
        multiple: 1,
    };
    v3::FsInfoOk {
        attributes: None,
        read: sizes,
        write: sizes,
        readdir_preferred: sizes.max,
        file_bytes_max: u64::MAX,
        time_delta: v3::Time::default(),
        properties: 0,
    }
}

fn handle(id: usize) -> Handle {
    Handle::new(&id.to_be_bytes()).unwrap()
}

fn id(handle: Handle) -> usize {
    usize::from_be_bytes(handle.as_bytes().try_into().unwrap())
}

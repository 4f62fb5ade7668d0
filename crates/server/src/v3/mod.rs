//! The NFSv3 front end (RFC 1813), with NFSACL: it decodes a call, asks the export, and encodes
//! the answer.
//!
//! Calls that are usually served from memory run where they arrive, on an event loop. Those that
//! wait for the disk by design, and listings, which can be long, are handed to a worker first.

#![expect(
    clippy::result_large_err,
    reason = "no failure is larger than its success"
)]

mod attributes;
mod convert;
mod directory;
mod file;
mod listing;
mod nfsacl;
mod reply;

use std::hash::Hash;
use std::time::Instant;

use flitfs_fs::{self as fs, FileSystem};
use flitfs_nfs::nfsacl::{GetAcl, SetAcl};
use flitfs_nfs::v3::{self, Handle, Stability, Status, Wcc};
use flitfs_nfs::{Outcome, Request};
use flitfs_rpc::server::{Call, Fault};
use flitfs_rpc::{Credential, Refusal};
use flitfs_xdr::{Decode, Encode, Message};

pub(crate) use self::convert::{device, rights, stability};
pub(crate) use self::listing::BYTES_MAX as LISTING_BYTES_MAX;
pub(crate) use self::nfsacl::to_wire as acl_to_wire;
use self::reply::{Cause, Failure, Reply};
use crate::export::{Actor, Change, Object};
use crate::metrics::Event;
use crate::reply_cache::{ConnectionId, ReplyCache, Seen};

/// What NFSv3 remembers between calls.
pub(crate) struct V3 {
    /// Apart from the rest, whose replies a stream of writes would otherwise push out at once.
    writes: ReplyCache,
    changes: ReplyCache,
}

impl V3 {
    pub(crate) fn new() -> Self {
        Self {
            writes: ReplyCache::new(WRITE_REPLIES_MAX),
            changes: ReplyCache::new(CHANGE_REPLIES_MAX),
        }
    }

    pub(crate) fn call<F: FileSystem>(
        &self,
        actor: &Actor<F>,
        connection: ConnectionId,
        call: Call,
        out: &mut Message,
    ) -> Result<(), Fault> {
        let it = Handler {
            actor,
            connection,
            call,
            v3: self,
        };
        if it.call.procedure.program == flitfs_nfs::nfsacl::PROGRAM {
            return match it.call.procedure.number {
                GetAcl::NUMBER => it.run(Handler::get_acl, out),
                SetAcl::NUMBER => it.run_once(Handler::set_acl, out),
                _ => Err(Refusal::ProcedureUnavailable.into()),
            };
        }
        match it.call.procedure.number {
            v3::GetAttr::NUMBER => it.run(Handler::get_attr, out),
            v3::SetAttr::NUMBER => it.run_once(Handler::set_attr, out),
            v3::Lookup::NUMBER => it.run(Handler::lookup, out),
            v3::Access::NUMBER => it.run(Handler::access, out),
            v3::ReadLink::NUMBER => it.run(Handler::read_link, out),
            v3::Read::NUMBER => it.run(Handler::read, out),
            v3::Write::NUMBER => it.run_write(out),
            v3::Create::NUMBER => it.run_once(Handler::create, out),
            v3::MkDir::NUMBER => it.run_once(Handler::mk_dir, out),
            v3::Symlink::NUMBER => it.run_once(Handler::symlink, out),
            v3::MkNod::NUMBER => it.run_once(Handler::mk_nod, out),
            v3::Remove::NUMBER => it.run_once(Handler::remove, out),
            v3::RmDir::NUMBER => it.run_once(Handler::rm_dir, out),
            v3::Rename::NUMBER => it.run_once(Handler::rename, out),
            v3::Link::NUMBER => it.run_once(Handler::link, out),
            v3::ReadDir::NUMBER => it.on_worker()?.run(Handler::read_dir, out),
            v3::ReadDirPlus::NUMBER => it.on_worker()?.run(Handler::read_dir_plus, out),
            v3::FsStat::NUMBER => it.run(Handler::fs_stat, out),
            v3::FsInfo::NUMBER => it.run(Handler::fs_info, out),
            v3::PathConf::NUMBER => it.run(Handler::path_conf, out),
            v3::Commit::NUMBER => it.on_worker()?.run(Handler::commit, out),
            _ => Err(Refusal::ProcedureUnavailable.into()),
        }
    }
}

/// One call being served. Each procedure is a method, in the module of its kind.
struct Handler<'a, 'c, F> {
    actor: &'a Actor<'a, F>,
    connection: ConnectionId,
    call: Call<'c>,
    v3: &'a V3,
}

/// The ways to run a procedure.
impl<'c, F: FileSystem> Handler<'_, 'c, F> {
    fn on_worker(&self) -> Result<&Self, Fault> {
        self.call.may_block.then_some(self).ok_or(Fault::WouldBlock)
    }

    /// Runs a procedure that may be repeated.
    fn run<P, T>(
        &self,
        procedure: impl FnOnce(&Self, P) -> Reply<T, P::Failed>,
        out: &mut Message,
    ) -> Result<(), Fault>
    where
        P: v3::Procedure + Decode<'c>,
        T: Encode,
    {
        let reply = procedure(self, self.call.arguments.clone().decode()?);
        out.put(&self.outcome::<P, T>(reply)?);
        Ok(())
    }

    /// Runs, on a worker, a procedure that must not be repeated.
    fn run_once<P, T>(
        &self,
        procedure: impl FnOnce(&Self, P) -> Reply<T, P::Failed>,
        out: &mut Message,
    ) -> Result<(), Fault>
    where
        P: v3::Procedure + Decode<'c>,
        T: Encode,
    {
        let arguments: P = self.on_worker()?.call.arguments.clone().decode()?;
        let contents = arguments
            .to_message()
            .into_bytes()
            .map_err(|_| Refusal::SystemError)?;
        self.deduplicate::<P, T>(
            &self.v3.changes,
            contents,
            || procedure(self, arguments),
            out,
        )
    }

    fn run_write(&self, out: &mut Message) -> Result<(), Fault> {
        let v3::Write {
            file,
            offset,
            count,
            stable,
            data,
        } = self.call.arguments.clone().decode()?;
        if stable != Stability::Unstable {
            self.on_worker()?;
        }
        let data = data.into_bytes().map_err(|_| Refusal::SystemError)?;
        if data.len() != count as usize {
            return Err(Refusal::GarbageArguments.into());
        }
        let sample = &data[..data.len().min(WRITE_SAMPLE_BYTES)];
        let contents = (file.as_bytes(), offset, count, stable as u32, sample);
        let write = || self.write(&file, offset, &data, stable);
        self.deduplicate::<v3::Write, _>(&self.v3.writes, contents, write, out)
    }

    fn deduplicate<P: v3::Procedure, T: Encode>(
        &self,
        cache: &ReplyCache,
        contents: impl Hash,
        procedure: impl FnOnce() -> Reply<T, P::Failed>,
        out: &mut Message,
    ) -> Result<(), Fault> {
        let user = match self.call.credential {
            Credential::Sys(claim) => Some((claim.uid, claim.gid)),
            _ => None,
        };
        let key = cache.key(
            self.actor.client(),
            self.call.xid,
            (P::PROGRAM, P::NUMBER, user, contents),
        );
        match cache.begin(key, Instant::now(), self.call.may_block) {
            Seen::Running => return Err(Fault::WouldBlock),
            Seen::Answered(results) => {
                self.actor.shared.count(Event::ReplyCacheHit);
                out.put_fixed(&results);
            }
            Seen::Never(ticket) => {
                let outcome = self.outcome::<P, T>(procedure())?;
                let start = out.reduced().len();
                out.put(&outcome);
                // JUKEBOX asks for this very call again, which must then run.
                if !matches!(outcome, Outcome::Failed(Status::JUKEBOX, _)) {
                    ticket.finish(&out.reduced()[start..], self.connection, Instant::now());
                }
            }
        }
        Ok(())
    }

    fn outcome<P: v3::Procedure, T>(
        &self,
        reply: Reply<T, P::Failed>,
    ) -> Result<Outcome<T, P::Failed>, Fault> {
        match reply {
            Ok(results) => Ok(Outcome::Ok(results)),
            Err(Failure {
                cause: Cause::Fs(fs::Error::WouldBlock),
                ..
            }) if !self.call.may_block => Err(Fault::WouldBlock),
            Err(Failure { cause, body }) => {
                let status = cause.status();
                tracing::debug!("{} from {}: {status}", P::NAME, self.actor.client());
                Ok(Outcome::Failed(status, body))
            }
        }
    }
}

/// What the procedures share.
impl<'a, F: FileSystem> Handler<'a, '_, F> {
    fn resolve(&self, handle: &Handle) -> Result<Object<F>, Cause> {
        Ok(self.actor.resolve(self.actor.verify(handle.as_bytes())?)?)
    }

    /// Answers a question about a file. Its attributes go with the answer, and with a failure too.
    fn inspect<T>(
        &self,
        handle: &Handle,
        answer: impl FnOnce(&Object<F>, Option<v3::Attributes>) -> Result<T, Cause>,
    ) -> Reply<T, Option<v3::Attributes>> {
        let object = self.resolve(handle)?;
        let attributes = Some(convert::attributes(&object.attributes));
        answer(&object, attributes).map_err(|cause| cause.with(attributes))
    }

    /// Changes a file, and reports its attributes on either side whether that works or not.
    fn change<T>(
        &self,
        handle: &Handle,
        act: impl FnOnce(&Object<F>) -> Result<T, Cause>,
    ) -> Reply<(T, Wcc), Wcc> {
        let target = self.target(handle)?;
        let result = act(&target.object);
        reply::with_body(result, self.wcc(&target))
    }

    fn target(&self, handle: &Handle) -> Result<Target<'a, F>, Cause> {
        let id = self.actor.verify(handle.as_bytes())?;
        let change = self.actor.begin_change(&id);
        Ok(Target {
            object: self.actor.resolve(id)?,
            change,
        })
    }

    fn wcc(&self, Target { object, change }: &Target<F>) -> Wcc {
        let after = self.actor.attributes(object).ok();
        let is_alone = after.is_some_and(|after| change.is_alone(after.ctime));
        Wcc {
            before: is_alone.then(|| convert::wcc_attributes(&object.attributes)),
            after: after.as_ref().map(convert::attributes),
        }
    }
}

/// A file that is being changed.
struct Target<'a, F: FileSystem> {
    object: Object<F>,
    change: Change<'a>,
}

/// About 5 MiB: the windows of 128 Linux clients, all full at once.
const WRITE_REPLIES_MAX: usize = 16 * 1024;
/// About 16 MiB.
const CHANGE_REPLIES_MAX: usize = 32 * 1024;
/// How much of a write's data helps to tell it from another with the same XID, file and range.
const WRITE_SAMPLE_BYTES: usize = 4096;

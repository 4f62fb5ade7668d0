//! The NFSv3 front end (RFC 1813), with NFSACL. It decodes a call, has the export layer do the
//! work, and encodes the results.
//!
//! [`V3Handler::start`] picks the procedure. An idempotent one simply runs. Any other goes through
//! a [`ReplyCache`], so that a retransmission gets the first reply and does not run again.

mod attributes;
mod convert;
mod demand;
mod directory;
mod file;
mod listing;
mod nfsacl;
mod reply;

use std::hash::Hash;
use std::time::Instant;

use flitfs_fs::BoxFuture;
use flitfs_nfs::nfsacl::{GetAcl, SetAcl};
use flitfs_nfs::v3::{self, Handle, Status, Wcc};
use flitfs_nfs::{Outcome, Request};
use flitfs_rpc::server::Call;
use flitfs_rpc::{Principal, Refusal};
use flitfs_runtime::pin_in_place;
use flitfs_xdr::{Decode, Encode, Message};

pub(crate) use self::demand::demand;
use self::reply::{Failure, FailureCause, Reply};
use crate::export::{Change, Object, RequestContext};
use crate::metrics::Event;
use crate::reply_cache::{CacheLookup, CallKey, ConnectionId, Duplicate, ReplyCache};
use crate::state::PrincipalId;

/// What NFSv3 remembers between calls.
pub(crate) struct V3 {
    /// The replies to WRITE. They have a cache of their own, because a stream of writes would evict
    /// all other replies at once.
    writes: ReplyCache,
    /// The replies to the other procedures that are not idempotent.
    changes: ReplyCache,
}

impl V3 {
    pub(crate) fn new() -> Self {
        Self {
            writes: ReplyCache::new(WRITE_REPLIES_MAX),
            changes: ReplyCache::new(CHANGE_REPLIES_MAX),
        }
    }

    pub(crate) async fn call(
        &self,
        request: &RequestContext<'_>,
        connection: ConnectionId,
        call: Call<'_>,
        out: &mut Message,
    ) -> Result<(), Refusal> {
        let handler = V3Handler {
            request,
            connection,
            call,
            v3: self,
        };
        let start = out.reduced().len();
        handler.start(out)?.await;
        // No results were encoded only if the call is a duplicate that needs no reply.
        if out.reduced().len() == start {
            return Err(Refusal::Dropped);
        }
        Ok(())
    }
}

/// The future of a procedure that was accepted. Each is boxed by itself, so that a small procedure
/// does not pay for copying the state of the largest.
type ProcedureFuture<'a> = Result<BoxFuture<'a, ()>, Refusal>;

/// One call being served. Each procedure is a method, in the module of its kind.
struct V3Handler<'a, 'c> {
    request: &'a RequestContext<'a>,
    connection: ConnectionId,
    call: Call<'c>,
    v3: &'a V3,
}

impl<'c> V3Handler<'_, 'c> {
    /// Decodes the arguments, and returns the future that runs the procedure and appends its
    /// results to `out`.
    fn start<'s>(&'s self, out: &'s mut Message) -> ProcedureFuture<'s> {
        if self.call.procedure.program == flitfs_nfs::nfsacl::PROGRAM {
            return match self.call.procedure.number {
                GetAcl::NUMBER => self.run(Self::get_acl, out),
                SetAcl::NUMBER => self.run_once(Self::set_acl, out),
                _ => Err(Refusal::ProcedureUnavailable),
            };
        }
        match self.call.procedure.number {
            v3::GetAttr::NUMBER => self.run(Self::get_attr, out),
            v3::SetAttr::NUMBER => self.run_once(Self::set_attr, out),
            v3::Lookup::NUMBER => self.run(Self::lookup, out),
            v3::Access::NUMBER => self.run(Self::access, out),
            v3::ReadLink::NUMBER => self.run(Self::read_link, out),
            v3::Read::NUMBER => self.run(Self::read, out),
            v3::Write::NUMBER => self.run_write(out),
            v3::Create::NUMBER => self.run_once(Self::create, out),
            v3::MkDir::NUMBER => self.run_once(Self::mk_dir, out),
            v3::Symlink::NUMBER => self.run_once(Self::symlink, out),
            v3::MkNod::NUMBER => self.run_once(Self::mk_nod, out),
            v3::Remove::NUMBER => self.run_once(Self::remove, out),
            v3::RmDir::NUMBER => self.run_once(Self::rm_dir, out),
            v3::Rename::NUMBER => self.run_once(Self::rename, out),
            v3::Link::NUMBER => self.run_once(Self::link, out),
            v3::ReadDir::NUMBER => self.run(Self::read_dir, out),
            v3::ReadDirPlus::NUMBER => self.run(Self::read_dir_plus, out),
            v3::FsStat::NUMBER => self.run(Self::fs_stat, out),
            v3::FsInfo::NUMBER => self.run(Self::fs_info, out),
            v3::PathConf::NUMBER => self.run(Self::path_conf, out),
            v3::Commit::NUMBER => self.run(Self::commit, out),
            _ => Err(Refusal::ProcedureUnavailable),
        }
    }

    /// Runs an idempotent procedure, without the reply cache.
    fn run<'s, P, T, R>(
        &'s self,
        procedure: impl FnOnce(&'s Self, P) -> R + Send + 's,
        out: &'s mut Message,
    ) -> ProcedureFuture<'s>
    where
        P: v3::Procedure + Decode<'c> + Send + 's,
        T: Encode,
        R: Future<Output = Reply<T, P::Failed>> + Send + 's,
    {
        if self.call.must_retry_later {
            return self.retry_later::<P>(None, out);
        }
        let arguments = self.call.arguments.clone().decode()?;
        Ok(pin_in_place(|| async move {
            let reply = procedure(self, arguments).await;
            out.put(&self.outcome::<P, T>(reply));
        }))
    }

    /// Runs a procedure that must not be repeated, through the reply cache.
    fn run_once<'s, P, T, R>(
        &'s self,
        procedure: impl FnOnce(&'s Self, P) -> R + Send + 's,
        out: &'s mut Message,
    ) -> ProcedureFuture<'s>
    where
        P: v3::Procedure + Decode<'c> + Send + 's,
        T: Encode + 's,
        R: Future<Output = Reply<T, P::Failed>> + Send + 's,
    {
        let cache = &self.v3.changes;
        let arguments: P = match self.call.arguments.clone().decode() {
            Err(_) if self.call.must_retry_later => return self.retry_later::<P>(Some(cache), out),
            arguments => arguments?,
        };
        let contents = arguments.to_message().into_bytes();
        let key = self.key::<P>(cache, contents.map_err(|_| Refusal::SystemError)?);
        let change = move || procedure(self, arguments);
        Ok(pin_in_place(|| {
            self.deduplicate::<P, T, R>(cache, key, change, out)
        }))
    }

    /// Like [`Self::run_once`], but for WRITE, whose key covers only the start of its data.
    fn run_write<'s>(&'s self, out: &'s mut Message) -> ProcedureFuture<'s> {
        let cache = &self.v3.writes;
        if self.call.must_retry_later {
            return self.retry_later::<v3::Write>(Some(cache), out);
        }
        let v3::Write {
            file,
            offset,
            count,
            stable,
            data,
        } = self.call.arguments.clone().decode()?;
        let data = data.into_bytes().map_err(|_| Refusal::SystemError)?;
        if data.len() != count as usize {
            return Err(Refusal::GarbageArguments);
        }
        let sample = &data[..data.len().min(WRITE_SAMPLE_BYTES)];
        let contents = (file.as_bytes(), offset, count, stable as u32, sample);
        let key = self.key::<v3::Write>(cache, contents);
        let write = move || self.write(file, offset, data, stable);
        Ok(pin_in_place(|| {
            self.deduplicate::<v3::Write, _, _>(cache, key, write, out)
        }))
    }

    /// Answers JUKEBOX, for a call whose account is stalled.
    ///
    /// Too little of the call may have arrived to compute its key in `cache`. So this first waits
    /// for any running call with the same XID, which may be its original: the client's next try
    /// must not overtake that call.
    fn retry_later<'s, P: v3::Procedure>(
        &'s self,
        cache: Option<&'s ReplyCache>,
        out: &'s mut Message,
    ) -> ProcedureFuture<'s> {
        Ok(Box::pin(async move {
            while let Some(duplicate) = cache.and_then(|cache| {
                cache.find_running(self.request.client(), self.call.xid, self.connection)
            }) {
                if !self.await_original(duplicate).await {
                    return;
                }
            }
            self.jukebox::<P>(out);
        }))
    }

    /// Waits for the original of a duplicate call to end. Returns false if the duplicate needs no
    /// reply, or if its connection ends first. A client repeats a stalled call every minute, and
    /// those duplicates must not pile up.
    async fn await_original(&self, duplicate: Duplicate) -> bool {
        if duplicate.is_redundant && self.call.can_share_reply() {
            return false;
        }
        tokio::select! {
            biased;
            _ = duplicate.ended => true,
            () = self.call.backchannel.closed() => false,
        }
    }

    fn jukebox<P: v3::Procedure>(&self, out: &mut Message) {
        out.put(&self.outcome::<P, ()>(Err(Status::JUKEBOX.into())));
    }

    fn key<P: v3::Procedure>(&self, cache: &ReplyCache, contents: impl Hash) -> CallKey {
        let gid = match self.call.principal {
            Principal::Sys(claim) => Some(claim.gid),
            Principal::Anonymous | Principal::Kerberos(..) | Principal::Key(_) => None,
        };
        let user = (PrincipalId::of(self.call.principal), gid);
        let contents = (P::PROGRAM, P::NUMBER, user, contents);
        cache.key(self.request.client(), self.call.xid, contents)
    }

    /// Runs `procedure` and caches its results, unless `cache` has or will have them already.
    async fn deduplicate<P: v3::Procedure, T: Encode, R>(
        &self,
        cache: &ReplyCache,
        key: CallKey,
        procedure: impl FnOnce() -> R,
        out: &mut Message,
    ) where
        R: Future<Output = Reply<T, P::Failed>>,
    {
        let pending = loop {
            match cache.begin(key, self.connection, Instant::now()) {
                CacheLookup::Miss(_) if self.call.must_retry_later => {
                    return self.jukebox::<P>(out);
                }
                CacheLookup::Miss(pending) => break pending,
                CacheLookup::InProgress(duplicate) => {
                    if !Box::pin(self.await_original(duplicate)).await {
                        return;
                    }
                }
                CacheLookup::Hit(results) => {
                    self.request.common.count(Event::ReplyCacheHit);
                    out.put_fixed(&results);
                    return;
                }
            }
        };
        let reply = procedure().await;
        let outcome = self.outcome::<P, T>(reply);
        let start = out.reduced().len();
        out.put(&outcome);
        // JUKEBOX is not cached: it asks for this very call again, which must then run.
        if !matches!(outcome, Outcome::Failed(Status::JUKEBOX, _)) {
            pending.finish(&out.reduced()[start..], self.connection, Instant::now());
        }
    }

    fn outcome<P: v3::Procedure, T>(&self, reply: Reply<T, P::Failed>) -> Outcome<T, P::Failed> {
        match reply {
            Ok(results) => Outcome::Ok(results),
            Err(Failure { cause, body }) => {
                let status = cause.status();
                tracing::debug!("{} from {}: {status}", P::NAME, self.request.client());
                Outcome::Failed(status, body)
            }
        }
    }
}

/// Helpers for the procedures.
impl<'a> V3Handler<'a, '_> {
    /// Verifies `handle`, and resolves its file.
    async fn resolve(&self, handle: &Handle) -> Result<Object, FailureCause> {
        let id = self.request.verify(handle.as_bytes())?;
        Ok(self.request.resolve(id).await?)
    }

    /// Resolves a file for a procedure that does not change it. Also returns its post-operation
    /// attributes, which go in the reply even if the procedure fails.
    async fn resolve_with_attributes(
        &self,
        handle: &Handle,
    ) -> Result<(Object, Option<v3::Attributes>), FailureCause> {
        let object = self.resolve(handle).await?;
        let attributes = convert::attributes(&object.attributes);
        Ok((object, Some(attributes)))
    }

    /// Resolves a file that is about to be changed. Its [`Self::wcc`] goes in the reply whether the
    /// change succeeds or not.
    async fn resolve_for_change(&self, handle: &Handle) -> Result<ChangeTarget<'a>, FailureCause> {
        let id = self.request.verify(handle.as_bytes())?;
        let change = self.request.begin_change(&id);
        Ok(ChangeTarget {
            object: self.request.resolve(id).await?,
            change,
        })
    }

    /// The weak cache consistency data for a change that has ended. The attributes from before it
    /// are left out if another change may have overlapped.
    async fn wcc(&self, ChangeTarget { object, change }: &ChangeTarget<'_>) -> Wcc {
        let after = self.request.attributes(object).await.ok();
        let is_alone = after.is_some_and(|after| change.is_alone(after.ctime));
        Wcc {
            before: is_alone.then(|| convert::wcc_attributes(&object.attributes)),
            after: after.as_ref().map(convert::attributes),
        }
    }
}

/// A file that is being changed.
struct ChangeTarget<'a> {
    object: Object,
    change: Change<'a>,
}

/// Enough for the windows of 128 Linux clients, all full at once. It takes about 5 MiB.
const WRITE_REPLIES_MAX: usize = 16 * 1024;
/// A full cache of this many replies takes about 16 MiB.
const CHANGE_REPLIES_MAX: usize = 32 * 1024;
/// How much of a write's data helps to tell it from another with the same XID, file and range.
const WRITE_SAMPLE_BYTES: usize = 4096;

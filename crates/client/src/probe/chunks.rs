//! The checks that make a real call with each kind of chunk.
//!
//! The long chunks also show whether full-size packets pass. A Write chunk needs a file to read, so
//! the probe looks for one. A Read chunk needs a WRITE, which is made only to a scratch file: a
//! server might carry out even a WRITE to a directory. Bytes that went over RDMA are compared with
//! the same bytes read over TCP.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::ErrorKind;

use bytes::Bytes;
use flitfs_rpc as rpc;
use tokio::time::{sleep, timeout};

use super::diagnose;
use super::remedy::{Remedy, SkipReason};
use super::report::{Aborted, Check, Checklist, Fact, Fault, Step};
use super::target::{Location, Target};
use crate::diagnostics::{self, Connection, PACKET_BYTES_MAX, within};
use crate::mount::{Cookie, Creation, Handle, Mount, Node, Stability};
use crate::{Cause, Version};

pub(super) async fn examine(
    target: &Target,
    connection: &Connection,
    rdma: &Mount,
    location: &Location,
    checklist: &mut Checklist,
) -> Result<(), Aborted> {
    let reference = target.mount.as_ref().unwrap_or(rdma);
    let found = async {
        let node = target.resolve(reference, target.probe.url.path()).await?;
        if node.metadata.is_dir() {
            return Ok((node, node));
        }
        Ok((node, target.resolve(reference, location.path()).await?))
    };
    let (node, dir) = found
        .await
        .map_err(|cause| checklist.abort(target.bad_path(Step::PositionZero, cause)))?;
    let chunks = ChunkChecks {
        target,
        connection,
        rdma,
        reference,
        node,
        dir: dir.handle,
    };

    chunks
        .step(Step::ReplyChunk, chunks.reply_chunk(), checklist)
        .await?;
    if target.probe.writes {
        chunks.with_scratch_file(checklist).await?;
    } else {
        checklist.push(Step::ScratchFile.skipped_for(SkipReason::NoScratchFile));
        chunks.without_writing(checklist).await?;
    }
    checklist.update(Step::MtuBack.skipped_for(SkipReason::NoLongReply));
    // This check comes last, because a server that drops the call never returns its credit.
    checklist.require(chunks.position_zero().await)
}

struct ChunkChecks<'a> {
    target: &'a Target,
    connection: &'a Connection,
    rdma: &'a Mount,
    /// The same export over TCP, if the server has that.
    reference: &'a Mount,
    /// What the URL names.
    node: Node,
    /// The URL's directory, or else the one to mount.
    dir: Handle,
}

impl ChunkChecks<'_> {
    /// Makes the calls of a step, and records what they show of the MTU too.
    async fn step(
        &self,
        step: Step,
        calls: impl Future<Output = Result<Check, Cause>>,
        checklist: &mut Checklist,
    ) -> Result<(), Aborted> {
        let mtu_step = match step {
            Step::ReadChunk => Step::MtuOut,
            _ => Step::MtuBack,
        };
        let outcome = tokio::select! {
            biased;
            outcome = within(self.target.probe.disk_timeout(), calls) => outcome,
            () = self.wait_until_stalled() => {
                checklist.update(diagnose::large_packets_lost(self.target, mtu_step));
                return Err(Aborted);
            }
        };
        let check = outcome.unwrap_or_else(|cause| diagnose::call(step, cause));
        if let [(_, Fact::Number(bytes @ PACKET_BYTES_MAX..))] = check.facts[..] {
            checklist.update(mtu_step.passed(format_args!("a chunk of {bytes} bytes arrives")));
        }
        checklist.require(check)
    }

    /// Returns once a NULL call gets no answer. A lost packet delays that answer, but a slow disk
    /// does not.
    async fn wait_until_stalled(&self) {
        let step_timeout = self.target.probe.step_timeout;
        loop {
            sleep(step_timeout / 2).await;
            let ping = self.connection.ping_behind_calls(step_timeout / 10);
            if timeout(step_timeout, ping).await.is_err() {
                return;
            }
        }
    }

    async fn position_zero(&self) -> Check {
        let step = Step::PositionZero;
        let connection = self.connection;
        let step_timeout = self.target.probe.step_timeout;
        match within(
            step_timeout,
            diagnostics::inode_by_position_zero(self.rdma, self.node.handle),
        )
        .await
        {
            Ok(inode) if inode == self.node.metadata.inode => {
                step.passed("the server fetched a whole GETATTR, and answered it")
            }
            Ok(_) => step.failed(
                "a GETATTR was answered for another file",
                diagnose::bad_transfer(),
            ),
            Err(Cause::Rpc(rpc::Error::TimedOut { .. }))
                if within(step_timeout, connection.ping()).await.is_ok() =>
            {
                step.warning(
                    "the server ignores a call that it has to fetch whole",
                    Fault::NoAnswer.remedy(Remedy::UseTcpForLongCalls),
                )
            }
            Err(cause) => diagnose::call(step, cause),
        }
    }

    async fn reply_chunk(&self) -> Result<Check, Cause> {
        let step = Step::ReplyChunk;
        let call = match self.rdma.version() {
            Version::V3 => "READDIRPLUS",
            _ => "READDIR",
        };
        Ok(
            match diagnostics::list_by_reply_chunk(self.rdma, self.dir).await {
                Ok(0) => step.skipped(
                    "the listing is so short that it came inline; name a larger directory",
                ),
                Ok(bytes) => step
                    .passed(format_args!("{call} returned {bytes} bytes in it"))
                    .with("bytes", Fact::Number(bytes)),
                Err(cause) if is_refusal(&cause) => step
                    .skipped(format_args!("cannot list the directory: {cause}"))
                    .with_error(cause),
                Err(cause) => return Err(cause),
            },
        )
    }

    async fn without_writing(&self, checklist: &mut Checklist) -> Result<(), Aborted> {
        checklist.push(Step::ReadChunk.skipped_for(SkipReason::NeedsWrite));
        if let Ok(Some(file)) = within(self.target.probe.disk_timeout(), self.find_file()).await {
            return self
                .step(Step::WriteChunk, self.read(file), checklist)
                .await;
        }
        checklist.push(Step::WriteChunk.skipped_for(SkipReason::NoFileToRead));
        Ok(())
    }

    async fn with_scratch_file(&self, checklist: &mut Checklist) -> Result<(), Aborted> {
        let step = Step::ScratchFile;
        let disk_timeout = self.target.probe.disk_timeout();
        let name = format!(".flitfs-probe-{:016x}", fastrand::u64(..));
        let dir = self.dir;
        let file = OsStr::new(&name);
        let how = Creation::Temporary(None);
        let made = within(disk_timeout, self.reference.create(dir, file, 0o600, how)).await;
        let outcome = match &made {
            Ok(made) => self.write_and_read(made.node.handle, checklist).await,
            Err(_) => self.without_writing(checklist).await,
        };
        let removed = match &made {
            Err(cause) if is_refusal(cause) => Ok(()),
            // A CREATE that got no answer may have run.
            _ => within(disk_timeout, self.reference.remove_file(dir, file)).await,
        };
        checklist.push(match (made, removed) {
            (_, Err(cause)) if cause.kind() != ErrorKind::NotFound => step
                .warning(
                    format_args!("{name} may be left: {cause}"),
                    Fault::CannotWrite.remedy(Remedy::RemoveScratchFile),
                )
                .with_error(cause),
            (Err(cause), _) => {
                let problem = Fault::CannotWrite.remedy(Remedy::UseWritableDirectory);
                step.warning(format_args!("cannot make one: {cause}"), problem)
                    .with_error(cause)
            }
            _ => step.passed(format_args!("made and removed {name}")),
        });
        outcome
    }

    async fn write_and_read(&self, file: Handle, checklist: &mut Checklist) -> Result<(), Aborted> {
        self.step(Step::ReadChunk, self.write(file), checklist)
            .await?;
        self.step(Step::WriteChunk, self.read(file), checklist)
            .await
    }

    async fn write(&self, file: Handle) -> Result<Check, Cause> {
        let step = Step::ReadChunk;
        let Some(data) = self.payload() else {
            return Ok(step.skipped(ALL_INLINE));
        };
        let len = data.len();
        let open = self.rdma.open_unchecked(file);
        match open.write(0, data.clone(), Stability::Unstable).await {
            Err(cause) if is_refusal(&cause) => {
                return Ok(step
                    .skipped(format_args!("cannot write: {cause}"))
                    .with_error(cause));
            }
            written => written?,
        }
        let found = self.read_start(file, len).await?;
        Ok(if !found.is_empty() && data.starts_with(&found) {
            step.passed(format_args!("a WRITE of {len} bytes arrived intact"))
                .with("bytes", Fact::Number(len))
        } else {
            step.failed(
                "what was written reads back differently",
                diagnose::bad_transfer(),
            )
        })
    }

    async fn read(&self, file: Handle) -> Result<Check, Cause> {
        let step = Step::WriteChunk;
        let before = self.read_start(file, DATA_BYTES).await?;
        let len = DATA_BYTES.min(self.rdma.limits().read_bytes);
        let (data, placed) = diagnostics::read_by_write_chunk(self.rdma, file, len).await?;
        let len = data.len().min(before.len());
        if len == 0 {
            return Ok(step.skipped("the file is empty"));
        }
        if data[..len] != before[..len] {
            let after = self.read_start(file, DATA_BYTES).await?;
            return Ok(if after == before {
                step.failed(
                    "a READ returned other bytes than the file holds",
                    diagnose::bad_transfer(),
                )
            } else {
                step.skipped("the file changed while it was read")
            });
        }
        Ok(match placed {
            0 => step.skipped("the server sent the data of a READ inline instead"),
            _ => step
                .passed(format_args!(
                    "a READ returned the right {placed} bytes in it"
                ))
                .with("bytes", Fact::Number(placed)),
        })
    }

    /// The start of a file, as TCP shows it.
    async fn read_start(&self, file: Handle, len: usize) -> Result<Bytes, Cause> {
        self.reference.open_unchecked(file).read(0, len).await
    }

    /// Random bytes for one WRITE, unless it would be too short to need a Read chunk.
    fn payload(&self) -> Option<Bytes> {
        let len = DATA_BYTES.min(self.rdma.limits().write_bytes);
        let mut data = vec![0; len];
        fastrand::fill(&mut data);
        (len >= INLINE_BYTES_MAX).then(|| data.into())
    }

    /// A file that we may read: the URL's, or the largest near the start of its directory.
    async fn find_file(&self) -> Result<Option<Handle>, Cause> {
        let mut nodes = vec![self.node];
        let mut dirs = VecDeque::from([self.dir]);
        for _ in 0..=SEARCH_MAX {
            nodes.retain(|node| node.metadata.is_file() && node.metadata.size > 0);
            nodes.sort_by_key(|node| Reverse(node.metadata.size));
            for node in nodes.drain(..).take(SEARCH_MAX) {
                if self.read_start(node.handle, 1).await.is_ok() {
                    return Ok(Some(node.handle));
                }
            }
            let Some(dir) = dirs.pop_front() else {
                break;
            };
            let mut listing = self.reference.read_dir(dir, Cookie::START);
            while nodes.len() < ENTRIES_MAX
                && let Some(Ok(entry)) = listing.next().await
            {
                let Ok(node) = entry.node else { break };
                nodes.push(node);
            }
            dirs.extend(
                nodes
                    .iter()
                    .filter(|node| node.metadata.is_dir())
                    .map(|node| node.handle),
            );
        }
        Ok(None)
    }
}

/// Whether the server ran the procedure and answered with an NFS error.
fn is_refusal(cause: &Cause) -> bool {
    matches!(
        cause,
        Cause::Io(_)
            | Cause::ReadOnly
            | Cause::Denied(_)
            | Cause::CreationRefused(_)
            | Cause::NotPermitted(_)
    )
}

/// Several full packets, and a length that needs XDR padding.
const DATA_BYTES: usize = 32 * 1024 - 1;
/// The most that our client sends inline.
const INLINE_BYTES_MAX: usize = 8 * 1024;
/// How many directories are listed, and how many files in each are tried.
const SEARCH_MAX: usize = 8;
/// How many entries of each directory are looked at: about one reply's worth.
const ENTRIES_MAX: usize = 400;
const ALL_INLINE: &str = "the server takes no WRITE long enough to need one";

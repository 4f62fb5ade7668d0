//! A real call through each kind of chunk.
//!
//! Only WRITE and SYMLINK may carry a Read chunk. To change nothing, the WRITE is aimed at a
//! directory, which a server must refuse and can refuse only once it has decoded the call. A Write
//! chunk needs a file to read, so one is looked for. With leave to write, both use a scratch file,
//! and the bytes that went by RDMA are compared with those that TCP sees.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::ErrorKind;

use bytes::Bytes;
use flitfs_rpc as rpc;
use flitfs_rpc::client::Layout;

use super::diagnose;
use super::report::{Check, Fact, Fault, Log, Step, Stop};
use super::server::Target;
use crate::Cause;
use crate::link::Link;
use crate::model::{Cursor, Export, Handle, Node, Read, Stability, Wanted};
use crate::mount::{Mount, Opened};
use crate::path::is_dot;
use crate::task::within;

pub(super) async fn examine(
    target: &Target,
    link: &Link,
    export: &Export,
    log: &mut Log,
) -> Result<(), Stop> {
    let mount = within(
        target.probe.disk_patience(),
        Mount::v3(link.clone(), export.clone()),
    )
    .await;
    let rdma = mount.map_err(|cause| log.stop(diagnose::call(Step::PositionZero, &cause)))?;
    let reference = target.mount.as_ref().unwrap_or(&rdma);
    let node = target.resolve(reference).await;
    let node = node.map_err(|cause| log.stop(target.bad_path(Step::PositionZero, &cause)))?;
    let chunks = Chunks {
        target,
        rdma: &rdma,
        reference,
        node,
    };

    log.require(
        chunks
            .step(Step::PositionZero, chunks.position_zero())
            .await,
    )?;
    log.require(chunks.step(Step::ReplyChunk, chunks.reply_chunk()).await)?;
    if target.probe.writes {
        return chunks.with_scratch_file(log).await;
    }
    log.push(Step::ScratchFile.skipped("--write would also check the bytes that the server gets"));
    chunks.without_writing(log).await
}

struct Chunks<'a> {
    target: &'a Target,
    rdma: &'a Mount,
    /// The same export over TCP, if the server has that.
    reference: &'a Mount,
    /// What the URL names.
    node: Node,
}

impl Chunks<'_> {
    async fn step(&self, step: Step, calls: impl Future<Output = Result<Check, Cause>>) -> Check {
        match within(self.target.probe.disk_patience(), calls).await {
            Ok(check) => check,
            Err(cause @ Cause::Rpc(rpc::Error::TimedOut { .. })) => {
                let problem = Fault::NoAnswer
                    .cure("see the server's log; if it is merely slow, give a longer --timeout");
                step.failed(cause, problem.or(Fault::MtuMismatch))
            }
            Err(cause) => diagnose::call(step, &cause),
        }
    }

    /// The URL's directory, or else the top of the export.
    fn dir(&self) -> Handle {
        match self.node.metadata.is_dir() {
            true => self.node.handle,
            false => self.rdma.root(),
        }
    }

    async fn position_zero(&self) -> Result<Check, Cause> {
        let step = Step::PositionZero;
        let inode = self
            .rdma
            .link()
            .inode_by_position_zero(self.node.handle)
            .await?;
        Ok(match inode == self.node.metadata.inode {
            true => step.passed("the server fetched a whole GETATTR, and answered it"),
            false => step.failed(
                "a GETATTR was answered for another file",
                diagnose::bad_transfer(),
            ),
        })
    }

    async fn reply_chunk(&self) -> Result<Check, Cause> {
        let step = Step::ReplyChunk;
        let (link, len) = (self.rdma.link(), self.rdma.limits().list_bytes);
        // A server may put a short listing inline, until it is left no room there.
        for layout in [Layout::Plain, Layout::FullHeader] {
            match link.list_by_reply_chunk(self.dir(), len, layout).await {
                Ok(0) => {}
                Ok(bytes) => {
                    let check =
                        step.passed(format_args!("READDIRPLUS returned {bytes} bytes in it"));
                    return Ok(check.with("bytes", Fact::Number(bytes)));
                }
                Err(Cause::Rpc(rpc::Error::Complaint(_))) if layout == Layout::FullHeader => {}
                Err(cause) if is_refusal(&cause) => {
                    return Ok(step.skipped(format_args!("cannot list the directory: {cause}")));
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(step.skipped("the listing is so short that it came inline; name a larger directory"))
    }

    async fn without_writing(&self, log: &mut Log) -> Result<(), Stop> {
        log.require(self.step(Step::ReadChunk, self.refused_write()).await)?;
        let check = match within(self.target.probe.disk_patience(), self.find_file()).await {
            Ok(Some(file)) => self.step(Step::WriteChunk, self.read(file)).await,
            _ => Step::WriteChunk
                .skipped("found no file with data to read; name one in the URL, or give --write"),
        };
        log.require(check)
    }

    async fn refused_write(&self) -> Result<Check, Cause> {
        let step = Step::ReadChunk;
        // Linux can export a single file, and a WRITE to that would not be refused.
        if !self.rdma.node(self.dir()).await?.metadata.is_dir() {
            return Ok(step.skipped("the export has no directory at which to aim a harmless WRITE"));
        }
        let Some(data) = self.payload() else {
            return Ok(step.skipped(ALL_INLINE));
        };
        let len = data.len();
        match self
            .rdma
            .write(&Opened::new(self.dir()), 0, &data, Stability::Unstable)
            .await
        {
            Err(cause) if !is_refusal(&cause) => Err(cause),
            _ => Ok(step.passed(format_args!(
                "a WRITE of {len} bytes was answered (aimed at a directory, to change nothing)"
            ))),
        }
    }

    async fn with_scratch_file(&self, log: &mut Log) -> Result<(), Stop> {
        let (step, patience) = (Step::ScratchFile, self.target.probe.disk_patience());
        let name = format!(".flitfs-probe-{:016x}", fastrand::u64(..));
        let (dir, file) = (self.dir(), OsStr::new(&name));
        let made = within(patience, self.reference.create(dir, file, 0o600, None)).await;
        let outcome = match &made {
            Ok(made) => self.write_and_read(made.node.handle, log).await,
            Err(_) => self.without_writing(log).await,
        };
        let removed = match &made {
            Err(cause) if is_refusal(cause) => Ok(()),
            // A CREATE that got no answer may have run.
            _ => within(patience, self.reference.remove_file(dir, file)).await,
        };
        log.push(match (made, removed) {
            (_, Err(cause)) if cause.kind() != ErrorKind::NotFound => step.warning(
                format_args!("{name} may be left: {cause}"),
                Fault::CannotWrite.cure("remove it"),
            ),
            (Err(cause), _) => {
                let cure = Fault::CannotWrite.cure("name a directory in which this user may write");
                step.warning(format_args!("cannot make one: {cause}"), cure)
            }
            _ => step.passed(format_args!("made and removed {name}")),
        });
        outcome
    }

    async fn write_and_read(&self, file: Handle, log: &mut Log) -> Result<(), Stop> {
        log.require(self.step(Step::ReadChunk, self.write(file)).await)?;
        log.require(self.step(Step::WriteChunk, self.read(file)).await)
    }

    async fn write(&self, file: Handle) -> Result<Check, Cause> {
        let step = Step::ReadChunk;
        let Some(data) = self.payload() else {
            return Ok(step.skipped(ALL_INLINE));
        };
        let len = match self
            .rdma
            .write(&Opened::new(file), 0, &data, Stability::Unstable)
            .await
        {
            Err(cause) if is_refusal(&cause) => {
                return Ok(step.skipped(format_args!("cannot write: {cause}")));
            }
            written => written?.count,
        };
        let found = self.read_start(file, len).await?.data;
        Ok(match !found.is_empty() && data.starts_with(&found) {
            true => step
                .passed(format_args!("a WRITE of {len} bytes arrived intact"))
                .with("bytes", Fact::Number(len)),
            false => step.failed(
                "what was written reads back differently",
                diagnose::bad_transfer(),
            ),
        })
    }

    async fn read(&self, file: Handle) -> Result<Check, Cause> {
        let step = Step::WriteChunk;
        let before = self.read_start(file, DATA_BYTES).await?;
        let len = DATA_BYTES.min(self.rdma.limits().read_bytes);
        let (data, placed) = self.rdma.link().read_by_write_chunk(file, len).await?;
        let len = data.len().min(before.data.len());
        if len == 0 {
            return Ok(step.skipped("the file is empty"));
        }
        if data[..len] != before.data[..len] {
            let after = self.read_start(file, DATA_BYTES).await?;
            return Ok(match after.data == before.data {
                true => step.failed(
                    "a READ returned other bytes than the file holds",
                    diagnose::bad_transfer(),
                ),
                false => step.skipped("the file changed while it was read"),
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
    async fn read_start(&self, file: Handle, len: usize) -> Result<Read, Cause> {
        let file = Opened::new(file);
        self.reference.read(&file, 0, len, Wanted::Data).await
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
        let (mut nodes, mut dirs) = (vec![self.node], VecDeque::from([self.dir()]));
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
            let page = self.reference.read_dir(dir, &mut Cursor::default()).await;
            let entries = page
                .into_iter()
                .flatten()
                .filter(|(name, _)| !is_dot(name.as_encoded_bytes()));
            nodes.extend(entries.filter_map(|(_, node)| node));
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
        Cause::Io(_) | Cause::ReadOnly | Cause::Denied(_) | Cause::NotPermitted(_)
    )
}

/// Several full packets, and a length that needs XDR padding.
const DATA_BYTES: usize = 32 * 1024 - 1;
/// The most that our client sends inline.
const INLINE_BYTES_MAX: usize = 8 * 1024;
/// How many directories are listed, and how many files in each are tried.
const SEARCH_MAX: usize = 8;
const ALL_INLINE: &str = "the server takes no WRITE long enough to need one";

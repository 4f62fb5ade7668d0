//! The temporary files of a sync, and how the next sync resumes those that were left behind.
//!
//! Each is named `.flitfs-NAME-RUN.sync`, where NAME is a hash of its final name and RUN is random.
//! Once its first DONE bytes are on stable storage, and no sooner, it is renamed to
//! `.flitfs-NAME-RUN-VERSION-DONE.sync`, where VERSION is a hash of the source's inode number, size
//! and times. So after any crash, the file holds at least what its name says. Its size proves
//! nothing, since pieces are written in any order.
//!
//! A sync takes a file over by renaming it with a new RUN. Another sync that is still writing the
//! file can then no longer rename it, and fails. Two syncs never write different versions to one
//! file.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::hash::Hasher;
use std::os::unix::ffi::OsStrExt;
use std::time::SystemTime;

use siphasher::sip::SipHasher13;
use tracing::debug;

use super::side::{Destination, Inode, Source, TEMP_FILE_MODE, TempFile};
use crate::mount::SetAttributes;
use crate::{Metadata, Result};

/// How much of which source a temporary file is sure to hold.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Checkpoint {
    version: u64,
    pub(super) done: u64,
}

impl Checkpoint {
    pub(super) fn new(source: &Metadata, done: u64) -> Self {
        // The device number is left out, because it changes with a remount.
        let mut hasher = SipHasher13::new();
        hasher.write(&source.inode.to_be_bytes());
        hasher.write(&source.size.to_be_bytes());
        for time in [source.modified, source.changed] {
            let nanoseconds = match time.duration_since(SystemTime::UNIX_EPOCH) {
                Ok(after) => after.as_nanos(),
                Err(before) => before.duration().as_nanos().wrapping_neg(),
            };
            hasher.write(&nanoseconds.to_be_bytes());
        }
        let version = hasher.finish();
        Self { version, done }
    }
}

/// A new name for a temporary file that is to become `name`.
pub(super) fn temporary_name(name: &OsStr, checkpoint: Option<Checkpoint>) -> OsString {
    let name = hash(name);
    let run = fastrand::u64(..);
    let progress = checkpoint.map(|Checkpoint { version, done }| format!("-{version:016x}-{done}"));
    let progress = progress.unwrap_or_default();
    format!("{PREFIX}{name:016x}-{run:016x}{progress}{SUFFIX}").into()
}

/// Whether this is the name of a temporary file that a sync may be able to resume.
pub(super) fn has_checkpoint(name: &OsStr) -> bool {
    parse(name).is_some_and(|(_, checkpoint)| checkpoint.is_some())
}

/// The hash of the final name, and the checkpoint, if this is the name of a temporary file.
fn parse(temporary: &OsStr) -> Option<(u64, Option<Checkpoint>)> {
    let fields = temporary.to_str()?.strip_prefix(PREFIX)?;
    let fields: Vec<_> = fields.strip_suffix(SUFFIX)?.split('-').collect();
    let hex = |field: &str| u64::from_str_radix(field, 16).ok();
    match fields[..] {
        [name, _] => Some((hex(name)?, None)),
        [name, _, version, done] => {
            let version = hex(version)?;
            let done = done.parse().ok()?;
            Some((hex(name)?, Some(Checkpoint { version, done })))
        }
        _ => None,
    }
}

fn hash(name: &OsStr) -> u64 {
    SipHasher13::new().hash(name.as_bytes())
}

/// The temporary files in a directory, by the hash of their final names.
pub(super) struct LeftoverIndex<E> {
    by_name: HashMap<u64, Vec<E>>,
    count: usize,
}

impl<E> Default for LeftoverIndex<E> {
    fn default() -> Self {
        Self {
            by_name: HashMap::new(),
            count: 0,
        }
    }
}

impl<E: Source> LeftoverIndex<E> {
    /// Adds an entry of the directory, if it is a temporary file.
    pub(super) fn add(&mut self, entry: E) {
        if self.count < LEFTOVERS_MAX
            && let Some((name, _)) = parse(entry.name())
        {
            self.by_name.entry(name).or_default().push(entry);
            self.count += 1;
        }
    }

    pub(super) fn take(&mut self, name: &OsStr) -> Leftovers<E> {
        if self.by_name.is_empty() {
            return Leftovers(Vec::new());
        }
        Leftovers(self.by_name.remove(&hash(name)).unwrap_or_default())
    }
}

/// The temporary files that earlier syncs left for one final name.
pub(super) struct Leftovers<E>(Vec<E>);

impl<E: Source> Leftovers<E> {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) async fn remove(self, dir: &impl Destination<Entry = E>) -> Result<()> {
        for entry in self.0 {
            ignore_unless_fatal(dir.remove(&entry).await)?;
        }
        Ok(())
    }

    /// Takes over the leftover that holds the most of `source`, if any does, and removes the
    /// others. Returns the file and the number of valid bytes in it.
    pub(super) async fn resume<D: Destination<Entry = E>>(
        mut self,
        dir: &D,
        name: &OsStr,
        source: &Metadata,
    ) -> Result<Option<(D::TempFile, u64)>> {
        self.0.sort_by_key(|entry| valid_bytes(entry, source));
        let mut resumed = None;
        if let Some(best) = self.0.last()
            && let Some(checkpoint) = valid_bytes(best, source).map(|n| Checkpoint::new(source, n))
            && let Some(temp_file) =
                ignore_unless_fatal(take_over(dir, best, name, checkpoint).await)?.flatten()
        {
            self.0.pop();
            resumed = Some((temp_file, checkpoint.done));
        }
        self.remove(dir).await?;
        Ok(resumed)
    }
}

/// How many bytes of `source` this leftover can be trusted for.
fn valid_bytes(entry: &impl Source, source: &Metadata) -> Option<u64> {
    let checkpoint = parse(entry.name())?.1?;
    let file = entry.metadata();
    let is_sound = checkpoint == Checkpoint::new(source, checkpoint.done)
        && (checkpoint.done..=source.size).contains(&file.size)
        && file.is_file()
        && file.links == 1;
    is_sound.then_some(checkpoint.done)
}

/// Returns `None` if the file is another user's, who could have put anything in it.
async fn take_over<D: Destination>(
    dir: &D,
    leftover: &D::Entry,
    name: &OsStr,
    checkpoint: Checkpoint,
) -> Result<Option<D::TempFile>> {
    // The server may squash this user, so only the owner of a new file shows which uid is ours.
    let (sample, _) = dir
        .create_temp_file(name, temporary_name(name, None), None)
        .await?;
    sample.discard().await?;
    if leftover.metadata().uid != sample.initial_metadata().uid {
        return Ok(None);
    }
    if leftover.metadata().mode != sample.initial_metadata().mode {
        let inode = dir.inode(leftover).await?;
        inode.set(SetAttributes::mode(TEMP_FILE_MODE)).await?;
    }
    let temporary = temporary_name(name, Some(checkpoint));
    let temp_file = dir.adopt(leftover, name, temporary).await?;
    temp_file.set_len(checkpoint.done).await?;
    Ok(Some(temp_file))
}

/// Turns a failure into `None`, unless it would end the sync anyway. A sync can do without its
/// leftovers.
fn ignore_unless_fatal<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if !error.cause().is_lasting() => {
            debug!("while seeing to what an earlier sync left: {error}");
            Ok(None)
        }
        result => result.map(Some),
    }
}

const PREFIX: &str = ".flitfs-";
const SUFFIX: &str = ".sync";
/// The most leftovers that are collected in one directory. A killed sync leaves at most 512.
const LEFTOVERS_MAX: usize = 4096;

//! The calls on a directory's entries.
//!
//! A call that is sent again after a lost connection may run twice, if the server restarted in
//! between and so forgot its reply. The second run then trips over the work of the first. Each
//! change here knows what that looks like, and takes it for success only after a retransmission.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use flitfs_nfs::v3::{self, Status};
use flitfs_rpc::client::ReplySize;

use super::call::small_reply;
use super::{Handle, Node, Session, node};
use crate::{Cause, FileType};

/// A position in a listing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    cookie: u64,
    verifier: v3::Verifier,
    eof: bool,
    pages: u64,
    /// The cookie after the last page whose number was a power of two. A server that goes round in
    /// a circle comes back to it sooner or later (Brent's method).
    landmark: u64,
}

/// Names, each with its file if the server sent that along.
type Page = Vec<(OsString, Option<Node>)>;

impl Cursor {
    pub(crate) fn is_at_end(&self) -> bool {
        self.eof
    }

    /// Moves past `listing`, and returns its entries.
    fn advance<'a, E>(
        &mut self,
        listing: v3::Listing<E>,
        parts: impl Fn(E) -> (v3::Entry<'a>, Option<Node>),
    ) -> Result<Page, Cause> {
        let start = self.cookie;
        let mut page = Page::new();
        for (entry, node) in listing.entries.0.into_iter().map(parts) {
            self.cookie = entry.cookie;
            page.push((OsStr::from_bytes(entry.name).into(), node));
        }
        (self.verifier, self.eof) = (listing.verifier, listing.eof);
        if !self.eof && [0, start, self.landmark].contains(&self.cookie) {
            return Err(Cause::Protocol("the listing goes round in a circle"));
        }
        self.pages += 1;
        if self.pages.is_power_of_two() {
            self.landmark = self.cookie;
        }
        Ok(page)
    }
}

impl Session {
    pub(crate) async fn read_dir(&self, dir: Handle, cursor: &mut Cursor) -> Result<Page, Cause> {
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX + self.limits.list_bytes);
        let plain = v3::ReadDir {
            dir: dir.0,
            cookie: cursor.cookie,
            verifier: cursor.verifier,
            count: self.limits.list_bytes as u32,
        };
        if !self.lists_names_only.load(Ordering::Relaxed) {
            let plus = v3::ReadDirPlus {
                dir: plain.dir,
                cookie: plain.cookie,
                verifier: plain.verifier,
                dir_count: plain.count,
                max_count: plain.count,
            };
            let answer = self.link.exchange(&plus, size.clone()).await;
            match answer.and_then(|answer| {
                cursor.advance(answer.results::<v3::ReadDirPlus>()?, |plus| {
                    let file = plus.handle.zip(plus.attributes);
                    (plus.entry, file.map(|(handle, found)| node(handle, found)))
                })
            }) {
                Err(cause) if cause.kind() == ErrorKind::Unsupported => {
                    self.lists_names_only.store(true, Ordering::Relaxed);
                }
                page => return page,
            }
        }
        let answer = self.link.exchange(&plain, size).await?;
        cursor.advance(answer.results::<v3::ReadDir>()?, |entry| (entry, None))
    }

    pub(crate) async fn lookup(&self, dir: Handle, name: &OsStr) -> Result<Node, Cause> {
        let place = place(dir, name)?;
        let found = self.link.call(&v3::Lookup { place }).await?;
        match found.attributes {
            Some(attributes) => Ok(node(found.object, attributes)),
            None => self.node(Handle(found.object)).await,
        }
    }

    /// Makes a regular file, unless the name is taken.
    pub(crate) async fn create(&self, dir: Handle, name: &OsStr, mode: u32) -> Result<Node, Cause> {
        let arguments = v3::Create {
            place: place(dir, name)?,
            how: v3::CreateHow::Guarded(with_mode(mode)),
        };
        self.make(&arguments, dir, name, FileType::Regular).await
    }

    pub(crate) async fn make_dir(
        &self,
        dir: Handle,
        name: &OsStr,
        mode: u32,
    ) -> Result<Node, Cause> {
        let arguments = v3::MkDir {
            place: place(dir, name)?,
            attributes: with_mode(mode),
        };
        self.make(&arguments, dir, name, FileType::Directory).await
    }

    pub(crate) async fn symlink(
        &self,
        dir: Handle,
        name: &OsStr,
        target: &Path,
    ) -> Result<Node, Cause> {
        let arguments = v3::Symlink {
            place: place(dir, name)?,
            attributes: with_mode(0o777),
            target: Bytes::copy_from_slice(target.as_os_str().as_bytes()).into(),
        };
        self.make(&arguments, dir, name, FileType::Symlink).await
    }

    pub(crate) async fn remove_file(&self, dir: Handle, name: &OsStr) -> Result<(), Cause> {
        let place = place(dir, name)?;
        self.remove(&v3::Remove { place }).await
    }

    pub(crate) async fn remove_dir(&self, dir: Handle, name: &OsStr) -> Result<(), Cause> {
        let place = place(dir, name)?;
        self.remove(&v3::RmDir { place }).await
    }

    /// Moves `file` from one directory and name to another.
    pub(crate) async fn rename(
        &self,
        file: Handle,
        from: (Handle, &OsStr),
        to: (Handle, &OsStr),
    ) -> Result<(), Cause> {
        let arguments = v3::Rename {
            from: place(from.0, from.1)?,
            to: place(to.0, to.1)?,
        };
        let answer = self.link.exchange(&arguments, small_reply()).await?;
        if answer.may_be_second_run(Status::NOENT) && self.lookup(to.0, to.1).await?.handle == file
        {
            return Ok(());
        }
        answer.results::<v3::Rename>().map(drop)
    }

    async fn make<P>(
        &self,
        arguments: &P,
        dir: Handle,
        name: &OsStr,
        file_type: FileType,
    ) -> Result<Node, Cause>
    where
        P: for<'r> v3::Procedure<Ok<'r> = v3::Created> + Sync,
    {
        let answer = self.link.exchange(arguments, small_reply()).await?;
        if answer.may_be_second_run(Status::EXIST) {
            let found = self.lookup(dir, name).await?;
            let has_data = found.metadata.is_file() && found.metadata.size > 0;
            if found.metadata.file_type == file_type && !has_data {
                return Ok(found);
            }
        }
        let made = answer.results::<P>()?;
        match made.object.zip(made.attributes) {
            Some((handle, attributes)) => Ok(node(handle, attributes)),
            None => self.lookup(dir, name).await,
        }
    }

    async fn remove<P: v3::Procedure + Sync>(&self, arguments: &P) -> Result<(), Cause> {
        let answer = self.link.exchange(arguments, small_reply()).await?;
        if answer.may_be_second_run(Status::NOENT) {
            return Ok(());
        }
        answer.results::<P>().map(drop)
    }
}

fn place(dir: Handle, name: &OsStr) -> Result<v3::Place<'_>, Cause> {
    let name = name.as_bytes();
    // A server may cut a name at a NUL, and refuses the whole call for a name far too long.
    if name.contains(&0) || name.len() > NAME_BYTES_MAX {
        return Err(ErrorKind::InvalidFilename.into());
    }
    Ok(v3::Place { dir: dir.0, name })
}

fn with_mode(mode: u32) -> v3::SetAttributes {
    v3::SetAttributes {
        mode: Some(mode),
        ..Default::default()
    }
}

/// Linux's `NAME_MAX`.
const NAME_BYTES_MAX: usize = 255;

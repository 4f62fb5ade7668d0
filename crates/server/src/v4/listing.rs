//! READDIR.
//!
//! The back end's cookies stay valid while a directory changes, so the cookie verifier is always
//! zero. Each entry is encoded before it is counted, which makes the byte budget exact.

use std::ops::ControlFlow;

use flitfs_fs::{Cookie, DirEntry, FileSystem};
use flitfs_nfs::v4::{Attributes, Bitmap, Entry, ReadDir, Status, Verdict, Verifier};
use flitfs_xdr::Message;

use super::{Compound, Reply, attributes};
use crate::export::Object;
use crate::v3::LISTING_BYTES_MAX;

impl<F: FileSystem> Compound<'_, F> {
    /// Ignores `dircount`, which is only a hint (RFC 5661 §18.23.3).
    pub(super) fn read_dir(&mut self, call: ReadDir) -> Reply<Message> {
        self.ensure_worker()?;
        let dir = self.object()?;
        attributes::ensure_readable(call.attributes & self.supported_attributes())?;
        let after = Cookie(call.cookie);
        if after != Cookie::START && after.0 < Cookie::MIN.0 {
            return Err(Status::BAD_COOKIE.into());
        }
        let bytes_asked = call.maxcount.min(LISTING_BYTES_MAX) as usize;
        let bytes_max = bytes_asked.min(self.room());

        let mut page = Message::new();
        let start = page.put(&VERIFIER).len();
        let mut outcome = Ok(());
        let flow = self.actor.read_dir(&dir, after, &mut |entry| {
            let before = page.mark();
            outcome = self.put_entry(&mut page, &dir, entry, call.attributes);
            if outcome.is_ok() && page.len() + END_BYTES <= bytes_max {
                return ControlFlow::Continue(());
            }
            page.truncate(before);
            ControlFlow::Break(())
        })?;
        outcome?;

        let eof = flow.is_continue();
        if page.len() == start && (!eof || start + END_BYTES > bytes_max) {
            return Err(match bytes_max < bytes_asked {
                true => Status::REP_TOO_BIG.into(),
                false => Status::TOOSMALL.into(),
            });
        }
        page.put(&false).put(&eof);
        Ok(page)
    }

    fn put_entry(
        &self,
        page: &mut Message,
        dir: &Object<F>,
        entry: DirEntry,
        mask: Bitmap,
    ) -> Reply {
        let name = entry.name.as_bytes();
        let attributes = match self.describe_entry(dir, name, mask) {
            Ok(attributes) => attributes,
            // It was removed just now.
            Err(failure) if failure.status() == Status::NOENT => return Ok(()),
            Err(failure) if mask.contains(Bitmap::RDATTR_ERROR) => Attributes {
                rdattr_error: Some(Verdict(Err(failure.status()))),
                ..Attributes::default()
            },
            Err(failure) => return Err(failure),
        };
        page.put(&true).put(&Entry {
            cookie: entry.cookie.0,
            name,
            attributes,
        });
        Ok(())
    }

    fn describe_entry(
        &self,
        dir: &Object<F>,
        name: &[u8],
        mask: Bitmap,
    ) -> Reply<Attributes<'static>> {
        if mask.is_empty() {
            return Ok(Attributes::default());
        }
        let found = self.actor.lookup(dir, name)?;
        self.describe(&found.id, &found.attributes, mask)
    }
}

const VERIFIER: Verifier = [0; 8];
/// The end of the list, and `eof`.
const END_BYTES: usize = 8;

//! READDIR.
//!
//! The back end's cookies stay valid while a directory changes, so the cookie verifier is always
//! zero. Each entry is encoded before it is counted, which makes the byte budget exact.

use std::time::Duration;

use flitfs_fs::{Cookie, DirEntry, Listing};
use flitfs_nfs::v4::{Attributes, Bitmap, Entry, NfsStat, ReadDir, Status, Verifier};
use flitfs_xdr::Message;
use tokio::time::{Instant, timeout_at};

use super::{Compound, OpReply, acl, attributes};
use crate::export::Object;
use crate::wire::LISTING_BYTES_MAX;

impl Compound<'_> {
    /// Ignores `dircount`, which is only a hint (RFC 8881 §18.23.3).
    pub(super) async fn read_dir(&mut self, call: ReadDir) -> OpReply<Message> {
        let dir = self.resolve_current().await?;
        attributes::ensure_readable(call.attributes & self.supported_attributes())?;
        let mut after = Cookie(call.cookie);
        let mask = call.attributes;
        if after != Cookie::START && after.0 < Cookie::MIN.0 {
            return Err(Status::BAD_COOKIE.into());
        }
        let bytes_asked = call.maxcount.min(LISTING_BYTES_MAX) as usize;
        let bytes_max = bytes_asked.min(self.reply_room());

        let mut page = Message::new();
        let start = page.put(&VERIFIER).len();
        let room = bytes_max.saturating_sub(start + END_BYTES);
        let entry_bytes = ENTRY_BYTES + self.described_bytes(&dir.id, &dir.attributes, mask);
        let mut is_full = false;
        let mut eof = false;
        let mut mounts_deadline = None;
        // A page before the end must not be empty. So list again if all the listed entries have
        // been removed meanwhile.
        while page.len() == start && !is_full && !eof {
            let mut listing = Listing::new(room, entry_bytes, !mask.is_empty());
            if mask.contains(Bitmap::ACL) {
                listing.ask_for_acls();
            }
            self.request.read_dir(&dir, after, &mut listing).await?;
            for entry in listing.iter() {
                let before = page.position();
                // A mounted file system may hang. If the client accepts an error in place of an
                // entry's attributes, the wait for them is bounded.
                let deadline = if entry.is_mount_point && mask.contains(Bitmap::RDATTR_ERROR) {
                    Some(*mounts_deadline.get_or_insert(Instant::now() + MOUNTS_WAIT_MAX))
                } else {
                    None
                };
                self.put_entry(&mut page, &dir, entry, mask, deadline)
                    .await?;
                is_full = page.len() + END_BYTES > bytes_max;
                if is_full {
                    page.truncate(before);
                    break;
                }
                after = entry.cookie;
            }
            eof = !is_full && !listing.is_full();
        }
        if page.len() == start && (!eof || start + END_BYTES > bytes_max) {
            if bytes_max < bytes_asked {
                return Err(Status::REP_TOO_BIG.into());
            }
            return Err(Status::TOOSMALL.into());
        }
        page.put(&false).put(&eof);
        Ok(page)
    }

    async fn put_entry(
        &self,
        page: &mut Message,
        dir: &Object,
        entry: DirEntry<'_>,
        mask: Bitmap,
        deadline: Option<Instant>,
    ) -> OpReply {
        let name = entry.name.as_bytes();
        let described = match deadline {
            Some(deadline) => {
                let describing = timeout_at(deadline, self.describe_entry(dir, &entry, mask));
                Box::pin(describing)
                    .await
                    .unwrap_or(Err(Status::DELAY.into()))
            }
            None => self.describe_entry(dir, &entry, mask).await,
        };
        let attributes = match described {
            Ok(attributes) => attributes,
            // The entry was removed just now.
            Err(failure) if failure.status() == Status::NOENT => return Ok(()),
            Err(failure) if mask.contains(Bitmap::RDATTR_ERROR) => Attributes {
                rdattr_error: Some(NfsStat(Err(failure.status()))),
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

    async fn describe_entry(
        &self,
        dir: &Object,
        entry: &DirEntry<'_>,
        mask: Bitmap,
    ) -> OpReply<Attributes<'static>> {
        if mask.is_empty() {
            return Ok(Attributes::default());
        }
        let found = self.request.lookup_listed(dir, entry).await?;
        let is_listed_file = entry
            .file
            .is_some_and(|file| file.id == found.id.in_back_end());
        let wants_acl = (mask & self.supported_attributes()).contains(Bitmap::ACL);
        if !(wants_acl && entry.has_no_acl && is_listed_file) {
            return self.describe(&found.id, &found.attributes, mask).await;
        }
        let rest = mask - Bitmap::ACL;
        let mut values = self.describe(&found.id, &found.attributes, rest).await?;
        values.acl = Some(acl::from_mode(&found.attributes));
        Ok(values)
    }
}

const VERIFIER: Verifier = [0; 8];
/// The bytes before an entry's name: the flag that says that an entry follows, its cookie, and the
/// name's length.
const ENTRY_BYTES: usize = 4 + 8 + 4;
/// The end of the list, and `eof`.
const END_BYTES: usize = 8;
/// How long one reply waits for the attributes of other file systems.
const MOUNTS_WAIT_MAX: Duration = Duration::from_secs(2);

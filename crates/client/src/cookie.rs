//! Positions in a directory.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::Cause;
use crate::model::Node;

/// A position in a directory, from which a listing can be resumed (RFC 1813 §3.3.16).
///
/// The server keeps no state for a cookie, so it can be used at any later time, on any connection.
/// Some servers refuse it once the directory has changed: see [`Cause::is_bad_cookie`].
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct Cookie {
    /// The position, as `telldir` would give it. Only the server knows what it means.
    pub value: u64,
    /// The server's cookie verifier. A caller that can store only `value`, as in a FUSE directory
    /// offset, keeps the latest verifier for the whole directory.
    pub verifier: [u8; 8],
}

impl Cookie {
    /// The start of any directory.
    pub const START: Self = Self {
        value: 0,
        verifier: [0; 8],
    };
}

/// An entry of a READDIR reply. Its name has not been checked.
pub(crate) struct RawEntry {
    pub(crate) name: OsString,
    /// The position after this entry.
    pub(crate) cookie: Cookie,
    /// The file, if the server sent its handle and attributes.
    pub(crate) node: Option<Node>,
}

/// The entries of one READDIR reply.
pub(crate) type Page = Vec<RawEntry>;

/// The arguments of a listing's next READDIR, with a check that the listing makes progress.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ListingCursor {
    pub(crate) cookie: Cookie,
    /// Whether to ask for ACLs too, where the protocol lists them. See [`Node::has_plain_acl`].
    pub(crate) wants_acls: bool,
    eof: bool,
    pages: u64,
    /// The cookie after the last page whose number was a power of two. A server whose cookies form
    /// a cycle returns this one again sooner or later (Brent's method).
    loop_check_cookie: u64,
}

impl ListingCursor {
    pub(crate) fn new(cookie: Cookie) -> Self {
        Self {
            cookie,
            ..Self::default()
        }
    }

    pub(crate) fn is_at_end(&self) -> bool {
        self.eof
    }

    /// The start of the same listing.
    pub(crate) fn rewound(self) -> Self {
        Self {
            wants_acls: self.wants_acls,
            ..Self::default()
        }
    }

    /// Moves past one reply's entries, each of which is a cookie, a name and perhaps a file.
    pub(crate) fn advance<'a>(
        &mut self,
        entries: impl Iterator<Item = (u64, &'a [u8], Option<Node>)>,
        verifier: [u8; 8],
        eof: bool,
    ) -> Result<Page, Cause> {
        let start = self.cookie.value;
        self.cookie.verifier = verifier;
        self.eof = eof;
        let mut page = Page::new();
        for (value, name, node) in entries {
            self.cookie.value = value;
            page.push(RawEntry {
                name: OsStr::from_bytes(name).into(),
                cookie: self.cookie,
                node,
            });
        }
        if !eof && [0, start, self.loop_check_cookie].contains(&self.cookie.value) {
            return Err(Cause::Protocol("the listing goes round in a circle"));
        }
        self.pages += 1;
        if self.pages.is_power_of_two() {
            self.loop_check_cookie = self.cookie.value;
        }
        Ok(page)
    }
}

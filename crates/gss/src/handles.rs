//! Owners of what the library allocates.

use std::ops::Deref;
use std::{fmt, ptr};

use crate::library::{Buffer, Handle, Library, UNUSED};

/// Bytes that the library has made, such as a token or a decrypted message.
pub struct Token {
    library: &'static Library,
    pub(crate) buffer: Buffer<'static>,
}

// SAFETY: the bytes are plain heap memory that only this value refers to.
unsafe impl Send for Token {}
// SAFETY: the bytes are never changed.
unsafe impl Sync for Token {}

impl Token {
    /// An empty token, for the library to fill in.
    pub(crate) fn new(library: &'static Library) -> Self {
        let buffer = Buffer::EMPTY;
        Self { library, buffer }
    }
}

impl Deref for Token {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.bytes()
    }
}

impl AsRef<[u8]> for Token {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        // SAFETY: the buffer is empty, or the library has allocated it.
        unsafe { (self.library.gss_release_buffer)(&mut 0, &mut self.buffer) };
    }
}

/// A name, a credential or a context. It starts as null, for the library to fill in.
pub(crate) struct Owned {
    pub(crate) library: &'static Library,
    kind: Kind,
    pub(crate) handle: Handle,
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Name,
    Credential,
    Context,
}

// SAFETY: MIT's objects are not tied to a thread, as long as only one at a time uses each.
unsafe impl Send for Owned {}

impl Owned {
    pub(crate) fn new(library: &'static Library, kind: Kind) -> Self {
        Self {
            library,
            kind,
            handle: ptr::null_mut(),
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let Self {
            library, handle, ..
        } = self;
        if handle.is_null() {
            return;
        }
        // SAFETY: the library has made the handle, as an object of this kind.
        unsafe {
            match self.kind {
                Kind::Name => (library.gss_release_name)(&mut 0, handle),
                Kind::Credential => (library.gss_release_cred)(&mut 0, handle),
                Kind::Context => (library.gss_delete_sec_context)(&mut 0, handle, UNUSED),
            }
        };
    }
}

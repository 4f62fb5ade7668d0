//! Signing and encrypting messages.

use std::fmt;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use crate::error::{Error, check};
use crate::handles::{Owned, Token};
use crate::library::{Buffer, UNUSED};

/// An established security context. Messages may be checked in any order, and it is up to the
/// protocol to notice one that is repeated.
pub struct Context {
    context: Mutex<Owned>,
    /// On the wall clock, which also runs while the machine is suspended.
    expires: SystemTime,
}

impl Context {
    pub(crate) fn new(context: Owned, lifetime_seconds: u32) -> Self {
        Self {
            context: context.into(),
            expires: SystemTime::now() + Duration::from_secs(lifetime_seconds.into()),
        }
    }

    /// Whether the ticket behind the context has run out. The other methods work even then.
    pub fn has_expired(&self) -> bool {
        SystemTime::now() >= self.expires
    }

    /// The message integrity code of `message`.
    pub fn mic(&self, message: &[u8]) -> Result<Token, Error> {
        let context = self.context.lock();
        let library = context.library;
        let mut mic = Token::new(library);
        // SAFETY: the context is established and locked, and the buffers are valid.
        check(library, |minor| unsafe {
            let message = Buffer::new(message);
            (library.gss_get_mic)(
                minor,
                context.handle,
                DEFAULT_QOP,
                &message,
                &mut mic.buffer,
            )
        })?;
        Ok(mic)
    }

    /// Checks that the peer made `mic` for `message`.
    pub fn verify_mic(&self, message: &[u8], mic: &[u8]) -> Result<(), Error> {
        let context = self.context.lock();
        let library = context.library;
        let [message, mic] = [message, mic].map(Buffer::new);
        // SAFETY: the context is established and locked, and the buffers are valid.
        check(library, |minor| unsafe {
            (library.gss_verify_mic)(minor, context.handle, &message, &mic, UNUSED)
        })?;
        Ok(())
    }

    /// Encrypts `message`.
    pub fn wrap(&self, message: &[u8]) -> Result<Token, Error> {
        let context = self.context.lock();
        let library = context.library;
        let message = Buffer::new(message);
        let mut wrapped = Token::new(library);
        let mut is_encrypted = 0;
        // SAFETY: the context is established and locked, and the buffers are valid.
        check(library, |minor| unsafe {
            (library.gss_wrap)(
                minor,
                context.handle,
                true.into(),
                DEFAULT_QOP,
                &message,
                &mut is_encrypted,
                &mut wrapped.buffer,
            )
        })?;
        only_if_encrypted(wrapped, is_encrypted != 0)
    }

    /// Checks and decrypts a message that the peer has encrypted.
    pub fn unwrap(&self, wrapped: &[u8]) -> Result<Token, Error> {
        let context = self.context.lock();
        let library = context.library;
        let wrapped = Buffer::new(wrapped);
        let mut message = Token::new(library);
        let mut was_encrypted = 0;
        // SAFETY: the context is established and locked, and the buffers are valid.
        check(library, |minor| unsafe {
            let output = &mut message.buffer;
            (library.gss_unwrap)(
                minor,
                context.handle,
                &wrapped,
                output,
                &mut was_encrypted,
                UNUSED,
            )
        })?;
        only_if_encrypted(message, was_encrypted != 0)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}

/// The GSSAPI also calls a message wrapped that is only signed.
fn only_if_encrypted(token: Token, is_encrypted: bool) -> Result<Token, Error> {
    if !is_encrypted {
        return Err(Error::other("the message is not encrypted"));
    }
    Ok(token)
}

const DEFAULT_QOP: u32 = 0;

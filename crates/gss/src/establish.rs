//! Establishing a context, as client or as server.

use std::ffi::CString;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use crate::context::Context;
use crate::error::{Error, check, library};
use crate::handles::{Kind, Owned, Token};
use crate::library::{Buffer, KeyValue, Oid, Set, UNUSED};

/// A client's context that awaits the server's token.
pub struct Initiating {
    context: Owned,
    target: Owned,
}

impl Initiating {
    /// Gets a ticket for `service` on `host`, with the user's default credentials. Returns the token
    /// for the server too.
    pub fn new(service: &str, host: &str) -> Result<(Self, Token), Error> {
        let target = import_name(&format!("{service}@{host}"))?;
        let context = Owned::new(target.library, Kind::Context);
        let mut initiating = Self { context, target };
        let step = initiating.step(&[])?;
        Ok((initiating, step.token))
    }

    /// Completes the context with the server's `token`, which proves who the server is.
    pub fn finish(mut self, token: &[u8]) -> Result<Context, Error> {
        let step = self.step(token)?;
        if step.wants_more {
            return Err(Error::other(MORE_ROUNDS));
        }
        Ok(Context::new(self.context, step.lifetime_seconds))
    }

    fn step(&mut self, input: &[u8]) -> Result<Step, Error> {
        let library = self.context.library;
        let mut token = Token::new(library);
        let mut lifetime_seconds = 0;
        // SAFETY: the handles are null or of the right kind, and all else is valid for the call.
        let wants_more = check(library, |minor| unsafe {
            (library.gss_init_sec_context)(
                minor,
                ptr::null_mut(),
                &mut self.context.handle,
                self.target.handle,
                &Oid::KERBEROS,
                MUTUAL_FLAG,
                DEFAULT_LIFETIME,
                UNUSED,
                &Buffer::new(input),
                UNUSED,
                &mut token.buffer,
                UNUSED,
                &mut lifetime_seconds,
            )
        })?;
        Ok(Step {
            token,
            wants_more,
            lifetime_seconds,
        })
    }
}

impl fmt::Debug for Initiating {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Initiating").finish_non_exhaustive()
    }
}

struct Step {
    token: Token,
    wants_more: bool,
    lifetime_seconds: u32,
}

/// The file with a server's keys. It is read for each new context, so keys may change in it.
#[derive(Clone, Debug)]
pub struct Keytab {
    /// The keytab's name in the library's notation.
    name: CString,
    service: String,
}

/// A client that has proved who it is.
#[derive(Debug)]
pub struct Accepted {
    /// The context, which is established.
    pub context: Context,
    /// The token for the client.
    pub token: Token,
    /// The client's principal, such as `alice@EXAMPLE.ORG`.
    pub principal: Token,
    /// The name of the local user that `auth_to_local` in krb5.conf gives the principal, if any.
    pub local_name: Option<Token>,
}

impl Keytab {
    /// Checks that the file at `path` has a key for `service`, on any host.
    pub fn open(path: &Path, service: &str) -> Result<Self, Error> {
        let path = std::path::absolute(path).map_err(|error| Error::other(error.to_string()))?;
        let name = CString::new([b"FILE:", path.as_os_str().as_bytes()].concat());
        let keytab = Self {
            name: name.map_err(|error| Error::other(error.to_string()))?,
            service: service.into(),
        };
        keytab.credential()?;
        Ok(keytab)
    }

    /// Checks a client's first `token`.
    pub fn accept(&self, token: &[u8]) -> Result<Accepted, Error> {
        let credential = self.credential()?;
        let library = credential.library;
        let mut context = Owned::new(library, Kind::Context);
        let mut client = Owned::new(library, Kind::Name);
        let mut answer = Token::new(library);
        let mut lifetime_seconds = 0;
        // SAFETY: the handles are null or of the right kind, and all else is valid for the call.
        let wants_more = check(library, |minor| unsafe {
            (library.gss_accept_sec_context)(
                minor,
                &mut context.handle,
                credential.handle,
                &Buffer::new(token),
                UNUSED,
                &mut client.handle,
                UNUSED,
                &mut answer.buffer,
                UNUSED,
                &mut lifetime_seconds,
                UNUSED,
            )
        })?;
        if wants_more {
            return Err(Error::other(MORE_ROUNDS));
        }
        let [mut principal, mut local_name] = [library; 2].map(Token::new);
        // SAFETY: an established context has given the client's name.
        check(library, |minor| unsafe {
            (library.gss_display_name)(minor, client.handle, &mut principal.buffer, UNUSED)
        })?;
        // SAFETY: as above.
        let is_local = check(library, |minor| unsafe {
            (library.gss_localname)(minor, client.handle, &Oid::KERBEROS, &mut local_name.buffer)
        });
        Ok(Accepted {
            context: Context::new(context, lifetime_seconds),
            token: answer,
            principal,
            local_name: is_local.ok().map(|_| local_name),
        })
    }

    fn credential(&self) -> Result<Owned, Error> {
        let name = import_name(&self.service)?;
        let library = name.library;
        let mechanisms = [Oid::KERBEROS];
        // No replay cache is kept. Whoever replays a token gets a context whose key they lack,
        // whereas a cache would refuse a client that has to send its token again.
        let store = [(c"keytab", &*self.name), (c"rcache", c"none:")];
        let store = store.map(|(key, value)| KeyValue {
            key: key.as_ptr(),
            value: value.as_ptr(),
        });
        let mut credential = Owned::new(library, Kind::Credential);
        // SAFETY: each set points to as many members as it counts, which outlive the call.
        check(library, |minor| unsafe {
            (library.gss_acquire_cred_from)(
                minor,
                name.handle,
                DEFAULT_LIFETIME,
                &Set {
                    count: mechanisms.len(),
                    members: mechanisms.as_ptr(),
                },
                ACCEPT,
                &Set {
                    count: store.len() as u32,
                    members: store.as_ptr(),
                },
                &mut credential.handle,
                UNUSED,
                UNUSED,
            )
        })?;
        Ok(credential)
    }
}

/// The name `service@host`, or for a server just `service`.
fn import_name(text: &str) -> Result<Owned, Error> {
    let library = library()?;
    let mut name = Owned::new(library, Kind::Name);
    let text = Buffer::new(text.as_bytes());
    // SAFETY: the arguments are valid for the call.
    check(library, |minor| unsafe {
        (library.gss_import_name)(minor, &text, &Oid::HOST_BASED_SERVICE, &mut name.handle)
    })?;
    Ok(name)
}

const MORE_ROUNDS: &str = "the peer wants more than the one round trip that Kerberos takes";
const ACCEPT: i32 = 2;
const DEFAULT_LIFETIME: u32 = 0;
/// Neither replay detection nor sequencing is asked for, as calls overtake each other (RFC 2203
/// §5.2.2).
const MUTUAL_FLAG: u32 = 2;

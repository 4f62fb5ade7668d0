//! The server's side of RPCSEC_GSS: its contexts, and checking calls against them.
//!
//! A context belongs to no connection, so it outlives a reconnect and serves every transport. It
//! ends when its client destroys it, when its ticket expires, or when the table is full. A client
//! whose context has gone is told so, and establishes another.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use bytes::Bytes;
use flitfs_gss::{Context, Keytab, Token};
use flitfs_runtime::Workers;
use flitfs_xdr::Message;
use parking_lot::{Mutex, RwLock};

use super::sequence_window::SequenceWindow;
use crate::message::RawCallHeader;
use crate::rpcsec_gss::{self, GssCredential, GssService, InitResults, SEQUENCE_END};
use crate::{AuthStatus, Error, KerberosUser, Principal, Refusal, ReplyHeader, SysCredential};

/// Lets clients authenticate with Kerberos.
pub struct Kerberos {
    keytab: Keytab,
    look_up_user: UserLookup,
    contexts: RwLock<HashMap<Handle, Arc<ServerContext>>>,
    /// Counts the uses of all contexts.
    clock: AtomicU64,
    workers: Workers,
}

/// Finds a local user by the name that a principal maps to. It may block, and is asked once for each
/// context. After an error no context is established, since the user would be nobody for its life.
pub type UserLookup = fn(&[u8]) -> io::Result<Option<SysCredential>>;

/// Handles are random, so that none from before a restart names a new context.
type Handle = [u8; 16];

struct ServerContext {
    context: Context,
    user: Arc<KerberosUser>,
    window: Mutex<SequenceWindow>,
    last_used: AtomicU64,
}

/// A call whose header is genuine and new, and how to protect its reply.
pub(super) struct GssCall {
    context: Arc<ServerContext>,
    pub(super) service: GssService,
    sequence: u32,
}

impl Kerberos {
    /// Accepts tickets for the keys in `keytab`.
    pub fn new(keytab: Keytab, look_up_user: UserLookup) -> Self {
        Self {
            keytab,
            look_up_user,
            contexts: RwLock::default(),
            clock: AtomicU64::new(0),
            workers: Workers::new("flitfs-gss", THREADS_MAX),
        }
    }

    /// Establishes a context from a client's `token`, and returns the whole reply.
    pub(super) async fn establish(&self, xid: u32, token: Bytes) -> Result<Message, Error> {
        let keytab = self.keytab.clone();
        let look_up_user = self.look_up_user;
        let accepting = self
            .workers
            .run(move || accept(&keytab, &token, look_up_user));
        let (context, token) = accepting.await?;
        let window = SequenceWindow::SIZE;
        let mut reply = context.reply_header(xid, Ok(()), window)?;
        let mut handle = Handle::default();
        getrandom::fill(&mut handle).map_err(io::Error::from)?;
        self.insert(handle, context);
        reply.put(&InitResults {
            handle: &handle,
            major_status: 0,
            minor_status: 0,
            window,
            token: &token,
        });
        Ok(reply)
    }

    /// Checks a call's header. A call that is refused gets that status. A replay gets no reply, and
    /// ends its connection, since an NFSv4 client would otherwise wait for ever (RFC 8881 §2.9.2).
    pub(super) fn verify(
        &self,
        header: &RawCallHeader<'_>,
        credential: GssCredential<'_>,
    ) -> Result<Result<GssCall, AuthStatus>, Error> {
        let Some(context) = self.contexts.read().get(credential.handle).cloned() else {
            return Ok(Err(AuthStatus::GSS_CREDENTIAL_PROBLEM));
        };
        if !rpcsec_gss::verifies(&context.context, header.signed, &header.verifier) {
            return Ok(Err(AuthStatus::GSS_CREDENTIAL_PROBLEM));
        }
        if context.context.has_expired() || credential.sequence >= SEQUENCE_END {
            return Ok(Err(AuthStatus::GSS_CONTEXT_PROBLEM));
        }
        if !context.window.lock().admit(credential.sequence) {
            return Err(Error::Replayed);
        }
        context
            .last_used
            .store(self.clock.fetch_add(1, Relaxed), Relaxed);
        Ok(Ok(GssCall {
            context,
            service: credential.service,
            sequence: credential.sequence,
        }))
    }

    pub(super) fn destroy(&self, handle: &[u8]) {
        self.contexts.write().remove(handle);
    }

    /// How many contexts are kept.
    pub fn context_count(&self) -> usize {
        self.contexts.read().len()
    }

    fn insert(&self, handle: Handle, context: ServerContext) {
        context
            .last_used
            .store(self.clock.fetch_add(1, Relaxed), Relaxed);
        let mut contexts = self.contexts.write();
        // A quarter goes at once, so that the search is rare: the expired, then the longest unused.
        if contexts.len() >= CONTEXTS_MAX {
            let rank = |it: &ServerContext| (!it.context.has_expired(), it.last_used.load(Relaxed));
            let mut ranked = Vec::from_iter(contexts.iter().map(|(&key, it)| (rank(it), key)));
            for (_, key) in ranked.select_nth_unstable(CONTEXTS_MAX / 4).0 {
                contexts.remove(key);
            }
        }
        contexts.insert(handle, Arc::new(context));
    }
}

impl fmt::Debug for Kerberos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kerberos").field(&self.keytab).finish()
    }
}

/// Blocks on the keytab and on the name services.
fn accept(
    keytab: &Keytab,
    token: &[u8],
    look_up_user: UserLookup,
) -> Result<(ServerContext, Token), Error> {
    let accepted = keytab.accept(token)?;
    if accepted.principal.len() > NAME_BYTES_MAX {
        let (bytes, max) = (accepted.principal.len(), NAME_BYTES_MAX);
        return Err(Error::TooLong { bytes, max });
    }
    let user = KerberosUser {
        name: accepted.principal[..].into(),
        local: accepted
            .local_name
            .map_or(Ok(None), |name| look_up_user(&name))
            .map_err(Error::UserLookup)?,
    };
    let context = ServerContext {
        context: accepted.context,
        user: Arc::new(user),
        window: SequenceWindow::new().into(),
        last_used: AtomicU64::new(0),
    };
    Ok((context, accepted.token))
}

impl ServerContext {
    /// A reply's header, whose verifier signs `number`.
    fn reply_header(
        &self,
        xid: u32,
        status: Result<(), Refusal>,
        number: u32,
    ) -> Result<Message, Error> {
        let mic = self.context.mic(&number.to_be_bytes())?;
        let mut reply = Message::new();
        ReplyHeader { xid, status }.encode_with(rpcsec_gss::verifier(&mic), &mut reply);
        Ok(reply)
    }
}

impl GssCall {
    pub(super) fn principal(&self) -> Principal {
        Principal::Kerberos(self.context.user.clone(), self.service)
    }

    /// The call's arguments, unless they were altered.
    pub(super) fn unwrap(&self, wrapped: Bytes) -> Option<Bytes> {
        self.service
            .unwrap(&self.context.context, self.sequence, wrapped)
    }

    /// The whole reply, if there are no results.
    pub(super) fn reply_header(
        &self,
        xid: u32,
        status: Result<(), Refusal>,
    ) -> Result<Message, Error> {
        self.context.reply_header(xid, status, self.sequence)
    }

    /// The whole reply, with `results`.
    pub(super) fn reply(&self, xid: u32, results: &Message) -> Result<Message, Error> {
        let mut reply = self.reply_header(xid, Ok(()))?;
        self.service
            .wrap(&self.context.context, self.sequence, results, &mut reply)?;
        Ok(reply)
    }
}

/// Each takes a few KiB.
const CONTEXTS_MAX: usize = 16 * 1024;
const THREADS_MAX: usize = 16;
/// The longest principal, which a service may have to store.
const NAME_BYTES_MAX: usize = 512;

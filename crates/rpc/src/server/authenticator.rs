//! Establishes who makes each call. No other code of the server reads a credential.

use bytes::{Buf, Bytes};
use flitfs_xdr::{Decoder, Encode, Message};

use super::kerberos::{GssCall, Kerberos};
use crate::auth::{AUTH_NONE, AUTH_SYS, AUTH_TLS, RPCSEC_GSS};
use crate::message::RawCallHeader;
use crate::rpcsec_gss::{GssCredential, GssProcedure, InitResults};
use crate::{
    AuthStatus, Credential, Error, Principal, Procedure, Refusal, ReplyHeader, TransportSecurity,
};

/// The ways of proving who calls that a [`Service`](super::Service) offers. AUTH_NONE and AUTH_SYS,
/// which prove nothing, are always passed on to the service.
#[derive(Debug, Default)]
pub struct Authenticator {
    /// Lets TCP connections change to TLS.
    pub tls: Option<flitfs_tls::Server>,
    /// Lets calls use RPCSEC_GSS.
    pub kerberos: Option<Kerberos>,
}

/// What a message turns out to be.
pub(super) enum Incoming {
    /// A call for the service.
    Call(AuthenticatedCall),
    /// A call that the authenticator has answered, with this whole reply.
    Answered(Message),
    /// A request for a Kerberos context.
    NewContext { xid: u32, token: Bytes },
    /// A request for TLS.
    StartTls { xid: u32 },
}

pub(super) struct AuthenticatedCall {
    pub(super) xid: u32,
    pub(super) procedure: Procedure,
    pub(super) principal: Principal,
    /// In clear text.
    pub(super) arguments: Bytes,
    pub(super) message_bytes: usize,
    pub(super) gss: Option<GssCall>,
}

impl Authenticator {
    /// Checks a call that came on a connection with this `security`. A failure that the server's
    /// operator should know of goes to `report`. An error means that there can be no reply.
    pub(super) fn authenticate(
        &self,
        mut message: Bytes,
        security: TransportSecurity,
        report: impl FnOnce(&Error),
    ) -> Result<Incoming, Error> {
        let mut decoder = Decoder::new(&message);
        let header = match RawCallHeader::decode(&mut decoder)? {
            Ok(header) => header,
            Err(refusal) => return Ok(Incoming::answered(refusal)),
        };
        let RawCallHeader { xid, procedure, .. } = header;
        let bad_credential = || Incoming::answered(header.refusal(AuthStatus::BAD_CREDENTIAL));
        let principal = match header.credential.flavor {
            AUTH_NONE | AUTH_SYS => match (Credential::parse(&header.credential), security) {
                (None, _) => return Ok(bad_credential()),
                (Some(_), TransportSecurity::Key(key)) => Principal::Key(key),
                (
                    Some(credential),
                    TransportSecurity::None | TransportSecurity::Tls | TransportSecurity::MutualTls,
                ) => credential.into(),
            },
            AUTH_TLS if procedure.number == NULL && security == TransportSecurity::None => {
                if self.tls.is_none() {
                    report(&Error::TlsDeclined);
                    return Ok(bad_credential());
                }
                return Ok(Incoming::StartTls { xid });
            }
            // A key is one user, so its holder cannot become another through Kerberos.
            RPCSEC_GSS if !matches!(security, TransportSecurity::Key(_)) => {
                let body = message.slice_ref(decoder.rest());
                return self.authenticate_gss(&header, body, message.len(), report);
            }
            _ => return Ok(bad_credential()),
        };
        let message_bytes = message.len();
        message.advance(message_bytes - decoder.rest().len());
        Ok(Incoming::Call(AuthenticatedCall {
            xid,
            procedure,
            principal,
            arguments: message,
            message_bytes,
            gss: None,
        }))
    }

    fn authenticate_gss(
        &self,
        header: &RawCallHeader<'_>,
        body: Bytes,
        message_bytes: usize,
        report: impl FnOnce(&Error),
    ) -> Result<Incoming, Error> {
        let &RawCallHeader { xid, procedure, .. } = header;
        let refuse = |status| Ok(Incoming::answered(header.refusal(status)));
        let Some(kerberos) = &self.kerberos else {
            report(&Error::KerberosDeclined);
            return refuse(AuthStatus::BAD_CREDENTIAL);
        };
        let Ok(credential) = GssCredential::parse(&header.credential) else {
            return refuse(AuthStatus::BAD_CREDENTIAL);
        };
        match (credential.procedure, procedure.number) {
            (GssProcedure::Data, _) | (GssProcedure::Destroy, NULL) => {}
            (GssProcedure::Init, NULL) => {
                return match Decoder::new(&body).decode() {
                    Ok(token) => Ok(Incoming::NewContext {
                        xid,
                        token: body.slice_ref(token),
                    }),
                    Err(_) => refuse(AuthStatus::BAD_CREDENTIAL),
                };
            }
            // Kerberos takes one round trip, so there is never a context to continue.
            (GssProcedure::Init | GssProcedure::ContinueInit | GssProcedure::Destroy, _) => {
                return refuse(AuthStatus::BAD_CREDENTIAL);
            }
        }
        let gss = match kerberos.verify(header, credential) {
            Ok(Ok(gss)) => gss,
            Ok(Err(status)) => return refuse(status),
            Err(error) => {
                report(&error);
                return Err(error);
            }
        };
        if credential.procedure == GssProcedure::Destroy {
            kerberos.destroy(credential.handle);
            return gss.reply_header(xid, Ok(())).map(Incoming::Answered);
        }
        let Some(arguments) = gss.unwrap(body) else {
            report(&Error::Altered);
            let reply = gss.reply_header(xid, Err(Refusal::GarbageArguments));
            return reply.map(Incoming::Answered);
        };
        Ok(Incoming::Call(AuthenticatedCall {
            xid,
            procedure,
            principal: gss.principal(),
            arguments,
            message_bytes,
            gss: Some(gss),
        }))
    }

    /// Answers an [`Incoming::NewContext`].
    pub(super) async fn establish_context(
        &self,
        xid: u32,
        token: Bytes,
        report: impl FnOnce(&Error),
    ) -> Result<Message, Error> {
        let kerberos = self.kerberos.as_ref().ok_or(Error::KerberosDeclined)?;
        let (major_status, minor_status) =
            match kerberos.establish(xid, token).await.inspect_err(report) {
                Err(Error::Kerberos(error)) => error.status(),
                reply => return reply,
            };
        let status = Ok(());
        let mut reply = ReplyHeader { xid, status }.to_message();
        reply.put(&InitResults {
            handle: &[],
            major_status,
            minor_status,
            window: 0,
            token: &[],
        });
        Ok(reply)
    }
}

impl Incoming {
    fn answered(header: ReplyHeader) -> Self {
        Self::Answered(header.to_message())
    }
}

/// The procedure and the first arguments of the long call that starts with `head`. Nothing is
/// verified. `None` if they can be known only once the whole call has been authenticated.
pub(super) fn peek(head: &Bytes) -> Option<(Procedure, Decoder<'_>)> {
    let mut arguments = Decoder::new(head);
    let header = RawCallHeader::decode(&mut arguments).ok()?.ok()?;
    if header.credential.flavor == RPCSEC_GSS {
        let credential = GssCredential::parse(&header.credential).ok()?;
        if credential.procedure != GssProcedure::Data || credential.service.wraps_body() {
            return None;
        }
    }
    Some((header.procedure, arguments))
}

/// The number of the NULL procedure, which every program has.
const NULL: u32 = 0;

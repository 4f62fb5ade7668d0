//! What to do about the errors of the client and the mount, in terms of this command's options.
//!
//! The library reports a cause as a value, and its message names no option.

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;

use flitfs_client::{Cause, Error, Flavor};
use flitfs_fuse::MountError;
use flitfs_rpc::tls;

use crate::shell;

/// An error and its sources in one line, with advice after each that comes from the client.
pub(crate) fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let texts = anyhow::Chain::new(error).map(|error| {
        if let Some(error) = error.downcast_ref::<Error>() {
            append(error, error.cause())
        } else if let Some(advice) = error.downcast_ref().and_then(mount_advice) {
            format!("{error}; {advice}")
        } else {
            error.to_string()
        }
    });
    Vec::from_iter(texts).join(": ")
}

/// `message`, followed by the advice for `cause` if there is any.
pub(crate) fn append(message: impl std::fmt::Display, cause: &Cause) -> String {
    match advice(cause) {
        Some(advice) => format!("{message}; {advice}"),
        None => message.to_string(),
    }
}

pub(crate) fn advice(cause: &Cause) -> Option<String> {
    Some(match cause {
        Cause::Unreachable(..) => "check that the server runs and listens on that address \
             (flitfs serve --listen), and name any other port as nfs://HOST:PORT/"
            .into(),
        Cause::NotAdmitted { privileged } => admission(
            "it admits this host and user (flitfs serve --allow)",
            *privileged,
        ),
        Cause::ExportRefused { privileged, .. } => {
            admission("the export admits this host", *privileged)
        }
        Cause::NoRdma(_, error) => format!("{}, {OR_USE_TCP}", rdma_advice(error)),
        Cause::LongCallUnanswered => format!("check every link's MTU, {OR_USE_TCP}"),
        Cause::OtherServer => {
            "give this one's --rdma-port and --udp-port (or --opa-port), or use --transport tcp"
                .into()
        }
        Cause::VersionRefused(_) => "enable it there, leave out --nfs-version, or, if it serves \
             only RDMA, use an RDMA transport"
            .into(),
        Cause::NoMountService => "enable NFS version 3 on the server, or give --mount-port".into(),
        Cause::NeedsPrivilegedPort => PRIVILEGED_PORT.into(),
        Cause::SecureExport => "use TCP, or have the export marked `insecure` or RDMA trusted \
             (flitfs serve --trust-rdma)"
            .into(),
        Cause::ReadOnly => "the server must allow writing (flitfs serve --rw, or `rw`)".into(),
        Cause::Denied(0) => {
            "check the owner and mode on the server, which usually squashes root to nobody; with a \
             key or Kerberos, it decides who you are"
                .into()
        }
        Cause::CreationRefused(_) => "call as the server's user (--uid), or have it take every \
             caller for its own user (flitfs serve --all-squash)"
            .into(),
        Cause::Denied(_) => "check the owner and mode on the server, or --uid and --gid; with a \
             key or Kerberos, the server decides who you are"
            .into(),
        Cause::WrongSecurity { used, accepted } => {
            match accepted.iter().find(|&&flavor| flavor != Flavor::None) {
                Some(flavor) if !accepted.contains(used) => {
                    format!("give --sec {flavor}, and no --uid or --gid")
                }
                Some(_) => TLS_OPTIONS.into(),
                None => format!("give --sec, or {TLS_OPTIONS}"),
            }
        }
        Cause::NeedsKey => "leave out --tls-ca and --sec".into(),
        Cause::KeyRefused(key) => format!("ask its owner to serve with --allow-key {key}"),
        Cause::UnknownServerKey(key) => format!(
            "if `flitfs key` prints the same for the user who runs the server, give --server-key {key}"
        ),
        Cause::ServerKeyChanged {
            shown: Some(key), ..
        } => {
            format!("if its owner confirms the new key, give --server-key {key}")
        }
        Cause::ServerKeyChanged { shown: None, file } => format!(
            "if it no longer uses keys, forget it: rm {}",
            shell::quote(file.as_os_str().as_bytes())
        ),
        Cause::RdmaLacksTls { has_keys: true } => {
            "use TCP, or, if nobody else can read the fabric, give both ends --clear-rdma".into()
        }
        Cause::RdmaLacksTls { has_keys: false } => {
            "use TCP, or --sec krb5p without --tls-ca".into()
        }
        Cause::NoClearRdma(_) => {
            "use TCP, or have it serve that transport with --clear-rdma".into()
        }
        Cause::Rpc(error) => security_advice(error.root_cause())?.into(),
        Cause::NotRecursive => "use -r to copy it".into(),
        Cause::WriteProtected => "use -f to replace it".into(),
        _ => return None,
    })
}

fn security_advice(error: &flitfs_rpc::Error) -> Option<&'static str> {
    use flitfs_rpc::Error::{
        HandshakeAborted, Kerberos, KerberosDeclined, TicketRejected, Tls, TlsDeclined,
    };
    Some(match error {
        TlsDeclined | HandshakeAborted => {
            "check that this is the right server, and that it has keys or a certificate (nfsd: \
             tlshd); --server-key and --tls-ca apply to every URL"
        }
        Tls(tls::Error::WrongName { .. }) => {
            "use one of those names in the URL, or issue the certificate again with this one"
        }
        Tls(tls::Error::UnknownIssuer) => "give --tls-ca the authority that has signed it",
        Tls(tls::Error::Authority) => "name it in --tls-ca, or issue it again with CA:FALSE",
        Tls(tls::Error::Rejected(_)) => {
            "give --tls-cert a valid certificate from an authority that the server trusts"
        }
        Tls(tls::Error::KeysAndCertificates) => "give --tls-ca in place of --server-key",
        Tls(tls::Error::HandshakeRefused) => "if so, leave out --tls-ca",
        KerberosDeclined => {
            "give it a keytab (flitfs serve --keytab; nfsd: gssproxy or rpc.svcgssd), or if it \
             has keys, leave out --sec"
        }
        Kerberos(error) | TicketRejected(error) => error.kind().cure()?,
        _ => return None,
    })
}

fn mount_advice(error: &MountError) -> Option<&'static str> {
    Some(match error {
        MountError::Device(error) if error.kind() == ErrorKind::PermissionDenied => {
            "ask the administrator to let you read and write it (chmod 666 /dev/fuse)"
        }
        MountError::Device(_) => {
            "ask the administrator to load FUSE (modprobe fuse), or give a container the device \
             (--device /dev/fuse)"
        }
        MountError::NoHelper => {
            "ask the administrator to install the package fuse3, or mount for one command, which \
             needs none: flitfs mount URL DIR -- COMMAND"
        }
        MountError::HelperUnprivileged => {
            "ask the administrator to let it run set-user-ID root, or mount for one command, \
             which does without it: flitfs mount URL DIR -- COMMAND"
        }
        MountError::AllowOtherRefused => {
            "leave out --allow-other, or ask the administrator to add the line user_allow_other \
             to /etc/fuse.conf"
        }
        MountError::FixedUser => "leave out --allow-other, and let each user mount for themselves",
        MountError::OnPrivateMount => "end that mount, or choose a directory outside it",
        MountError::NotOwnDirectory => "mount on a directory of your own",
        _ => return None,
    })
}

/// A server does not say whether it refuses the host or its unprivileged port.
fn admission(condition: &str, privileged: bool) -> String {
    if privileged {
        format!("check that {condition}")
    } else {
        format!(
            "check that {condition}; if it does, it wants a privileged source port: {PRIVILEGED_PORT}"
        )
    }
}

fn rdma_advice(error: &flitfs_rpc::Error) -> &'static str {
    use flitfs_rdma::Error::{
        LockedMemory, NoDeviceFor, NoVerbs, OpaRefused, ReplyPortTaken, Rewritten, UdpPortTaken,
    };
    use flitfs_rpc::Error::Rdma;
    match error {
        Rdma(ReplyPortTaken { .. } | UdpPortTaken { .. }) => "stop what holds that port",
        Rdma(OpaRefused { .. }) => {
            "start flitfs serve with --transport opa, and give both ends the same --opa-port"
        }
        Rdma(Rewritten) => "use --transport iwarp",
        Rdma(NoVerbs(_) | NoDeviceFor { .. }) => {
            "use --transport roce or iwarp, which need no device"
        }
        Rdma(LockedMemory { .. }) => "then try again",
        _ => {
            "check that the server listens for RDMA on --rdma-port and --udp-port (or \
                 --opa-port) and admits us"
        }
    }
}

const OR_USE_TCP: &str = "or use --transport tcp (`flitfs probe` tells more)";
const PRIVILEGED_PORT: &str =
    "run as root, or have the export marked `insecure` (flitfs serve: leave out --secure)";
const TLS_OPTIONS: &str = "give --tls-ca for tls, and also --tls-cert and --tls-key for mtls";

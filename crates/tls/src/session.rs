//! One connection's TLS, on buffers that the caller owns.
//!
//! The caller keeps the bytes that have arrived, and passes them to [`Session::receive`] until that
//! wants more. Each call says how many bytes are done with. rustls may leave part of a handshake
//! message in the rest, so the caller must keep those bytes as they are.

use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus};
use rustls::{AlertDescription, CommonState};

use crate::error::Error;
use crate::key::PublicKey;

/// Either end of a TLS connection.
pub struct Session {
    side: Side,
    uses_keys: bool,
    /// How many of the caller's bytes rustls has seen without being done with them.
    held_bytes: usize,
    sent_records: u64,
}

pub(crate) enum Side {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

/// What the peer has proved in the handshake.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PeerIdentity {
    /// Nothing.
    Anonymous,
    /// That it has a certificate from a trusted authority.
    Certified,
    /// That it holds this key.
    Key(PublicKey),
}

/// Why [`Session::receive`] has returned.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Progress {
    /// The data of one record was delivered.
    Data,
    /// More bytes must arrive first.
    NeedsBytes,
    /// The peer will send no more.
    Closed,
}

/// Evaluates `$body` with the status that rustls has after it has looked at `$received`. The two
/// sides have no type in common for that.
macro_rules! with_status {
    ($session:expr, $received:expr, |$status:ident| $body:expr) => {
        match &mut $session.side {
            Side::Client(client) => {
                let $status = client.process_tls_records($received);
                $body
            }
            Side::Server(server) => {
                let $status = server.process_tls_records($received);
                $body
            }
        }
    };
}

impl Session {
    /// The most data in one record.
    pub const RECORD_BYTES_MAX: usize = 16 * 1024;

    pub(crate) fn new(side: Side, uses_keys: bool) -> Self {
        Self {
            side,
            uses_keys,
            held_bytes: 0,
            sent_records: 0,
        }
    }

    /// Room that is enough for `data_bytes` in encrypted form, and for a change of keys before them.
    pub const fn encrypted_bytes_max(data_bytes: usize) -> usize {
        data_bytes + (data_bytes.div_ceil(Self::RECORD_BYTES_MAX) + 4) * RECORD_OVERHEAD_BYTES
    }

    /// What the peer has proved, or `None` until the handshake is over.
    pub fn peer(&self) -> Option<PeerIdentity> {
        let state = self.state();
        if state.is_handshaking() {
            return None;
        }
        match state.peer_certificates().and_then(<[_]>::first) {
            Some(key) if self.uses_keys => PublicKey::from_der(key).map(PeerIdentity::Key),
            Some(_) => Some(PeerIdentity::Certified),
            None => Some(PeerIdentity::Anonymous),
        }
    }

    /// Works through `received`, up to the first record with data, which goes to `deliver`. Returns
    /// how many bytes at the start of `received` are done with.
    ///
    /// What must be sent to the peer is appended to `transmit`. After an error that is an alert.
    pub fn receive(
        &mut self,
        received: &mut [u8],
        transmit: &mut Vec<u8>,
        mut deliver: impl FnMut(&[u8]),
    ) -> Result<(usize, Progress), Error> {
        let mut done = 0;
        loop {
            let (discard, outcome) = with_status!(self, &mut received[done..], |status| {
                (status.discard, step(status, transmit, &mut deliver))
            });
            done += discard;
            match outcome {
                Ok(None) => {}
                Ok(Some(progress)) => {
                    let is_waiting = progress == Progress::NeedsBytes;
                    self.held_bytes = if is_waiting { received.len() - done } else { 0 };
                    return Ok((done, progress));
                }
                Err(error) => {
                    self.take_alert(transmit);
                    return Err(self.explain(error));
                }
            }
        }
    }

    /// Encrypts `data` into `output`, which must have [room](Self::encrypted_bytes_max), and returns
    /// the length. `received` is what [`Self::receive`] has left over.
    pub fn encrypt(
        &mut self,
        received: &mut [u8],
        data: &[u8],
        output: &mut [u8],
    ) -> Result<usize, Error> {
        // rustls changes its key before that is used up. Linux up to 6.13 cannot follow, so with a
        // peer that may be Linux the connection ends instead, and the client makes another.
        self.sent_records += data.len().div_ceil(Self::RECORD_BYTES_MAX) as u64;
        if !self.uses_keys && self.sent_records > RECORDS_PER_KEY_MAX {
            return Err(Error::KeyExhausted);
        }
        with_status!(self, &mut received[..self.held_bytes], |status| {
            match status.state.map_err(Error::from_rustls)? {
                ConnectionState::WriteTraffic(mut traffic) => traffic
                    .encrypt(data, output)
                    .map_err(|error| Error::Other(error.to_string())),
                _ => Err(Error::Other("the session is not open".into())),
            }
        })
    }

    /// Appends the alert that tells the peer that nothing more will be sent.
    pub fn close(&mut self, received: &mut [u8], transmit: &mut Vec<u8>) {
        let mut alert = [0; Self::encrypted_bytes_max(2)];
        with_status!(self, &mut received[..self.held_bytes], |status| {
            if let Ok(ConnectionState::WriteTraffic(mut traffic)) = status.state
                && let Ok(len) = traffic.queue_close_notify(&mut alert)
            {
                transmit.extend_from_slice(&alert[..len]);
            }
        });
    }

    /// Appends what rustls has queued for the peer after an error.
    fn take_alert(&mut self, transmit: &mut Vec<u8>) {
        while self.state().wants_write() {
            with_status!(self, &mut [], |status| {
                _ = step(status, transmit, &mut |_| {});
            });
        }
    }

    fn explain(&self, error: rustls::Error) -> Error {
        // A server says no more than this if the client offers the wrong kind of proof.
        if error == rustls::Error::AlertReceived(AlertDescription::HandshakeFailure) {
            return if self.uses_keys {
                Error::KeysAndCertificates
            } else {
                Error::HandshakeRefused
            };
        }
        Error::from_rustls(error)
    }

    fn state(&self) -> &CommonState {
        match &self.side {
            Side::Client(client) => client,
            Side::Server(server) => server,
        }
    }
}

/// Does what `status` asks for. Returns `None` if rustls has more to do.
fn step<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    transmit: &mut Vec<u8>,
    deliver: &mut impl FnMut(&[u8]),
) -> Result<Option<Progress>, rustls::Error> {
    match status.state? {
        ConnectionState::ReadTraffic(mut traffic) => {
            while let Some(record) = traffic.next_record() {
                deliver(record?.payload);
            }
            Ok(Some(Progress::Data))
        }
        ConnectionState::EncodeTlsData(mut message) => {
            let start = transmit.len();
            while let Err(EncodeError::InsufficientSize(needs)) =
                message.encode(&mut transmit[start..])
            {
                transmit.resize(start + needs.required_size, 0);
            }
            Ok(None)
        }
        ConnectionState::TransmitTlsData(transmission) => {
            transmission.done();
            Ok(None)
        }
        ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_) => {
            Ok(Some(Progress::NeedsBytes))
        }
        _ => Ok(Some(Progress::Closed)),
    }
}

/// A record's header, type and authentication tag, rounded up.
const RECORD_OVERHEAD_BYTES: usize = 32;
/// A little less than the 2²⁴ records after which rustls changes an AES-GCM key.
const RECORDS_PER_KEY_MAX: u64 = (1 << 24) - 1024;

//! Recording this process's TCP and software RDMA traffic as a pcap file, without privileges.
//!
//! A socket shows only payloads, so the IP, UDP and TCP headers are made up from its addresses. Like
//! a log, a capture belongs to the process. Each packet is one `write`, so the file is whole at any
//! moment and can be watched as it grows.

mod erf;
mod packet;

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use parking_lot::Mutex;

use self::erf::RecordType;
use self::packet::{ACK, FIN, PUSH, SYN, TcpHeader};

/// A capture under way, which ends when this is dropped.
///
/// If the file cannot be written, the capture ends with a warning and the traffic goes on.
#[derive(Debug)]
#[must_use = "the capture ends when this is dropped"]
pub struct Capture(());

/// Why a capture did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CaptureError {
    /// A process has one capture at a time.
    #[error("another capture is under way")]
    Busy,
    /// Only an earlier capture is overwritten.
    #[error("the file exists and is not a capture")]
    OtherFile,
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Capture {
    /// Starts to write to `path`, which only its owner may then read: it will hold file contents.
    pub fn start(path: &Path) -> Result<Self, CaptureError> {
        Self::open(path, false)
    }

    /// Like [`start`](Self::start), but in ERF records, in which Wireshark also decodes Omni-Path's
    /// 9B packets. Few other programs read those.
    pub fn start_for_opa(path: &Path) -> Result<Self, CaptureError> {
        Self::open(path, true)
    }

    fn open(path: &Path, is_erf: bool) -> Result<Self, CaptureError> {
        let mut sink = SINK.lock();
        if IS_ON.load(Ordering::Relaxed) {
            return Err(CaptureError::Busy);
        }
        let mut options = File::options();
        let mut file = options.write(true).create(true).mode(MODE).open(path)?;
        let found = file.metadata()?;
        let header = packet::file_header(is_erf);
        if found.is_file() {
            let mut magic = Vec::new();
            if found.len() > 0 {
                File::open(path)?.take(4).read_to_end(&mut magic)?;
            }
            if !header.starts_with(&magic) {
                return Err(CaptureError::OtherFile);
            }
            file.set_permissions(Permissions::from_mode(MODE))?;
            file.set_len(0)?;
        }
        file.write_all(&header)?;
        *sink = Some((file, header.len() as u64));
        IS_ERF.store(is_erf, Ordering::Relaxed);
        IS_ON.store(true, Ordering::Relaxed);
        Ok(Self(()))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let mut sink = SINK.lock();
        *sink = None;
        IS_ON.store(false, Ordering::Relaxed);
    }
}

/// Whether a [`Capture`] exists.
#[inline]
pub fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// Records a UDP datagram. RoCE's ICRC covers `ip_id`.
#[inline]
pub fn record_udp(source: SocketAddr, destination: SocketAddr, ip_id: u16, payload: &[u8]) {
    if is_on() {
        record_ip(&packet::udp(source, destination, ip_id, payload));
    }
}

/// Whether the capture is in ERF records, which can hold an Omni-Path packet without its datagram.
pub fn is_erf() -> bool {
    IS_ERF.load(Ordering::Relaxed)
}

/// Records a 9B packet, from its LRH through its ICRC. Call this only if [`is_erf`].
pub fn record_9b(packet: &[u8]) {
    record(RecordType::Opa9B, packet);
}

/// One TCP connection in the capture, from its handshake until this is dropped.
#[derive(Debug)]
pub struct Flow {
    /// Our address and the peer's, each with its next sequence number.
    ends: [(SocketAddr, u32); 2],
}

/// The end that opened a TCP connection.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Opener {
    /// This process.
    Local,
    /// Its peer.
    Peer,
}

impl Flow {
    /// Records a handshake, if a capture is under way.
    pub fn open(local: SocketAddr, peer: SocketAddr, opener: Opener) -> Option<Self> {
        let mut flow = is_on().then(|| Self {
            ends: [local, peer].map(|addr| (addr, fastrand::u32(..))),
        })?;
        let first = if opener == Opener::Local { LOCAL } else { PEER };
        flow.segment(first, SYN, &[]);
        flow.segment(1 - first, SYN | ACK, &[]);
        flow.segment(first, ACK, &[]);
        Some(flow)
    }

    /// Records bytes that we sent. Wireshark does best with one message at a time.
    pub fn sent(&mut self, bytes: &[u8]) {
        self.data(LOCAL, bytes);
    }

    /// Records bytes that we received.
    pub fn received(&mut self, bytes: &[u8]) {
        self.data(PEER, bytes);
    }

    fn data(&mut self, from: usize, bytes: &[u8]) {
        for payload in bytes.chunks(packet::TCP_PAYLOAD_BYTES_MAX) {
            self.segment(from, PUSH | ACK, payload);
        }
    }

    fn segment(&mut self, from: usize, flags: u8, payload: &[u8]) {
        let (source, sequence) = self.ends[from];
        let (destination, next) = self.ends[1 - from];
        let header = TcpHeader {
            sequence,
            acknowledged: if flags & ACK == 0 { 0 } else { next },
            flags,
        };
        record_ip(&packet::tcp(source, destination, header, payload));
        let used = payload.len() as u32 + u32::from(flags & (SYN | FIN) != 0);
        self.ends[from].1 = sequence.wrapping_add(used);
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.segment(LOCAL, FIN | ACK, &[]);
    }
}

fn record_ip(packet: &[u8]) {
    let is_ipv4 = packet[0] >> 4 == 4;
    record(
        if is_ipv4 {
            RecordType::Ipv4
        } else {
            RecordType::Ipv6
        },
        packet,
    );
}

fn record(kind: RecordType, packet: &[u8]) {
    let mut sink = SINK.lock();
    let Some((file, len)) = &mut *sink else {
        return;
    };
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let record = if is_erf() {
        packet::record(time, &erf::record(kind, time, packet))
    } else {
        packet::record(time, packet)
    };
    match file.write_all(&record) {
        Ok(()) => *len += record.len() as u64,
        Err(error) => {
            // Half a packet would make readers call the file damaged. A pipe cannot be cut back.
            let _ = file.set_len(*len);
            *sink = None;
            tracing::warn!("the capture ends here, because its file cannot be written: {error}");
        }
    }
}

/// The file, and the length of the whole packets in it.
static SINK: Mutex<Option<(File, u64)>> = Mutex::new(None);
static IS_ON: AtomicBool = AtomicBool::new(false);
static IS_ERF: AtomicBool = AtomicBool::new(false);

const LOCAL: usize = 0;
const PEER: usize = 1;
const MODE: u32 = 0o600;

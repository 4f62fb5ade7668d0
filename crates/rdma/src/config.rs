//! What a caller chooses before it connects or listens.

use std::time::Duration;

use flitfs_runtime::Pool;

use crate::lid::Lid;

/// Settings of a connection, or of every connection that a listener accepts.
#[derive(Clone, Debug)]
pub struct Config {
    /// The UDP port that a RoCE listener binds (0 for any free one), or the server's when
    /// connecting.
    pub udp_port: u16,
    /// Makes an unreliable connection (UC). A listener then accepts both unreliable and reliable
    /// connections.
    pub unreliable: bool,
    /// The settings that only [`Provider::Opa`](crate::Provider::Opa) uses.
    pub opa: OpaConfig,
    /// Where the listener of a software provider takes its large buffers from. By default each of
    /// its event loops has a pool of its own.
    pub pool: Option<Pool>,
    /// The longest Send that this end can receive.
    pub receive_bytes: usize,
    /// How many received messages may wait to be taken before the peer has to wait. An iWARP device
    /// cannot make the peer wait, and ends the connection.
    pub receive_depth: usize,
    /// How many bytes, in up to four regions, can be exposed whenever
    /// [`Connection::can_expose`](crate::Connection::can_expose) returns true. A device sets that
    /// much locked memory aside.
    pub expose_bytes: usize,
    /// How long to wait for a server's answer.
    pub connect_timeout: Duration,
    /// How often a RoCE or Omni-Path peer may repeat a Send that found this end not ready: 0 to 6,
    /// or 7 for ever.
    pub rnr_retry: u8,
    /// How long a peer may stay silent, when asked for an answer, before it counts as gone.
    pub peer_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            udp_port: ROCE_UDP_PORT,
            unreliable: false,
            opa: OpaConfig::default(),
            pool: None,
            receive_bytes: 4096,
            receive_depth: 128,
            expose_bytes: 0,
            connect_timeout: Duration::from_secs(5),
            rnr_retry: 7,
            peer_timeout: Duration::from_secs(15),
        }
    }
}

/// Settings of software Omni-Path. Start from [`OpaConfig::default`] and set fields.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct OpaConfig {
    /// The UDP port that a listener binds (0 for any free one), or the server's when connecting.
    pub udp_port: u16,
    /// This end's LID. With `None`, it is [`Lid::SERVER`] or [`Lid::CLIENT`].
    pub lid: Option<Lid>,
    /// Whether a client's address has a global route, which puts a GRH in every 9B packet of its
    /// connection, both ways.
    pub global_route: bool,
}

impl Default for OpaConfig {
    fn default() -> Self {
        Self {
            udp_port: OPA_UDP_PORT,
            lid: None,
            global_route: false,
        }
    }
}

/// flitfs's own choice: no standard carries Omni-Path over UDP.
const OPA_UDP_PORT: u16 = 4793;
/// The port that IANA assigned to RoCEv2. Standard peers send to no other.
const ROCE_UDP_PORT: u16 = 4791;

//! What the two ends agree on through connection private data (RFC 8797).

use flitfs_rdma::Connection;

/// When a requester includes XDR round-up padding in chunks (RFC 8166 §3.4.5.2, §3.4.6.2).
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Padding {
    /// Pad unless the server sent valid private data. Some servers that predate RFC 8797, Solaris
    /// above all, mishandle chunks without padding; no server that sends private data does.
    #[default]
    Auto,
    /// Pad on every connection.
    Always,
}

/// The negotiated parameters of one connection, as seen from our end.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct ConnectionParams {
    /// The inline threshold of what we send, transport header included.
    pub(super) send_bytes: usize,
    /// The inline threshold of what the peer sends.
    pub(super) receive_bytes: usize,
    /// Whether the peer lets us invalidate its keys.
    pub(super) may_invalidate: bool,
    /// Whether the peer sent valid private data. If not, the other fields have their defaults.
    pub(super) has_private_data: bool,
}

impl ConnectionParams {
    pub(super) fn of(connection: &Connection) -> Self {
        Self::parse(connection.peer_private_data())
    }

    fn parse(private_data: &[u8]) -> Self {
        // The message may follow a lower layer's own bytes (RFC 8797 §5.2).
        let found = private_data.array_windows().find_map(
            |&[a, b, c, d, version, flags, send, receive]| {
                ([a, b, c, d] == IDENTIFIER && version == VERSION).then_some((flags, send, receive))
            },
        );
        let (flags, send, receive) = found.unwrap_or_default();
        let threshold = |code: u8| INLINE_BYTES_MAX.min((usize::from(code) + 1) * SIZE_UNIT_BYTES);
        Self {
            send_bytes: threshold(receive),
            receive_bytes: threshold(send),
            may_invalidate: flags & REMOTE_INVALIDATION != 0,
            has_private_data: found.is_some(),
        }
    }
}

/// The private data that we send when we connect or accept. A requester must not invite remote
/// invalidation unless its keys allow it: nfsd would try, and that ends the connection.
pub(crate) const fn private_data(remote_invalidation: bool) -> [u8; 8] {
    let [a, b, c, d] = IDENTIFIER;
    let size = (INLINE_BYTES_MAX / SIZE_UNIT_BYTES - 1) as u8;
    let flags = REMOTE_INVALIDATION * remote_invalidation as u8;
    [a, b, c, d, VERSION, flags, size, size]
}

/// The longest Send that we make or take: enough that a 4 KiB transfer needs no chunk.
pub(super) const INLINE_BYTES_MAX: usize = 8 * 1024;

const IDENTIFIER: [u8; 4] = 0xf6ab_0e18u32.to_be_bytes();
const VERSION: u8 = 1;
const REMOTE_INVALIDATION: u8 = 1;
const SIZE_UNIT_BYTES: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_threshold_is_the_lower_of_the_two_ends() {
        let params = ConnectionParams::parse(b"xyz\xf6\xab\x0e\x18\x01\x01\x03\xff\0\0");
        assert_eq!(
            params,
            ConnectionParams {
                send_bytes: 8192,
                receive_bytes: 4096,
                may_invalidate: true,
                has_private_data: true
            }
        );
        assert!(!ConnectionParams::parse(b"\xf6\xab\x0e\x18\x01\xfe\x03\x03").may_invalidate);
    }

    #[test]
    fn remote_invalidation_is_stated_only_when_asked_for() {
        for is_wanted in [false, true] {
            assert_eq!(
                ConnectionParams::parse(&private_data(is_wanted)).may_invalidate,
                is_wanted
            );
        }
    }

    #[test]
    fn missing_short_or_unknown_private_data_means_the_defaults() {
        let defaults = ConnectionParams {
            send_bytes: 1024,
            receive_bytes: 1024,
            may_invalidate: false,
            has_private_data: false,
        };
        for data in [
            &b""[..],
            &[0; 56],
            b"\xf6\xab\x0e\x18\x01\x01\x03",
            b"\xf6\xab\x0e\x18\x02\x01\x03\x03",
        ] {
            assert_eq!(ConnectionParams::parse(data), defaults);
        }
    }
}

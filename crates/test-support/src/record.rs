//! The record marking of ONC RPC over TCP (RFC 5531, section 11), for tests that bypass the client.

use std::io::{self, Read};

use bytes::Bytes;

/// `message` as a record of one fragment.
pub fn record(message: &[u8]) -> Vec<u8> {
    let mark = LAST_FRAGMENT | message.len() as u32;
    [&mark.to_be_bytes(), message].concat()
}

/// Reads a record of one fragment, and returns its message.
pub fn read_record(mut stream: impl Read) -> io::Result<Bytes> {
    let mut mark = [0; 4];
    stream.read_exact(&mut mark)?;
    let mark = u32::from_be_bytes(mark);
    assert!(mark >= LAST_FRAGMENT, "the record has several fragments");
    let mut message = vec![0; (mark - LAST_FRAGMENT) as usize];
    stream.read_exact(&mut message)?;
    Ok(message.into())
}

const LAST_FRAGMENT: u32 = 1 << 31;

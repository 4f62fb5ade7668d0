//! Bytes that belong to another call or another connection.

use std::fs::{self, File};

use bytes::Bytes;
use flitfs_nfs::v3::{self, Handle};
use flitfs_nfs::v4;
use flitfs_rpc::rpcrdma::{Body, ChunkLists};
use flitfs_server::Transport;
use flitfs_xdr::padding;

use super::client::Client;
use super::on_every_route;
use super::sandbox::Sandbox;
use super::wire::{self, RawConnection, RawReply};
use crate::harness::write_call;
use crate::v4::harness::{list, read, write};

#[test]
fn nothing_of_a_reused_buffer_reaches_a_reply_or_a_file() {
    on_every_route(|route| {
        let sandbox = Sandbox::new();
        let (server, client) = sandbox.start(route);
        let mut wire = RawConnection::connect(&server, route.transport);
        let [used, clean, dir] = ["own/file", "own/spare", "own"].map(|path| client.find(path));
        let path = sandbox.path("export/own/spare");
        // One for each size of buffer, with every length of padding.
        for len in [201, 1502, 6003, 20_001, 100_002, 200_003, 300_001] {
            let room = len + 4096;
            let fill_buffers = |wire: &mut RawConnection| {
                wire.call(write_of(&client, used, &vec![USED; len + 99]), room, false);
                let answer = wire.call(read_of(&client, used, len + 99), room, false);
                assert!(
                    answer
                        .stream
                        .ends_with(&[&[USED; 99], padding(len + 99)].concat())
                );
            };
            // A file that ends before the READ does, and is half a hole.
            let mut data = vec![b'x'; len / 2];
            fs::write(&path, &data).unwrap();
            let file = File::options().write(true).open(&path).unwrap();
            file.set_len(len as u64).unwrap();
            data.resize(len, 0);
            for offers_write_chunk in [false, true] {
                fill_buffers(&mut wire);
                let answer = wire.call(read_of(&client, clean, len + 99), room, offers_write_chunk);
                assert_clean(&answer.stream);
                match answer.placed {
                    Some(placed) => assert!(wire::trim(placed, len) == data),
                    None => assert!(answer.stream.ends_with(&[&data, padding(len)].concat())),
                }
            }

            fill_buffers(&mut wire);
            let listing = v3::ReadDirPlus {
                dir,
                cookie: 0,
                verifier: [0; 8],
                dir_count: 0,
                max_count: len as u32,
            };
            let call = client.encode(listing, dir, list(0, len as u32, v4::Bitmap::SIZE));
            let RawReply { stream, .. } = wire.call(call, room, false);
            assert_clean(&stream);

            // A WRITE whose data stops short of the length that it claims.
            fill_buffers(&mut wire);
            let call = write_of(&client, clean, &vec![b'y'; len]);
            assert_clean(&wire.call(call.slice(..call.len() - 64), room, false).stream);
            assert!(fs::read(&path).unwrap() == data);
        }
    });
}

#[test]
fn a_memory_key_is_useless_on_another_connection() {
    on_every_route(|route| {
        let Transport::Rdma(provider) = route.transport else {
            return;
        };
        let sandbox = Sandbox::new();
        let (server, client) = sandbox.start(route);
        let file = client.find("own/file");
        let path = sandbox.path("export/own/file");
        let connect = || wire::connect(&server, provider);
        let mut owner = connect();
        let writer = Client::connect(&server, route);
        let secret = write_of(&writer, file, b"of the owner");
        let source = owner.expose_readable(secret.clone()).unwrap();
        let sink = owner.expose_writable(owner.pool().take(99)).unwrap();
        // Keys work from the next Send on.
        let call = read_of(&client, file, 8);
        let plain = ChunkLists::default();
        wire::exchange(&mut owner, &call, Body::Message(plain), &call).unwrap();

        let pull = Body::NoMessage(wire::pulling(source));
        wire::exchange(&mut connect(), &secret, pull.clone(), b"").unwrap_err();
        let call = read_of(&client, file, 8);
        let mut push = ChunkLists::default();
        push.writes.0.push(wire::chunk(sink));
        wire::exchange(&mut connect(), &call, Body::Message(push), &call).unwrap_err();
        // The key does not reach the server's own memory either.
        let mut other = connect();
        other.read(0, other.pool().take(secret.len()), vec![(0, source)]);
        wire::next(&mut other).unwrap_err();
        assert_eq!(fs::read(&path).unwrap(), b"ordinary");
        wire::trim(wire::revoke(&mut owner, sink), 0);

        wire::exchange(&mut owner, &secret, pull, b"").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"of the owner");
    });
}

fn read_of(client: &Client, file: Handle, len: usize) -> Bytes {
    let offset = 0;
    let count = len as u32;
    let call = v3::Read {
        file,
        offset,
        count,
    };
    client.encode(call, file, read(offset, count))
}

pub(super) fn write_of(client: &Client, file: Handle, data: &[u8]) -> Bytes {
    client.encode(write_call(file, 0, data), file, write(0, data))
}

#[track_caller]
fn assert_clean(reply: &[u8]) {
    assert!(!reply.windows(6).any(|bytes| bytes == [USED; 6]));
}

/// What earlier calls leave in the server's buffers.
const USED: u8 = 0xa5;

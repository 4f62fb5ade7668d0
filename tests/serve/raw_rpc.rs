//! RPC calls on a plain TCP socket, for tests that decide when each byte is sent and read.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use bytes::Bytes;
use flitfs_nfs::{Outcome, Request, mount, v3};
use flitfs_rpc::{CallHeader, Credential, Procedure, ReplyHeader};
use flitfs_test_support::{TIMEOUT, read_record, record};
use flitfs_xdr::{Decode, Decoder, Encode};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) fn connect(port: u16) -> TcpStream {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

pub(crate) fn mount_root(peer: &mut TcpStream) -> v3::Handle {
    ask::<mount::Mounted>(peer, &mount::Mount { path: b"/" }).handle
}

/// Makes a call that must succeed, and returns its results.
pub(crate) fn ask<T: for<'a> Decode<'a>>(peer: &mut TcpStream, request: &impl Request) -> T {
    peer.write_all(&call_record(request)).unwrap();
    let reply = receive(peer);
    let mut reply = Decoder::new(&reply);
    reply.decode::<ReplyHeader>().unwrap().status.unwrap();
    reply.decode::<Outcome<T>>().unwrap().into_result().unwrap()
}

pub(crate) fn procedure<R: Request>() -> Procedure {
    Procedure {
        program: R::PROGRAM,
        version: R::VERSION,
        number: R::NUMBER,
    }
}

/// The TCP record of a call with XID 1 and no credential.
pub(crate) fn call_record<R: Request>(request: &R) -> Vec<u8> {
    let mut call = CallHeader {
        xid: 1,
        procedure: procedure::<R>(),
        credential: Credential::None,
    }
    .to_message();
    call.put(request);
    record(&call.into_bytes().unwrap())
}

/// Reads the next reply.
pub(crate) fn receive(wire: &mut impl Read) -> Bytes {
    read_record(wire).expect("a reply is cut short")
}

/// Raises this process's limit on open files, so that a test can make a thousand connections.
pub(crate) fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
}

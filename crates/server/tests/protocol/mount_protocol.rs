//! The MOUNT protocol, and calls to programs that are not served.

use flitfs_rpc::Flavor;
use std::net::UdpSocket;
use std::sync::Arc;

use bytes::Bytes;
use flitfs_nfs::v3::{self, Status};
use flitfs_nfs::{Outcome, Request, mount};
use flitfs_rpc::{CallHeader, Credential, Procedure, Refusal, ReplyHeader};
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Export, Options, Server};
use flitfs_test_support::TIMEOUT;
use flitfs_xdr::{Decode, Decoder, Encode, List};

use crate::harness::*;

#[test]
fn any_directory_that_the_caller_can_reach_can_be_mounted() {
    let (_server, root) = start(builder());
    let top = root.root();
    let private = root.mkdir(top, "a", 0o700).unwrap();
    let inner = root.mkdir(private, "b", 0o777).unwrap();
    root.symlink(top, "link", b"a").unwrap();
    assert_eq!(root.mount("//a/./b/"), Ok(inner));
    assert_eq!([root.mount(""), root.mount("/../..")], [Ok(top); 2]);
    assert_eq!(root.mount("/c"), Err(Status::NOENT));
    assert_eq!(
        ["/link", "/link/b"].map(|it| root.mount(it)),
        [Ok(private), Ok(inner)]
    );
    root.create(top, "file", 0o644).unwrap();
    assert_eq!(root.mount("/file"), Err(Status::NOTDIR));
    // Neither leads to the served directory's `a`.
    root.symlink(top, "absolute", b"/a").unwrap();
    root.symlink(top, "above", b"../a").unwrap();
    assert_eq!(
        ["/absolute", "/above"].map(|it| root.mount(it)),
        [Err(Status::ACCES); 2]
    );
    assert_eq!(root.mount(&"/".repeat(1025)), Err(Status::NAMETOOLONG));
    assert_eq!(root.user(BOB, &[]).mount("/a/b"), Err(Status::ACCES));
}

#[test]
fn auth_sys_is_offered_first() {
    let (_server, root) = start(builder());
    let mounted = root
        .request(mount::Mount { path: b"/" })
        .into_result()
        .unwrap();
    assert_eq!(
        mounted.flavors,
        [Flavor::Sys, Flavor::None].map(Flavor::number)
    );
}

#[test]
fn the_export_is_listed_with_its_clients() {
    let network: flitfs_server::IpNet = "198.51.100.0/24".parse().unwrap();
    let (_server, root) = start(builder().allow(network));
    let exports = root.request(mount::Exports).0;
    assert_eq!(exports.len(), 1);
    assert_eq!(exports[0].path, b"/");
    assert_eq!(exports[0].groups.0, [b"198.51.100.0/24"]);
}

#[test]
fn mounts_are_listed_until_they_are_unmounted() {
    let (_server, root) = start(builder());
    root.mkdir(root.root(), "a", 0o755).unwrap();
    root.mount("/a").unwrap();
    root.mount("/a").unwrap();
    root.request(mount::Unmount { path: b"/a" });
    root.request(mount::Unmount { path: b"/" });
    assert_eq!(
        root.request(mount::Dump).0,
        [mount::MountEntry {
            host: b"127.0.0.1",
            path: b"/a"
        }]
    );
    root.request(mount::UnmountAll);
    assert_eq!(root.request(mount::Dump).0, []);
}

#[test]
fn a_mount_is_listed_once_and_by_the_directory_that_its_path_leads_to() {
    let (_server, root) = start(builder());
    let top = root.root();
    root.mkdir(top, "a", 0o755).unwrap();
    root.symlink(top, "link", b"a").unwrap();
    let mut deep = top;
    let long_name = "n".repeat(250);
    for _ in 0..5 {
        deep = root.mkdir(deep, &long_name, 0o755).unwrap();
    }
    let too_long = [&*long_name; 5].join("/");
    root.symlink(top, "deep", too_long.as_bytes()).unwrap();
    root.request(mount::UnmountAll);
    for path in ["/link", "//a/../a/", "/deep"] {
        root.mount(path).unwrap();
    }
    for path in [&b"/link/"[..], b"/a/../a"] {
        let List(mounts) = root.request(mount::Dump);
        assert_eq!(Vec::from_iter(mounts.iter().map(|it| it.path)), [b"/a"]);
        root.request(mount::Unmount { path });
    }
    assert_eq!(root.request(mount::Dump).0, []);
}

#[test]
fn the_list_of_mounts_is_bounded_by_its_size_and_not_by_their_number() {
    let (_server, root) = start(builder());
    let top = root.root();
    let mount_many = |count, name_bytes| {
        root.request(mount::UnmountAll);
        for number in 0..count {
            let name = format!("{number:0name_bytes$}");
            root.mkdir(top, &name, 0o755).unwrap();
            root.mount(&format!("{:/>1$}", name, 4 * name_bytes))
                .unwrap();
        }
        root.request(mount::Dump).0.len()
    };
    assert_eq!(mount_many(900, 250), (1 << 20) / (1000 + 251 + 64));
    assert_eq!(mount_many(1000, 4), 1000);
}

#[test]
fn what_is_not_served_gets_the_refusal_that_lets_linux_go_on() {
    let (_server, root) = start(builder());
    let call = |program, version, number| {
        root.raw(
            Procedure {
                program,
                version,
                number,
            },
            &(),
        )
        .err()
    };
    let only_three = Some(Refusal::ProgramMismatch { low: 3, high: 3 });
    let nfsacl = 100_227;
    let rquota = 100_011;
    assert_eq!(call(v3::PROGRAM, 3, 0), None);
    assert_eq!(call(v3::PROGRAM, 4, 0), None);
    assert_eq!(call(v3::PROGRAM, 4, 2), Some(Refusal::ProcedureUnavailable));
    let three_or_four = Some(Refusal::ProgramMismatch { low: 3, high: 4 });
    assert_eq!(call(v3::PROGRAM, 2, 0), three_or_four);
    assert_eq!(call(mount::PROGRAM, 1, 0), None);
    assert_eq!(
        call(mount::PROGRAM, 1, 1),
        Some(Refusal::ProcedureUnavailable)
    );
    assert_eq!(call(nfsacl, 3, 0), None);
    assert_eq!(call(nfsacl, 2, 0), only_three);
    assert_eq!(call(rquota, 1, 0), Some(Refusal::ProgramUnavailable));
    assert_eq!(
        call(v3::PROGRAM, 3, 22),
        Some(Refusal::ProcedureUnavailable)
    );
    for number in 1..=v3::Commit::NUMBER {
        assert_eq!(
            call(v3::PROGRAM, 3, number),
            Some(Refusal::GarbageArguments)
        );
    }
}

/// Sends a MOUNT call from `source` over UDP, and then a NULL call, whose reply is always sent.
/// Returns the reply to the first, if it has arrived by then.
fn over_udp<R: Request>(server: &Server, source: &str, version: u32, request: R) -> Option<Bytes> {
    let socket = UdpSocket::bind((source, 0)).unwrap();
    socket
        .connect(("127.0.0.1", server.ports().mount_udp))
        .unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let header = |xid, procedure| CallHeader {
        xid,
        procedure: Procedure {
            version,
            ..procedure
        },
        credential: Credential::None,
    };
    let mut call = header(1, procedure::<R>()).to_message();
    socket.send(call.put(&request).reduced()).unwrap();
    let null = header(2, procedure::<mount::Null>()).to_message();
    socket.send(null.reduced()).unwrap();
    let mut reply = [0; 4096];
    let len = socket.recv(&mut reply).unwrap();
    (reply[3] == 1).then(|| Bytes::copy_from_slice(&reply[..len]))
}

/// The results in a reply that accepts its call.
fn results<'a, T: Decode<'a>>(reply: &'a Bytes) -> T {
    let mut decoder = Decoder::new(reply);
    assert_eq!(decoder.decode::<ReplyHeader>().unwrap().status, Ok(()));
    decoder.decode().unwrap()
}

/// A server whose one export is for these hosts alone, and which lists it to anybody.
fn serve_hosts(hosts: &str, options: Options) -> Server {
    let network: flitfs_server::IpNet = hosts.parse().unwrap();
    let export = Export::new("/a/long/path/to/the/data", Arc::new(MemoryFs::new()));
    let builder = Server::builder().any_ports().list_exports_to_all(true);
    builder
        .start_with([export.client(network, options)])
        .unwrap()
}

#[test]
fn over_udp_only_a_host_with_an_export_gets_more_than_it_sent() {
    let server = serve_hosts("127.0.0.2/32", Options::new().secure(false));
    for version in 1..=3 {
        let reply = over_udp(&server, "127.0.0.2", version, mount::Exports).unwrap();
        let List::<mount::Export>(exports) = results(&reply);
        assert_eq!(exports[0].path, b"/a/long/path/to/the/data");
        assert_eq!(
            over_udp(&server, "127.0.0.3", version, mount::Exports),
            None
        );
    }
}

#[test]
fn a_secure_export_is_not_mounted_from_an_unprivileged_udp_port_but_is_listed() {
    let path = b"/a/long/path/to/the/data";
    for (is_secure, expected) in [(false, None), (true, Some(Status::ACCES))] {
        let server = serve_hosts("127.0.0.2/32", Options::new().secure(is_secure));
        let reply = over_udp(&server, "127.0.0.2", 3, mount::Mount { path }).unwrap();
        let outcome: Outcome<mount::Mounted> = results(&reply);
        assert_eq!(outcome.into_result().err(), expected);
        let reply = over_udp(&server, "127.0.0.2", 1, mount::Dump).unwrap();
        let List::<mount::MountEntry>(mounts) = results(&reply);
        assert_eq!(mounts.len(), usize::from(!is_secure));
    }
}

#[test]
fn another_udp_port_is_used_if_that_of_the_tcp_port_is_taken() {
    // No other test listens on this address, so the TCP port is free.
    let taken = UdpSocket::bind("127.0.0.77:0").unwrap();
    let addr = taken.local_addr().unwrap();
    let builder = builder().listen(addr.ip()).tcp_port(addr.port());
    let server = builder.start(Arc::new(MemoryFs::new())).unwrap();
    assert_ne!(server.ports().mount_udp, addr.port());
}

//! Starting, reloading and stopping while a file system does not answer.

use std::fs;
use std::net::{TcpStream, UdpSocket};
use std::os::unix::ffi::OsStrExt;

use flitfs_client::{LockKind, Version};
use flitfs_nfs::mount::Mount;
use flitfs_nfs::v3::Status;
use flitfs_rpc::{CallHeader, Credential, Transport};
use flitfs_test_support::{Checked, TIMEOUT, until};
use flitfs_xdr::Encode;
use rustix::process::Signal;

use super::disk::{Disk, Stall};
use super::fixture::{CONTENTS, Fixture, TRANSPORTS};
use super::load::Load;
use crate::raw_rpc::procedure;

tests_with_disks! {
    async fn a_server_starts_without_a_hung_export_and_its_clients_wait_for_it() {
        let mut fixture = Fixture::new(Stall::Hung);
        let client = fixture.connect(Transport::Tcp).await;
        let file = client.file_in(&fixture.path("stalled")).await;
        drop(client);
        fixture.server.signal(Signal::TERM);
        until(async || fixture.server.has_exited()).await;

        fixture.disk.stall();
        let options = "--exports exports --transport tcp,roce,opa --opa-port 0";
        fixture.server = fixture.home.serve(&Vec::from_iter(options.split(' '))).unwrap();
        let log = fixture.home.read("log");
        assert!(log.contains("stalled\": its file system does not answer"), "{log}");
        let client = fixture.connect(Transport::Tcp).await;
        until(async || client.mount(&fixture.path("healthy")).await.is_ok()).await;
        assert_eq!(client.read(file).await, Err(Status::JUKEBOX));

        fixture.disk.resume();
        until(async || client.read(file).await != Err(Status::JUKEBOX)).await;
        client.read(file).await.unwrap();
    }

    async fn the_status_shows_a_hung_export_and_what_is_held_there_and_elsewhere() {
        let fixture = Fixture::new(Stall::Hung);
        let tcp = flitfs_client::Transport::Tcp;
        let client = fixture.library_client(tcp, Version::V4_2, "stalled/file").await;
        let hung = client.open(fixture.path("stalled/file")).await.unwrap();
        let healthy = fixture.open(tcp).await;
        for file in [&hung, &healthy] {
            file.lock(.., LockKind::Shared).await.unwrap();
        }
        fixture.disk.stall();
        let status = fixture.home.status().succeeds();
        for expected in [
            format!("lock:       {} (read, ", fixture.path("healthy/file").display()),
            format!("stalled file in {} (read, ", fixture.path("stalled").display()),
        ] {
            assert!(status.contains(&expected), "no {expected:?} in {status}");
        }
        let stalled = format!("stalled:  {:?}", fixture.path("stalled"));
        until(async || fixture.home.status().succeeds().contains(&stalled)).await;
    }

    async fn mounts_of_a_hung_export_over_udp_hold_up_no_others() {
        let fixture = Fixture::new(Stall::Hung);
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(("127.0.0.1", fixture.home.port("tcp_port"))).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let send_mount = |xid, name| {
            let (procedure, credential) = (procedure::<Mount>(), Credential::None);
            let mut call = CallHeader { xid, procedure, credential }.to_message();
            call.put(&Mount { path: fixture.path(name).as_os_str().as_bytes() });
            socket.send(call.reduced()).unwrap();
        };
        fixture.disk.stall();
        for xid in 0..100 {
            send_mount(1000 + xid, "stalled/dir");
            send_mount(xid, "healthy");
            let mut reply = [0; 200];
            socket.recv(&mut reply).unwrap();
            assert_eq!((&reply[..4], &reply[24..28]), (&xid.to_be_bytes()[..], &[0; 4][..]));
        }
    }

    async fn a_hung_export_can_be_withdrawn_and_new_mounts_are_followed_meanwhile() {
        let mut fixture = Fixture::new(Stall::Hung);
        let client = fixture.connect(Transport::Tcp).await;
        let hung = client.file_in(&fixture.path("stalled")).await;
        let covered = client.file_in(&fixture.path("healthy")).await;
        fixture.disk.stall();
        let mut load = Load::default();
        load.add_writers(&client, hung, 1, 4096);

        let _disk = Disk::mount(Stall::Frozen, &fixture.path("healthy"));
        fs::write(fixture.path("healthy/file"), CONTENTS).unwrap();
        until(async || client.read(covered).await == Err(Status::STALE)).await;
        until(async || client.mount(&fixture.path("healthy")).await.is_ok()).await;
        let file = client.file_in(&fixture.path("healthy")).await;
        assert_eq!(client.read(file).await.unwrap(), CONTENTS);

        until(async || fixture.home.read("log").contains("is stalled")).await;
        fixture.reload(&["healthy"]);
        until(async || fixture.home.read("log").contains("reloaded")).await;
        assert_eq!(client.read(hung).await, Err(Status::STALE));

        fixture.server.signal(Signal::TERM);
        let warning = format!("{:?} is stalled; clients will", fixture.path("stalled"));
        until(async || fixture.home.read("log").contains(&warning)).await;
        // A process does not end while one of its threads waits for FUSE.
        fixture.disk.resume();
        assert_eq!(fixture.server.wait().code(), Some(1));
    }

    async fn signals_reload_and_stop_a_server_whose_export_hangs() {
        assert_reloads_and_stops(Stall::Hung).await;
    }

    async fn signals_reload_and_stop_a_server_whose_export_is_frozen() {
        assert_reloads_and_stops(Stall::Frozen).await;
    }
}

async fn assert_reloads_and_stops(kind: Stall) {
    let mut fixture = Fixture::with(kind, "stalled", &["stalled", "withdrawn"], &[]);
    let client = fixture.connect(Transport::Tcp).await;
    let withdrawn = client.file_in(&fixture.path("withdrawn")).await;
    let stalled = client.file_in(&fixture.path("stalled")).await;
    fixture.disk.stall();
    let mut load = Load::default();
    for transport in TRANSPORTS {
        let writer = fixture.connect(transport).await;
        load.add_writers(&writer, stalled, 2, 4096);
        assert_eq!(writer.read(withdrawn).await.unwrap(), CONTENTS);
    }

    // The second reload must not queue behind what the first has left waiting.
    for added in ["first", "second"] {
        fixture.reload(&["stalled", added]);
        until(async || client.mount(&fixture.path(added)).await.is_ok()).await;
        let file = client.file_in(&fixture.path(added)).await;
        assert_eq!(client.read(file).await.unwrap(), CONTENTS);
        assert!(client.read(withdrawn).await.is_err());
    }
    assert_eq!(load.answered(), 0);
    load.assert_none_failed();

    let ports = ["tcp_port", "rdma_port"].map(|name| fixture.home.port(name));
    load.stop();
    fixture.server.signal(Signal::TERM);
    until(async || !fixture.path("ready").exists()).await;
    for port in ports {
        until(async || TcpStream::connect(("127.0.0.1", port)).is_err()).await;
    }
    // The calls that waited are still answered, so the stalled export outlived the reloads.
    fixture.disk.resume();
    load.finish().await;
    drop(client);
    until(async || fixture.server.has_exited()).await;
    assert!(fixture.server.wait().success());
}

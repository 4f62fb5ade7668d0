//! Starting, reloading and stopping while a file system does not answer.

use std::fs;

use flitfs_nfs::v3::Status;
use flitfs_rpc::Transport;
use rustix::process::Signal;

use super::Load;
use super::disk::{Disk, Stall};
use super::site::{CONTENTS, Site, until};

tests_with_disks! {
    async fn a_server_starts_without_a_hung_export_and_its_clients_wait_for_it() {
        let mut site = Site::new(Stall::Hung);
        let peer = site.connect(Transport::Tcp).await;
        let file = peer.file_in(&site.path("stalled")).await;
        drop(peer);
        site.signal(Signal::TERM);
        until(async || site.server.0.try_wait().unwrap().is_some()).await;

        site.disk.stall();
        let options = "--exports exports --transport tcp,roce,opa --opa-port 0";
        site.server = site.home.serve(&Vec::from_iter(options.split(' '))).unwrap();
        let log = site.home.read("log");
        assert!(log.contains("stalled\": its file system does not answer"), "{log}");
        let peer = site.connect(Transport::Tcp).await;
        until(async || peer.mount(&site.path("healthy")).await.is_ok()).await;
        assert_eq!(peer.read(file).await, Err(Status::JUKEBOX));

        site.disk.resume();
        until(async || peer.read(file).await != Err(Status::JUKEBOX)).await;
        peer.read(file).await.unwrap();
    }

    async fn beside_a_hung_export_mounts_are_followed_and_it_can_be_withdrawn() {
        let mut site = Site::new(Stall::Hung);
        let peer = site.connect(Transport::Tcp).await;
        let hung = peer.file_in(&site.path("stalled")).await;
        let covered = peer.file_in(&site.path("healthy")).await;
        site.disk.stall();
        let mut load = Load::default();
        load.add_writers(&peer, hung, 1, 4096);

        let _disk = Disk::mount(Stall::Frozen, &site.path("healthy"));
        fs::write(site.path("healthy/file"), CONTENTS).unwrap();
        until(async || peer.read(covered).await == Err(Status::STALE)).await;
        until(async || peer.mount(&site.path("healthy")).await.is_ok()).await;
        let file = peer.file_in(&site.path("healthy")).await;
        assert_eq!(peer.read(file).await.unwrap(), CONTENTS);

        until(async || site.home.read("log").contains("is stalled")).await;
        site.reload(&["healthy"]);
        until(async || site.home.read("log").contains("reloaded")).await;
        assert_eq!(peer.read(hung).await, Err(Status::STALE));

        site.signal(Signal::TERM);
        let farewell = format!("{:?} is stalled; clients will", site.path("stalled"));
        until(async || site.home.read("log").contains(&farewell)).await;
        // A process does not end while one of its threads waits for FUSE.
        site.disk.resume();
        assert_eq!(site.server.0.wait().unwrap().code(), Some(1));
    }
}

//! Many exports and many connections, which share the server's descriptors and time.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use flitfs_test_support::flitfs;

use crate::home::{Home, own_user};
use crate::raw_rpc::{connect, mount_root, raise_descriptor_limit};

#[test]
fn twelve_busy_exports_share_1024_descriptors() {
    let home = Home::new();
    let top = home.root();
    let files = Vec::from_iter((0..FILES).map(|number| format!("{}/{number}", number % 20)));
    for file in &files {
        let path = top.join("tree").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, file).unwrap();
    }
    let dirs = Vec::from_iter((0..12).map(|number| top.join(format!("export-{number}"))));
    let anonymous = own_user().replace(':', ",anongid=");
    let mut exports = String::new();
    for dir in &dirs {
        fs::create_dir(dir).unwrap();
        exports += &format!("{dir:?} 127.0.0.1(insecure,rw,all_squash,anonuid={anonymous})\n");
    }
    fs::write(top.join("exports"), exports).unwrap();
    let flitfs = flitfs!("prlimit", "--nofile=1024");
    let _server = home.serve_with(flitfs, &["--exports", "exports"]).unwrap();

    let port = home.port("tcp_port");
    let mut copies = Vec::new();
    for (dir, version) in dirs.iter().zip(["3", "4.2"].iter().cycle()) {
        let mut cp = flitfs!();
        cp.args(["cp", "-r", "--transport", "tcp", "--nfs-version", version]);
        cp.arg(top.join("tree"));
        cp.arg(format!("nfs://127.0.0.1:{port}{}/copy", dir.display()));
        copies.push(cp.stderr(Stdio::piped()).spawn().unwrap());
    }
    let outputs = Vec::from_iter(copies.into_iter().map(|cp| cp.wait_with_output().unwrap()));
    for (dir, output) in dirs.iter().zip(outputs) {
        assert!(output.status.success(), "{output:?}");
        for file in &files {
            let copy = fs::read_to_string(dir.join("copy").join(file));
            assert_eq!(&copy.unwrap(), file);
        }
    }
}

/// The server must find a local client's user without reading `/proc/net/tcp`, which has 150 bytes
/// for every socket.
#[test]
fn admitting_a_thousand_local_clients_reads_no_table_of_sockets() {
    raise_descriptor_limit();
    let home = Home::new();
    let server = home.serve(&[]).unwrap();
    let port = home.port("tcp_port");
    let before = server.proc_number("io", "rchar:");
    let mut clients = Vec::new();
    for count in 1..=1000 {
        let mut client = connect(port);
        mount_root(&mut client);
        clients.push(client);
        let read_bytes = server.proc_number("io", "rchar:") - before;
        assert!(read_bytes < 4 << 20, "{read_bytes} bytes for {count}");
    }
}

#[test]
fn an_idle_export_wakes_its_thread_once_a_second() {
    let home = Home::new();
    let start = Instant::now();
    let server = home.serve(&[]).unwrap();
    // The test counts how often the server wakes in real time.
    std::thread::sleep(Duration::from_secs(2));
    let threads = fs::read_dir(server.proc_path("task")).unwrap();
    let export_thread = threads
        .map(|thread| thread.unwrap().path())
        .find(|thread| {
            fs::read_to_string(thread.join("comm")).is_ok_and(|name| name == "flitfs-tidy\n")
        })
        .unwrap();
    let sleeps = server.proc_number(export_thread.join("status"), "voluntary_ctxt_switches:");
    // The thread may also have waited for a lock or a page as it started.
    assert!(sleeps <= start.elapsed().as_secs() + 8, "{sleeps}");
}

const FILES: usize = 200;

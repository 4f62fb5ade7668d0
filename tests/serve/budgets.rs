//! Many exports and many connections, which share the server's descriptors and time.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use flitfs_test_support::flitfs;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Home;
use crate::limits::{connect, mount_root, owner};

#[test]
fn twelve_busy_exports_share_1024_descriptors() {
    let home = Home::new();
    let top = home.0.path().canonicalize().unwrap();
    let files = Vec::from_iter((0..FILES).map(|number| format!("{}/{number}", number % 20)));
    for file in &files {
        let path = top.join("tree").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, file).unwrap();
    }
    let dirs = Vec::from_iter((0..12).map(|number| top.join(format!("export-{number}"))));
    let anonymous = owner().replace(':', ",anongid=");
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

/// Finding a local client's user must not read a table of all sockets, with 150 bytes for each.
#[test]
fn admitting_a_local_client_costs_no_more_among_a_thousand() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    let home = Home::new();
    let server = home.serve(&[]).unwrap();
    let port = home.port("tcp_port");
    let before = server.figure("io", "rchar:");
    let mut clients = Vec::new();
    for count in 1..=1000 {
        let mut client = connect(port);
        mount_root(&mut client);
        clients.push(client);
        let read_bytes = server.figure("io", "rchar:") - before;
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
    let threads = fs::read_dir(format!("/proc/{}/task", server.0.id())).unwrap();
    let mut threads = threads.map(|it| format!("task/{}", it.unwrap().file_name().display()));
    let is_tidying = |thread: &String| {
        let name = fs::read_to_string(format!("/proc/{}/{thread}/comm", server.0.id()));
        name.is_ok_and(|name| name == "flitfs-tidy\n")
    };
    let status = threads.find(is_tidying).unwrap() + "/status";
    let sleeps = server.figure(&status, "voluntary_ctxt_switches:");
    // The thread may also have waited for a lock or a page as it started.
    assert!(sleeps <= start.elapsed().as_secs() + 8, "{sleeps}");
}

const FILES: usize = 200;

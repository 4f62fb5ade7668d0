//! The verbs provider, inside the guest, on Soft-RoCE and on Soft-iWARP.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::delegations::LEASES;
use crate::harness::{Checked, GuestServer, Lab, Server, USUAL_LIMIT_KIB, User, host_script};
use crate::{kernel_server, workloads};

/// Makes one test for each of the guest's drivers out of each function that takes a `Lab`.
macro_rules! on_both_devices {
    ($($test:ident),+) => {$(
        mod $test {
            use crate::harness::{Lab, Link};

            lab_tests! {
                fn rxe() { super::$test(&Lab::take(Link::ROCE)) }
                fn siw() { super::$test(&Lab::take(Link::IWARP)) }
            }
        }
    )+};
}

on_both_devices!(
    the_connection_api_conforms,
    a_root_server_confines_its_clients,
    linux_mounts_the_server,
    the_client_copies_to_nfsd_and_to_a_software_server,
    the_least_locked_memory_is_enough_and_less_is_explained,
    a_client_that_vanishes_is_noticed
);

fn the_connection_api_conforms(lab: &Lab) {
    lab.install_test("connection");
    let address = lab.guest_address();
    let report = lab.run(&format!(
        "FLITFS_DEVICE_ADDRESS={address} connection --ignored verbs::"
    ));
    assert!(!report.contains(" 0 passed"), "{report}");
    // The suite breaks connections on purpose.
    lab.run("dmesg --clear");
}

/// The tests in which the transport has a part. All of `confinement::` takes minutes here.
fn a_root_server_confines_its_clients(lab: &Lab) {
    lab.install_test("protocol");
    let address = lab.guest_address();
    let tests = "a_memory_key_is_useless a_host_outside_allow a_squashed_root_can_append";
    let report = lab.run(&format!(
        "FLITFS_DEVICE_ADDRESS={address} protocol --include-ignored {tests} dots_and_slashes"
    ));
    assert!(report.contains(" 4 passed"), "{report}");
    // Wrong keys break connections.
    lab.run("dmesg --clear");
}

fn linux_mounts_the_server(lab: &Lab) {
    lab.prepare_for_verbs();
    let server = GuestServer::start(lab, USUAL_LIMIT_KIB);
    let original = lab.scratch().join("original");
    workloads::write_originals(&original);
    copy_into_guest(lab, &original, "export");
    // Each entry costs an emulated debug build milliseconds. These still fill many replies.
    server.locally("mkdir large; cd large; seq -f %0200g 1000 | xargs touch");
    workloads::run(&server.mount(""), |script| server.locally(script));
    server.assert_connections(2);

    // Each driver takes one of the two minor versions.
    let mount = server.mount_with(if lab.transport() == "roce" {
        ""
    } else {
        "vers=4.1"
    });
    workloads::run(&mount, |script| server.locally(script));
    mount.run(User::Ordinary, "cat original/4 >/dev/null");
    server.locally(&format!(
        "{LEASES} is_delegated original/4; echo new >original/4"
    ));
    assert_eq!(mount.run(User::Ordinary, "cat original/4"), "new\n");
    server.assert_connections(4);

    // The device has taken a port that one of the software transports needs.
    let log = server.log();
    let reasons = ["UDP port 4791 is taken", "\"siw0\" holds TCP port"];
    assert!(reasons.iter().any(|reason| log.contains(reason)), "{log}");
}

fn the_client_copies_to_nfsd_and_to_a_software_server(lab: &Lab) {
    lab.prepare_for_verbs();
    let tree = kernel_server::make_tree(lab);
    // Our own repository is most of the files, and adds only time here.
    fs::remove_dir_all(tree.join("project")).unwrap();
    copy_into_guest(lab, &tree, ".");
    let describe = script!("describe-tree");
    let original = host_script(&tree, describe);
    let in_guest = |path: &str| lab.run(&format!("cd {path}\n{describe}"));

    copy(
        lab,
        USUAL_LIMIT_KIB,
        &format!("-r tree {}", lab.url("/export/tree")),
    );
    assert_eq!(in_guest("/export/tree"), original);
    copy(
        lab,
        USUAL_LIMIT_KIB,
        &format!("-r {} from-nfsd", lab.url("/export/tree")),
    );
    assert_eq!(in_guest("~user/work/from-nfsd"), original);

    let server = Server::start(lab, User::Ordinary);
    copy(
        lab,
        USUAL_LIMIT_KIB,
        &format!("-r tree {}", server.url("/tree")),
    );
    assert_eq!(
        host_script(&server.export().join("tree"), describe),
        original
    );
    copy(
        lab,
        USUAL_LIMIT_KIB,
        &format!("-r {} from-host", server.url("/tree")),
    );
    assert_eq!(in_guest("~user/work/from-host"), original);
}

fn the_least_locked_memory_is_enough_and_less_is_explained(lab: &Lab) {
    lab.prepare_for_verbs();
    let address = lab.guest_address();
    let serve = "serve . --transport verbs --port 0 --rdma-port 0 --state-dir ~/state";
    let fail = |limit_kib, command: &str| {
        let script = format!("if timeout 60 flitfs {command} 2>&1; then false; fi");
        lab.run_limited(limit_kib, &script)
    };
    let error = fail(USUAL_LIMIT_KIB, serve);
    assert!(error.contains("--allow"), "{error}");
    // To the kernel's connection manager, loopback would mean every device.
    let error = fail(USUAL_LIMIT_KIB, &format!("{serve} --allow {address}"));
    assert!(
        error.contains("no RDMA device is on the network of 127.0.0.1"),
        "{error}"
    );

    let least_kib = |command: &str| -> u32 {
        let error = fail(64, command);
        assert!(
            error.contains("the limit is 64 KiB; raise it with `ulimit -l`"),
            "{error}"
        );
        let (_, rest) = error.split_once("RDMA needs ").unwrap();
        rest.split(' ').next().unwrap().parse().unwrap()
    };
    let server_kib = least_kib(&format!("{serve} --listen {address} --allow {address}"));
    let client_kib = least_kib(&format!("ls --transport verbs {}", lab.url("/export")));

    let server = GuestServer::start(lab, server_kib);
    server.locally("head -c 5000001 /dev/urandom >../file");
    let port = GuestServer::RDMA_PORT;
    let url = server.url("/file");
    copy(lab, client_kib, &format!("--rdma-port {port} file {url}"));
    copy(lab, client_kib, &format!("--rdma-port {port} {url} back"));
    server.locally("cmp ../file file; cmp file ../back");
    server.assert_connections(2);
}

fn a_client_that_vanishes_is_noticed(lab: &Lab) {
    lab.prepare_for_verbs();
    let server = GuestServer::start(lab, USUAL_LIMIT_KIB);
    let idle = server.mount("");
    // A client on the host connects, and freezes. The kernel's client, which is only idle, must
    // stay.
    let port = GuestServer::RDMA_PORT.to_string();
    let mut client = lab
        .flitfs_as(User::Ordinary)
        .args([
            "bench",
            "--workload",
            "getattr",
            "--size",
            "4K",
            "--seconds",
            "600",
        ])
        .args(["--transport", lab.transport(), "--rdma-port", &port])
        .arg(server.url("/"))
        .spawn()
        .unwrap();
    server.locally(r#"has_scratch_file() { [[ $(ls -A) ]]; }; await has_scratch_file"#);
    let pid = client.id().to_string();
    Command::new("kill").args(["-STOP", &pid]).succeeds();
    server.locally("await grep -q 'disconnected: .*the peer stopped answering' ../log");
    client.kill().unwrap();
    client.wait().unwrap();
    idle.run(User::Ordinary, "touch file");
    server.assert_connections(2);
}

/// Copies a directory of the host into one under the guest's `~/work`.
fn copy_into_guest(lab: &Lab, directory: &Path, into: &str) {
    let name = directory.file_name().unwrap();
    let archive = lab.share().join("archive");
    Command::new("tar")
        .args(["--format=posix", "-cf"])
        .args([archive.as_os_str(), name])
        .current_dir(directory.parent().unwrap())
        .succeeds();
    lab.run_as(
        User::Ordinary,
        &format!("tar -xpf /share/archive -C ~/work/{into}"),
    );
    fs::remove_file(archive).unwrap();
}

/// Runs `flitfs cp` over verbs. It would reconnect and retry, which must not be needed.
#[track_caller]
fn copy(lab: &Lab, limit_kib: u32, arguments: &str) {
    let log = lab.run_limited(
        limit_kib,
        &format!("flitfs -v cp --transport verbs --nfs-version 3 {arguments}"),
    );
    assert!(
        log.contains(" over verbs") && !log.contains("connection ended"),
        "{log}"
    );
}

//! The verbs provider on a host whose devices change, are slow, or need more care.

use std::fs;
use std::process::Command;

use crate::harness::{Checked, GuestServer, Lab, Link, Server, USUAL_LIMIT_KIB, User};

const SERVER_PID: &str = "$(<~user/work/pid)";

lab_tests! {
    fn linux_mounts_again_after_the_device_is_deleted_and_added() {
        let lab = Lab::boot(Link::ROCE);
        lab.prepare_for_verbs();
        let server = GuestServer::start(&lab, USUAL_LIMIT_KIB);
        server.mount("").run(User::Ordinary, "echo kept >file");
        let port = GuestServer::RDMA_PORT;
        let url = server.url("/");
        // The deletion waits until every process has closed the device, also one that is using it.
        lab.run(&format!(
            "flitfs bench --workload getattr --size 4K --seconds 600 --transport verbs \
                --rdma-port {port} {url} &>/dev/null & client=$!
            has_scratch_file() {{ [[ $(ls -A ~user/work/export) != file ]]; }}; await has_scratch_file
            rdma link delete rxe0 &>/dev/null &
            await test ! -e /proc/$!
            kill -9 $client
            grep -q 'WARN not listening for verbs.*device was removed' ~user/work/log
            rdma link add rxe0 type rxe netdev eth0
            await grep -q 'listening for verbs on .* again$' ~user/work/log"
        ));
        assert_eq!(server.mount("").run(User::Ordinary, "cat file"), "kept\n");
    }

    fn an_idle_server_on_a_wildcard_address_lets_its_device_go_and_serves_the_next() {
        for (link, driver) in [(Link::ROCE, "rxe"), (Link::IWARP, "siw")] {
            let lab = Lab::boot(link);
            lab.prepare_for_verbs();
            let address = lab.guest_address();
            let url = lab.url(":12049/");
            lab.run(&format!(
                "cd ~user/work; mkdir export
                flitfs -v serve export --state-dir state --ready-file ready --listen 0.0.0.0 --allow {address} \
                    --transport verbs,tcp --port 12049 --rdma-port 12050 &>log & server=$!
                await test -e ready
                for _ in 1 2; do
                    flitfs ls --transport verbs --rdma-port 12050 {url}
                    rdma link delete {driver}0 &>/dev/null &
                    await test ! -e /proc/$! || {{ cat log; false; }}
                    rdma link add {driver}0 type {driver} netdev eth0
                done
                flitfs ls --transport verbs --rdma-port 12050 {url}
                kill $server; wait $server
                grep -q 'WARN .*{driver}0 was removed' log"
            ));
        }
    }

    fn the_listener_is_bound_again_after_a_bond_fails_over() {
        let lab = Lab::take(Link::ROCE);
        lab.prepare_for_verbs();
        lab.run(script!("bond-failover"));
    }

    fn failed_accepts_are_logged_once() {
        let lab = Lab::take(Link::ROCE);
        lab.prepare_for_verbs();
        let server = GuestServer::start(&lab, USUAL_LIMIT_KIB);
        let address = lab.guest_address();
        let port = GuestServer::RDMA_PORT;
        lab.run_as(User::Ordinary, &format!(
            "prlimit --pid {SERVER_PID} --nofile=3:
            for _ in 1 2 3; do rping -c -a {address} -p {port} -C 1 || true; done
            prlimit --pid {SERVER_PID} --nofile=1024:"
        ));
        let log = server.log();
        assert_eq!(log.matches("WARN cannot accept").count(), 1, "{log}");
        server.mount("").run(User::Ordinary, "touch file");
    }

    fn registered_pages_are_kept_from_children_only_where_the_kernel_needs_that() {
        for link in [Link::ROCE, Link::IWARP] {
            let lab = Lab::take(link);
            lab.prepare_for_verbs();
            let old_kernel = preload(&lab, NO_COPY_ON_FORK);
            let url = lab.url("/export/file");
            let hides_pages = |environment: &str| {
                // `cat` waits for its reader, with its buffers registered.
                let script = format!(
                    "head -c 3000001 /dev/urandom >file
                    {environment} flitfs cp --transport verbs file {url}
                    exec 3< <({environment} exec flitfs cat --transport verbs {url})
                    await read -t 0 -u 3
                    grep -c '^VmFlags:.* wr .* dc ' /proc/$!/smaps || true
                    cmp file - <&3"
                );
                lab.run_limited(USUAL_LIMIT_KIB, &script) != "0\n"
            };
            assert!(!hides_pages(""));
            assert!(hides_pages(&old_kernel));
        }
    }

    fn auto_does_not_count_opening_the_adapter_and_says_when_it_takes_tcp() {
        let lab = Lab::take(Link::ROCE);
        lab.prepare_for_verbs();
        let slow_adapter = preload(&lab, SLOW_OPEN);
        let url = lab.url("/export");
        let run = |line: &str| lab.run_limited(USUAL_LIMIT_KIB, &format!("{line} {url}"));
        lab.with_rxe_as_an_adapter(|| {
            let log = run(&format!("{slow_adapter} flitfs ls -v --rdma-wait 2"));
            assert!(log.contains("over verbs"), "{log}");
            let said = run("flitfs ls --rdma-wait 10 --rdma-port 1");
            assert!(said.contains("not the RDMA adapter") && said.contains("nothing listens"), "{said}");
        });
    }

    fn auto_moves_to_tcp_when_the_first_long_reply_is_lost() {
        let lab = Lab::take(Link::ROCE);
        lab.prepare_for_verbs();
        let server = Server::start(&lab, User::Ordinary);
        fs::write(server.export().join("file"), vec![b'x'; 3_000_000]).unwrap();
        lab.on_host(
            "nft -f - <<<'table netdev fault { chain fault {
                type filter hook egress device tap0 priority 0; udp dport 4791 meta length gt 1500 drop
            }; }'",
        );
        lab.with_rxe_as_an_adapter(|| {
            for version in ["3", "4.2"] {
                let url = server.url("/file");
                let cat = format!("flitfs cat --rdma-wait 10 --nfs-version {version} {url} | wc -c");
                let said = lab.run_limited(USUAL_LIMIT_KIB, &cat);
                assert!(said.ends_with("check every link's MTU\n3000000\n"), "{said}");
            }
        });
        lab.on_host("nft delete table netdev fault");
    }

    fn the_probe_names_an_adapter_that_takes_the_udp_port_of_software_roce() {
        let lab = Lab::take(Link::ROCE);
        lab.prepare_for_verbs();
        let server = Server::start(&lab, User::Ordinary);
        lab.with_rxe_as_an_adapter(|| {
            let probe = format!("flitfs probe --transport roce --timeout 10 {} || true", server.url("/"));
            let said = lab.run_limited(USUAL_LIMIT_KIB, &probe);
            assert!(said.contains("the RoCE adapter rxe0 takes"), "{said}");
        });
    }

    fn a_named_transport_outlasts_iwpmd_and_the_probe_names_it() {
        let lab = Lab::take(Link::IWARP);
        lab.prepare_for_verbs();
        // The server is outside the guest, where nothing answers the port mapper.
        let server = Server::start(&lab, User::Ordinary);
        lab.run("iwpmd --systemd &>/dev/null & echo $! >/run/iwpmd.pid; await grep -q :0F5F /proc/net/udp");
        let run = |line: &str| {
            lab.run_limited(USUAL_LIMIT_KIB, &format!("flitfs {line} --transport verbs {}", server.url("/")))
        };
        assert_eq!(run("ls"), "");
        let report: serde_json::Value = serde_json::from_str(&run("probe --json --timeout 5")).unwrap();
        let mut checks = report["checks"].as_array().unwrap().iter();
        let connection = checks.find(|check| check["step"] == "connection").unwrap();
        assert!(connection["status"] == "warning" && connection["cause"] == "iwpmd", "{report:#}");
        lab.run("kill $(</run/iwpmd.pid); await test ! -e /proc/$(</run/iwpmd.pid)/fd/1");
    }
}

/// Builds a library for the guest, and returns the assignment that has a command load it.
fn preload(lab: &Lab, source: &str) -> String {
    let (file, library) = (lab.scratch().join("shim.c"), lab.scratch().join("shim.so"));
    fs::write(&file, source).unwrap();
    Command::new("cc")
        .args(["-shared", "-fPIC", "-o"])
        .args([&library, &file])
        .succeeds();
    lab.install(&library);
    "LD_PRELOAD=/usr/bin/shim.so".into()
}

/// Fails RDMA_NLDEV_CMD_SYS_GET, by which libibverbs asks whether a fork copies pinned pages.
const NO_COPY_ON_FORK: &str = r#"
#include <dlfcn.h>
#include <stddef.h>

int nl_send_simple(void *socket, int type, int flags, void *data, size_t len) {
    typeof(nl_send_simple) *send = dlsym(dlopen("libnl-3.so.200", RTLD_NOW), "nl_send_simple");
    return type == (5 << 10) + 6 ? -1 : send(socket, type, flags, data, len);
}
"#;

const SLOW_OPEN: &str = r#"
#include <dlfcn.h>
#include <unistd.h>

void *ibv_open_device(void *device) {
    void *(*open)(void *) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_open_device");
    sleep(4);
    return open(device);
}
"#;

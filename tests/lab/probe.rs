//! `flitfs probe` and `auto`, with each fault set up for real: against Linux nfsd in the guest, and
//! against flitfs across two network namespaces.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Checked, Lab, Link, Network, Server, USUAL_LIMIT_KIB, User};

const MOUNTS: &str = "cat /var/lib/nfs/rmtab";

lab_tests! {
    fn nfsd_passes_every_check_over_roce() {
        passes_every_check(Link::ROCE);
    }

    fn nfsd_passes_every_check_over_iwarp() {
        passes_every_check(Link::IWARP_IPV6);
    }

    fn an_nfsd_that_has_only_version_4_is_probed_and_diagnosed() {
        let lab = Lab::take(Link::ROCE);
        let start = "rpc.nfsd 0; rpc.nfsd --grace-time 10 --rdma=20049";
        let end_grace = "echo Y >/proc/fs/nfsd/v4_end_grace || true";
        lab.run(&format!(
            "{start} -N 3 4; {end_grace}
            cd /export; head -c 50000 /dev/urandom >file; touch $(seq 60)
            install -d /theirs /roots
            exportfs -o insecure,fsid=11 10.77.0.64/26:/theirs; exportfs -o secure,fsid=12 10.77.0.1:/roots"
        ));
        let no_rpcbind = "type filter hook output priority 0; tcp dport { 111, 20048 } drop";
        with_rule(&lab, no_rpcbind, || {
            let mut as_for_mount = lab.flitfs_as(User::Ordinary);
            as_for_mount.args("probe --json --timeout 3 --write [fd77::2]:/export".split(' '));
            let report: Value = serde_json::from_str(&as_for_mount.succeeds()).unwrap();
            assert_eq!(not_passed(&report, "roce"), json!([]), "{report:#}");
            assert_eq!(lab.run("ls /proc/fs/nfsd/clients; ls -A /export | wc -l"), "61\n");
            let mount = report["mount_command"].as_str().unwrap();
            lab.run(&format!("{mount}; cmp /mnt/file /export/file; umount /mnt"));

            assert_causes(probe(&lab, "/export").args(["--rdma-port", "20050"]), &["wrong_port"]);
            assert_causes(probe(&lab, "/export").args(["--nfs-version", "3"]), &["no_nfs3"]);
            assert_causes(&mut probe(&lab, "/export/missing"), &["no_such_export"]);
            assert_causes(&mut probe(&lab, "/roots"), &["unprivileged_port"]);
            let failure = assert_causes(&mut probe(&lab, "/theirs"), &["no_such_export", "client_not_allowed"]);
            assert!(failure["facts"]["exports"].as_array().unwrap().contains(&json!("/export")));
        });
        let short_packets = "type filter hook input priority 0; udp dport 4791 meta length gt 1500 drop";
        with_rule(&lab, short_packets, || {
            let failure = assert_causes(&mut probe(&lab, "/export"), &["mtu_mismatch"]);
            assert_eq!(failure["step"], "mtu_from_server");
        });
        lab.run("exportfs -ua; exportfs -o insecure,fsid=11 10.77.0.64/26:/theirs");
        assert_causes(&mut probe(&lab, "/theirs"), &["client_not_allowed"]);

        // With version 3 on again, a firewall that hides MOUNT leaves version 4 to be probed.
        lab.run(&format!("exportfs -r; {start} -V 3 4; {end_grace}"));
        with_rule(&lab, no_rpcbind, || drop(probe(&lab, "/export").succeeds()));
        let report = probe(&lab, "/export").args(["--nfs-version", "3"]).succeeds();
        assert!(report.contains("vers=3") && !report.contains("nolock"), "{report}");

        let no_lockd = "type filter hook output priority 0; tcp dport != { 111, 2049, 20048 } drop";
        with_rule(&lab, no_lockd, || {
            let report = probe(&lab, "/export").args(["--nfs-version", "3"]).succeeds();
            assert!(report.contains("nolock"), "{report}");
        });
    }

    fn the_mount_command_for_flitfs_has_nolock_only_without_a_lock_service() {
        let lab = Lab::take(Link::ROCE);
        lab.prepare_for_verbs();
        let mount_command = || {
            let probe = "flitfs probe --json --timeout 10 --transport verbs --nfs-version 3 10.77.0.1:/";
            let report: Value = serde_json::from_str(&lab.run(probe)).unwrap();
            report["mount_command"].as_str().unwrap().to_owned()
        };
        let server = Server::start(&lab, User::Root);
        assert!(mount_command().contains("nolock"));
        drop(server);

        let _server = Server::start_announced(&lab, "");
        lab.run(&format!("{}; flock /mnt/file true; umount /mnt", mount_command()));
        let status = lab.flitfs_as(User::Root).args(["status", "--state-dir", "state"]).succeeds();
        assert!(status.contains("name:       lab-guest\n"), "{status}");
    }

    fn the_guests_device_is_probed_and_preferred_if_it_is_an_adapter() {
        let lab = Lab::take(Link::ROCE);
        lab.prepare_for_verbs();
        let url = lab.url("/export");
        let run = |line: &str| lab.run_limited(USUAL_LIMIT_KIB, &format!("flitfs {line} {url}"));
        let report: Value = serde_json::from_str(&run("probe --write --json --timeout 10")).unwrap();
        assert_eq!(not_passed(&report, "verbs"), json!([]), "{report:#}");
        assert_eq!(report["checks"][0]["facts"]["devices"], json!(["rxe0"]));
        assert_eq!(report["mount_note"], Value::Null);
        let log = run("ls -v --rdma-wait 10");
        assert!(log.contains("over tcp") && log.contains("no RDMA adapter"), "{log}");

        lab.with_rxe_as_an_adapter(|| {
            let log = run("ls -v --rdma-wait 10");
            assert!(log.contains("over verbs"), "{log}");
        });
    }

    fn a_missing_rdma_listener_is_reported() {
        let lab = Lab::take(Link::ROCE);
        lab.run("rpc.nfsd 0; rpc.nfsd --grace-time 10 4; echo Y >/proc/fs/nfsd/v4_end_grace || true");
        // A listener on some port that is not customary would look the same.
        assert_causes(&mut probe(&lab, "/export"), &["no_rdma_listener", "wrong_port"]);
        lab.run("echo rdma 20049 >/proc/fs/nfsd/portlist");
        probe(&lab, "/export").succeeds();
    }

    fn a_wrong_port_is_reported_with_the_right_one() {
        let lab = Lab::take(Link::ROCE);
        let failure = assert_causes(probe(&lab, "/export").args(["--rdma-port", "20050"]), &["wrong_port"]);
        assert_eq!(failure["facts"]["port"], 20049);
    }

    fn a_udp_filter_in_either_direction_is_reported() {
        let lab = Lab::take(Link::ROCE);
        for rule in ["hook input priority 0; udp dport 4791 drop", "hook output priority 0; udp dport 4791 drop"] {
            remember_only_this_host(&lab);
            with_rule(&lab, &format!("type filter {rule}"), || {
                assert_causes(&mut probe(&lab, "/export"), &["udp_filtered"]);
            });
        }
    }

    fn an_mtu_mismatch_in_either_direction_is_reported() {
        let lab = Lab::take(Link::ROCE);
        lab.run("ip link set eth0 mtu 1500; head -c 100000 /dev/urandom >/export/file");
        assert_causes(&mut probe(&lab, "/export"), &["mtu_mismatch"]);
        assert_roce_blames_the_mtu(&lab);
        lab.run("ip link set eth0 mtu 9000");

        let rule = "type filter hook input priority 0; udp dport 4791 meta length gt 1500 drop";
        with_rule(&lab, rule, || {
            let failure = assert_causes(&mut probe(&lab, "/export"), &["mtu_mismatch"]);
            assert_eq!(failure["step"], "mtu_from_server");
            assert_roce_blames_the_mtu(&lab);
        });
    }

    fn nat_is_reported() {
        let lab = Lab::take(Link::ROCE);
        remember_only_this_host(&lab);
        lab.on_host("ip address add 10.77.0.9/24 dev tap0");
        with_rule(&lab, "type nat hook postrouting priority 100; snat ip to 10.77.0.9", || {
            assert_causes(&mut probe(&lab, "/export"), &["nat"]);
        });
        lab.on_host("ip address del 10.77.0.9/24 dev tap0");
    }

    fn each_reason_why_nfsd_refuses_a_mount_is_reported() {
        let lab = Lab::take(Link::ROCE);
        lab.run(
            "install -d /theirs /roots
            exportfs -o insecure,fsid=11 10.77.0.64/26:/theirs; exportfs -o secure,fsid=12 10.77.0.1:/roots",
        );
        assert_causes(&mut probe(&lab, "/theirs"), &["client_not_allowed"]);
        assert_causes(&mut probe(&lab, "/roots"), &["unprivileged_port"]);
        let failure = assert_causes(&mut probe(&lab, "/etc"), &["no_such_export"]);
        assert!(failure["facts"]["exports"].as_array().unwrap().contains(&json!("/export")));
    }

    fn iwarp_and_tcp_cross_nat_with_remapped_ports() {
        let mut network = Network::new();
        let client = Network::CLIENT;
        let server = Network::SERVER;
        network.on_server(&format!(
            "ip address add 172.17.0.2/32 dev lo
            nft -f - <<<'table ip docker {{ chain publish {{
                type nat hook prerouting priority -100
                ip daddr {server} tcp dport 32049 dnat to 172.17.0.2:2049
                ip daddr {server} tcp dport 32050 dnat to 172.17.0.2:20049
                ip daddr {server} udp dport 32051 dnat to 172.17.0.2:4791
            }}; }}'"
        ));
        network.serve("container", &format!("--listen 172.17.0.2 --allow {client}"));
        network.serve("host", &format!("--listen {server} --allow {client}"));
        let url = format!("nfs://{server}:32049/container");
        let contents = fs::read(network.dir().join("container/container")).unwrap();

        for options in ["--transport auto", "--rdma-port 32050 --transport iwarp"] {
            let output = network.client(&format!("cat {url} {options}")).output().unwrap();
            assert!(output.stdout == contents, "{options}");
        }
        for (options, reason) in [
            // The usual RDMA ports are the other server's.
            ("--transport iwarp", "the RDMA port belongs to another server"),
            ("--transport roce --rdma-port 32050 --udp-port 32051", "packets are rewritten"),
            ("--transport roce --rdma-port 32050", "connection rejected"),
        ] {
            let error = network.client(&format!("cat {url} {options}")).fails();
            assert!(error.contains(reason), "{error}");
        }

        let probe = format!("probe --json {url} --rdma-port 32050 --udp-port 32051");
        let report: Value = serde_json::from_str(&network.client(&probe).succeeds()).unwrap();
        assert_eq!(report["transports"], json!(["iwarp"]));
        assert_causes(&mut network.client(&format!("{probe} --transport roce")), &["nat"]);
        assert_causes(&mut network.client(&format!("probe --json {url}")), &["other_server"]);
        let wrong = format!("probe --json nfs://{server}/ --transport iwarp --rdma-port 7");
        assert_causes(&mut network.client(&wrong), &["wrong_port"]);
        network.on_server("grep -q 'refused RoCE.*NAT' container.log");
    }

    fn a_secure_flitfs_server_is_used_over_tcp_and_refuses_rdma() {
        let mut network = Network::new();
        let client = Network::CLIENT;
        let server = Network::SERVER;
        network.serve("secure", &format!("--listen {server} --allow {client} --secure"));
        let run = |line: &str| network.client(&format!("{line} nfs://{server}/"));
        assert_eq!(run("ls").succeeds(), "secure\n");
        let error = run("ls --transport roce").fails();
        assert!(error.contains("refuses RDMA to a `secure` export"), "{error}");
        assert_causes(&mut run("probe --json --timeout 10"), &["secure_export"]);
    }

    fn faults_of_a_flitfs_server_are_named() {
        let mut network = Network::new();
        let client = Network::CLIENT;
        let server = Network::SERVER;
        network.serve("tcp", &format!("--listen {server} --allow {client} --transport tcp --port 1"));
        network.serve("closed", &format!("--listen {server} --allow 10.78.0.3 --transport tcp --port 2"));
        let probe = |network: &Network, port| network.client(&format!("probe --json nfs://{server}:{port}/"));
        assert_causes(&mut probe(&network, 1), &["no_rdma_listener", "udp_filtered"]);
        assert_causes(&mut probe(&network, 2), &["client_not_allowed"]);
        assert_causes(&mut probe(&network, 3), &["no_server"]);

        // The two ends agree on smaller packets, which a Linux client would not.
        network.serve("roce", &format!("--listen {server} --allow {client} --transport roce"));
        network.on_client("ip link set eth0 mtu 9000");
        let report: Value = serde_json::from_str(&probe(&network, 2049).succeeds()).unwrap();
        assert_eq!(not_passed(&report, "roce"), json!(["mtu_to_server", "reply_chunk", "read_chunk", "scratch_file"]));
        assert!(report["mount_note"].as_str().unwrap().contains("MTU"));
    }
}

fn passes_every_check(link: Link) {
    let lab = Lab::take(link);
    let run = |command: &mut Command| serde_json::from_str::<Value>(&command.succeeds()).unwrap();
    let report = run(probe(&lab, "/export").arg("--write"));
    assert_eq!(not_passed(&report, link.transport), json!([]), "{report:#}");
    assert_eq!(
        lab.run("ls -A /export; head -c 5000 /dev/urandom >/export/file"),
        ""
    );

    let state = &format!("find /export -printf '%p %s %T@ %C@\n'; {MOUNTS}");
    let before = lab.run(state);
    let report = run(&mut probe(&lab, "/export"));
    assert_eq!(
        not_passed(&report, link.transport),
        json!(["read_chunk", "scratch_file"]),
        "{report:#}"
    );
    assert_eq!(lab.run(state), before);
    let versions = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["step"] == "nfs_versions");
    assert_eq!(versions.unwrap()["summary"], "3, 4.0, 4.1, 4.2");

    let mount = report["mount_command"]
        .as_str()
        .unwrap()
        .strip_prefix("sudo ")
        .unwrap();
    lab.run(&format!(
        "{mount}; cmp /mnt/file /export/file; grep -q vers=4.2.*proto=rdma /proc/mounts; umount /mnt"
    ));
    let before = lab.run(MOUNTS);
    lab.client(User::Ordinary, "ls")
        .arg(lab.url("/export"))
        .succeeds();
    assert_eq!(lab.run(MOUNTS), before);
}

/// A probe of the guest's nfsd over every transport. An emulated guest can be slow.
fn probe(lab: &Lab, path: &str) -> Command {
    let mut command = lab.flitfs_as(User::Ordinary);
    command.args(["probe", "--json", "--timeout", "3", &lab.url(path)]);
    command
}

/// Asserts a probe's verdict: the cause, and then the alternatives. Returns the check that failed.
#[track_caller]
fn assert_causes(probe: &mut Command, causes: &[&str]) -> Value {
    let output = probe.output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let failure = &report["failure"];
    let found = json!([failure["cause"], failure["alternatives"]]);
    assert_eq!(found, json!([causes[0], causes[1..]]), "{report:#}");
    assert_eq!(output.status.code(), Some(1));
    failure.clone()
}

fn not_passed(report: &Value, transport: &str) -> Value {
    let checks = report["checks"].as_array().unwrap().iter();
    let others =
        checks.filter(|check| check["transport"] == transport && check["status"] != "passed");
    others.map(|check| check["step"].clone()).collect()
}

#[track_caller]
fn assert_roce_blames_the_mtu(lab: &Lab) {
    let mut cat = lab.client(User::Ordinary, "cat");
    let error = cat
        .args(["--timeout", "9999", &lab.url("/export/file")])
        .fails();
    assert!(error.contains("check every link's MTU"), "{error}");
}

/// Makes mountd's list hold one mount, by this host. The file is backdated, because mountd notices
/// a change only by the second of its mtime.
fn remember_only_this_host(lab: &Lab) {
    lab.run(
        "cd /var/lib/nfs; echo 10.77.0.1:/export:0x00000001 >rmtab; touch -d '1 hour ago' rmtab",
    );
}

/// Runs `test` with an nftables chain at the host's end of the link.
fn with_rule(lab: &Lab, chain: &str, test: impl FnOnce()) {
    lab.on_host(&format!(
        "nft -f - <<<'table inet fault {{ chain fault {{ {chain}; }}; }}'"
    ));
    test();
    lab.on_host("nft delete table inet fault");
}

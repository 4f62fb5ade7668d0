//! Nothing is lost to `kill -9`, a lossy network or a full disk. The server is unprivileged.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use crate::harness::{
    Checked, Lab, Link, Mount, Mounter, Server, User, host_script, write_pattern,
};

/// What a copy may send between two restarts.
const ALLOWANCE_MIB: usize = 4;

lab_tests! {
    fn a_v3_stream_survives_restarts_over_iwarp() { a_stream_survives_restarts(&Lab::take(Link::IWARP), v3) }
    fn a_v4_stream_survives_restarts_over_iwarp() { a_stream_survives_restarts(&Lab::take(Link::IWARP), v4) }
    fn a_v3_stream_survives_restarts_over_roce() { a_stream_survives_restarts(&Lab::take(Link::ROCE), v3) }
    fn a_v4_stream_survives_restarts_over_roce() { a_stream_survives_restarts(&Lab::take(Link::ROCE), v4) }

    fn a_v3_stream_survives_restarts_and_loss() { with_loss(Link::ROCE, |lab| a_stream_survives_restarts(lab, v3)) }
    fn a_v4_stream_survives_restarts_and_loss() { with_loss(Link::ROCE, |lab| a_stream_survives_restarts(lab, v4)) }

    fn copies_survive_restarts_over_iwarp() { copies_survive_restarts(&Lab::take(Link::IWARP)) }
    fn copies_survive_restarts_over_roce() { copies_survive_restarts(&Lab::take(Link::ROCE)) }
    fn copies_survive_restarts_over_tcp() { copies_survive_restarts(&Lab::take(Link::TCP)) }
    fn copies_survive_restarts_and_loss() { with_loss(Link::ROCE, copies_survive_restarts) }

    /// The guest's kernel reports such a failure to neither `syncfs` nor a later `fsync`.
    fn a_failed_journal_fails_every_call_of_a_common_flush() {
        let lab = Lab::take(Link::TCP);
        lab.prepare_for_verbs();
        assert_eq!(lab.run(include_str!("scripts/failed-journal.sh")), "0 succeeded\n");
    }

    /// The state directory is on the same disk.
    fn a_full_disk_is_reported_and_the_server_goes_on() {
        let lab = Lab::take(Link::ROCE);
        let _disk = SmallDisk::new(&lab);
        let mut server = Server::start_with(&lab, User::Ordinary, "--allow 10.77.0.1");
        host_script(&server.export(), "echo old >kept");
        let overflow = r#"error=$(dd if=/dev/zero of=large bs=1M count=20 conv=fsync 2>&1) && false
            [[ $error == *'No space left on device'* ]] || { echo "$error"; false; }"#;
        let recover = r#"same "$(<kept)" old; rm large; head -c 2M /dev/urandom | tee /tmp/new >new; sync new"#;
        for mount in [v3, v4] {
            mount(&server).run(User::Ordinary, overflow);
            // Not a block is left for a server that starts, or for a client that it has not met.
            host_script(&server.export(), "cat /dev/zero >>large || true");
            server.restart(|| ());
            let mount = mount(&server);
            mount.run(User::Ordinary, recover);
            mount.remount();
            mount.run(User::Ordinary, "cmp new /tmp/new; rm new /tmp/new");
        }

        write_pattern(&lab.scratch().join("large"), 20 << 20);
        let error = lab.client(User::Ordinary, "cp").args(["large", &server.url("/")]).fails();
        assert!(error.to_lowercase().contains("no space left"), "{error}");
        assert_eq!(lab.client(User::Ordinary, "ls").arg(server.url("/")).succeeds(), "kept\n");
    }
}

fn v3<'a>(server: &Server<'a>) -> Mount<'a> {
    server.mount("")
}

fn v4<'a>(server: &Server<'a>) -> Mount<'a> {
    server.mount_with("vers=4.2")
}

fn restarts() -> usize {
    env::var("LAB_RESTARTS").map_or(2, |count| count.parse().expect("LAB_RESTARTS is a number"))
}

fn a_stream_survives_restarts(lab: &Lab, mount: Mounter) {
    let mut server = Server::start(lab, User::Ordinary);
    let export = server.export();
    let mount = mount(&server);
    mount.run_with_pause(User::Ordinary, script!("write-stream"), || {
        let await_growth = || host_script(&export, "await_growth directory/stream");
        for _ in 0..restarts() {
            await_growth();
            server.restart(|| ());
        }
        await_growth();
    });

    let written = fs::read_to_string(lab.share().join("sum")).unwrap();
    let sum = "md5sum <directory/stream";
    assert_eq!(host_script(&export, sum), written);
    mount.remount();
    assert_eq!(mount.run(User::Ordinary, sum), written);
}

/// `flitfs cp` takes a file up and down, over loopback.
fn copies_survive_restarts(lab: &Lab) {
    let mut server = Server::start_with(lab, User::Ordinary, "--allow 10.77.0.1");
    let size = ((restarts() + 1) * ALLOWANCE_MIB) << 20;
    write_pattern(&lab.scratch().join("original"), size + 3);
    let url = server.url("/copy");
    for version in ["3", "4.2"] {
        for ends in [["original", &url], [&url, "back"]] {
            let mut copy = lab.client(User::Ordinary, "cp");
            copy.args(["--nfs-version", version]).args(ends);
            restart_during(lab, &mut server, &mut copy);
        }
        let compare =
            "cmp original export/copy; cmp original back; rm export/copy back; ls -A export";
        assert_eq!(host_script(lab.scratch(), compare), "");
    }
}

/// A quota holds the copy up until each restart, so that none comes too late on any machine.
fn restart_during(lab: &Lab, server: &mut Server<'_>, copy: &mut Command) {
    lab.on_host(&format!(
        "nft -f - <<<'table inet pace {{
            quota allowance {{ over {ALLOWANCE_MIB} mbytes; }}
            chain pace {{ type filter hook input priority 0; iif lo quota name allowance drop; }}
        }}'"
    ));
    let await_quota = format!(
        "is_used() {{ [[ $(nft list quotas) == *'used {ALLOWANCE_MIB} mbytes'* ]]; }}; await is_used"
    );
    thread::scope(|scope| {
        scope.spawn(|| copy.succeeds());
        for _ in 0..restarts() {
            lab.on_host(&await_quota);
            server.restart(|| lab.on_host("nft reset quotas"));
        }
        lab.on_host("nft delete table inet pace");
    });
}

fn with_loss(link: Link, test: impl FnOnce(&Lab)) {
    let lab = Lab::take(link);
    lab.on_host(script!("lose-packets"));
    test(&lab);
    lab.on_host(
        "[[ $(nft list counters) =~ packets\\ [1-9][0-9]+ ]]
        nft delete table netdev loss; ip link del detour; ethtool -K lo tso on tx-udp-segmentation on",
    );
}

/// 16 MiB of ext4 that hold a server's export and state directory.
struct SmallDisk {
    scratch: PathBuf,
}

impl SmallDisk {
    fn new(lab: &Lab) -> Self {
        let scratch = lab.scratch().to_owned();
        host_script(
            &scratch,
            "truncate -s 16M image; mkfs.ext4 -q -m 0 image; mount --mkdir -o loop image disk
            for name in export state; do
                install -d -o 1000 -g 1000 -m 700 disk/$name; mount --mkdir --bind disk/$name $name
            done",
        );
        Self { scratch }
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        host_script(&self.scratch, "umount --lazy export state disk");
    }
}

//! NFSv3 locks, with Linux as the client.

use std::{fs, thread};

use flitfs_test_support::{KillOnDrop, wait_until};

use crate::harness::Step::Client;
use crate::harness::{Case, Lab, Link, Mount, Server, User, host_script};

lab_tests! {
    fn a_plain_mount_that_falls_back_to_nfsv3_can_lock_as_with_nfsd() {
        let printed = Case {
            exports: "/srv/export/data *(rw,no_subtree_check,no_root_squash,fsid=1)\n\
                      /srv/export *(ro,no_subtree_check,fsid=0)",
            prepare: "mkdir -p /srv/export/data /srv/disk; mount --bind /srv/disk /srv/export/data
                touch /srv/disk/f",
            steps: &[Client(
                "within defaults /srv/export/data 'grep -o \" /mnt nfs .*,vers=[0-9.]*\" /proc/mounts |
                  grep -o vers=.*; flock f echo locked'",
            )],
            ..Case::default()
        }
        .matches_nfsd();
        assert!(printed.ends_with(": vers=3 locked (exit 0)\n"), "{printed}");
    }

    fn locks_conflict_wait_and_need_permission_as_with_nfsd() {
        let client = format!("{}\n{}", script!("lock-byte"), script!("nlm-conflicts"));
        let printed = Case {
            exports: "/srv/rw *(rw,no_subtree_check,fsid=7)\n/srv/ro *(ro,no_subtree_check,fsid=8)",
            prepare: "mkdir /srv/{rw,ro}; touch /srv/{rw,ro}/{f,readable}; chmod 666 /srv/*/f",
            steps: &[Client(&client)],
            ..Case::default()
        }
        .matches_nfsd();
        assert_eq!(printed.matches("w 5 held w 6 free gave up granted").count(), 2, "{printed}");
    }

    fn a_lock_is_reclaimed_by_a_mount_on_roce() {
        let lab = Lab::take(Link::ROCE);
        let mut server = Server::start_announced(&lab, "--lease-seconds 15");
        let export = server.export();
        let mount = server.mount_with(LOCKING);
        let script = "exec 3<>file; flock 3; pause_calling; echo written >&3; sync file";
        mount.run_with_pause(User::Ordinary, script, || {
            host_script(&export, IS_LOCKED);
            server.restart(|| _ = host_script(&export, &format!("if {IS_LOCKED}; then false; fi")));
            wait_until(|| server.log().contains(GRACE_IS_OVER));
            host_script(&export, IS_LOCKED);
        });
        mount.run(User::Ordinary, "flock -n file grep -q written file");
        let dmesg = lab.run("dmesg");
        assert!(!dmesg.contains("reclaim"), "{dmesg}");
    }

    fn over_ipv6_a_waiter_is_called_back_and_its_lock_is_reclaimed_and_freed_by_a_reboot() {
        let lab = Lab::take(Link::TCP_IPV6);
        let mut server = Server::start_announced(&lab, "--lease-seconds 15");
        let export = server.export();
        let mount = server.mount_with("vers=3");
        // Linux would ask again after 30 s, so only GRANTED can end this wait in time.
        let script = "mount --mkdir -t nfs -o vers=4.2 [fd77::1]:/ /v4; exec 3<>file 4<>/v4/file
            flock 4; (sleep 2; flock --unlock 4) & flock --timeout 20 3
            wait; exec 4>&-; umount /v4; pause";
        mount.run_with_pause(User::Root, script, || {
            server.restart(|| {});
            wait_until(|| server.log().contains(GRACE_IS_OVER));
            host_script(&export, IS_LOCKED);
        });
        lock_and_reboot(&lab, &server, &mount, || {});
    }

    fn processes_that_are_killed_while_they_lock_leave_no_lock_behind() {
        let lab = Lab::take(Link::TCP);
        let server = Server::start_announced(&lab, "");
        let mount = server.mount_with(LOCKING);
        mount.run(User::Ordinary, script!("killed-lockers"));
        mount.run(User::Ordinary, "flock --timeout 20 file true");
    }

    fn a_client_that_reboots_loses_its_lock() {
        let lab = Lab::take(Link::TCP);
        let server = Server::start_announced(&lab, "");
        lock_and_reboot(&lab, &server, &server.mount_with(LOCKING), || {});
    }

    fn beside_statd_a_client_that_reboots_loses_its_lock_and_only_clients_are_notified() {
        let lab = Lab::take(Link::TCP);
        let daemon = |line: &str| KillOnDrop::spawn(&mut lab.on_own_machine(line));
        let _rpcbind = daemon("rpcbind -f");
        wait_until(|| lab.scratch().join("run/rpcbind.sock").exists());
        let mut server = Server::start_announced(&lab, "--lease-seconds 5");
        let mount = server.mount_with(LOCKING);
        // statd does not start if it takes the server's status monitor for another statd.
        let statd = daemon("rpc.statd --foreground --no-notify");
        let monitored = lab.scratch().join("nfs/sm").join(lab.guest_address());
        lock_and_reboot(&lab, &server, &mount, || wait_until(|| monitored.exists()));
        wait_until(|| !monitored.exists());

        // sm-notify would advance this machine's own state, for all the servers that it has mounted.
        let own_state = || fs::read(lab.scratch().join("nfs/state")).unwrap();
        let (export, before) = (server.export(), own_state());
        mount.run_with_pause(User::Root, "exec 3<>file; flock 3; pause", || {
            server.restart(|| {});
            host_script(&export, &format!("is_locked() {{ {IS_LOCKED}; }}; await is_locked"));
        });
        assert_eq!(own_state(), before);

        // Once statd has stopped, the server gets the clients' notices itself again.
        lab.on_host(&format!(
            "kill {}
            is_ours() {{ [[ $(rpcinfo -p {}) =~ 100024\\ +1\\ +udp\\ +2049 ]]; }}
            await is_ours",
            statd.id(),
            lab.host_address()
        ));
        lock_and_reboot(&lab, &server, &mount, || {});
    }

    fn sqlite_writers_of_every_version_and_on_the_host_lose_no_row_through_a_kill() {
        let lab = Lab::take(Link::TCP);
        let mut server = Server::start_announced(&lab, "--lease-seconds 15");
        let export = server.export();
        let mount = server.mount_with(LOCKING);
        let source = format!("{}:/", lab.host_address());
        lab.run(&format!("for v in 4.0 4.2; do mount --mkdir -t nfs -o vers=$v {source} /v$v; done"));
        mount.run(User::Ordinary, "sqlite3 db 'CREATE TABLE rows (writer, number, filler)'");
        let writers = format!("{}\n{}", script!("sqlite"), script!("sqlite-writers"));
        let rounds = || {
            let count = |name| fs::read(lab.share().join(name)).map_or(0, |lines| lines.len());
            ["rounds-mnt", "rounds-v4.0", "rounds-v4.2"].map(count)
        };
        let on_host = format!("{}\ntransactions host 1 | {SQLITE}; sleep 0.2", script!("sqlite"));
        let mut host_rows = 0;
        let mut write_beside_all = || {
            let before = rounds();
            wait_until(|| {
                host_script(&export, &on_host);
                host_rows += 1;
                rounds().iter().zip(before).all(|(&now, before)| now > before + 1)
            });
        };
        mount.run_with_pause(User::Ordinary, &format!("sqlite='{SQLITE}'\n{writers}"), || {
            write_beside_all();
            // The server's locks end with it, and nothing makes a local process wait until they
            // have been reclaimed. So the host's writer rests, as it would have to with nfsd.
            server.restart(|| {});
            wait_until(|| server.log().contains(GRACE_IS_OVER));
            write_beside_all();
        });
        lab.run("umount /v4.0 /v4.2");

        let rows = host_rows + 3 * rounds().iter().sum::<usize>();
        let check = "sqlite3 db 'PRAGMA integrity_check;
            SELECT count(*), count(DISTINCT number), count(DISTINCT writer) FROM rows'";
        let expected = format!("ok\n{rows}|{rows}|4\n");
        assert_eq!(host_script(&export, check), expected);
        assert_eq!(mount.run(User::Ordinary, check), expected);
    }
}

/// Takes a lock, calls `meanwhile`, and then has the guest's NSM do as after a reboot.
fn lock_and_reboot(lab: &Lab, server: &Server, mount: &Mount, meanwhile: impl FnOnce()) {
    let export = server.export();
    let script = r#"exec 3<>file; flock 3; pause
        statd=$(cat /run/rpc.statd.pid)
        kill "$statd"
        await test ! -e /proc/"$statd"/fd/0
        sm-notify -f 3>&-
        rpc.statd --no-notify 3>&-
        await test -e /share/freed; rm /share/freed"#;
    thread::scope(|scope| {
        mount.run_with_pause(User::Root, script, || {
            host_script(&export, IS_LOCKED);
            meanwhile();
            let freed = lab.share().join("freed");
            let script = format!("is_free() {{ ! {IS_LOCKED}; }}; await is_free; touch {freed:?}");
            scope.spawn(move || host_script(&export, &script));
        });
    });
    assert!(server.log().contains("has restarted, and loses its locks"));
    // The guest's lockd forgets that its statd was monitoring the server.
    mount.remount();
}

const LOCKING: &str = "vers=3,mountproto=tcp";
const IS_LOCKED: &str = r#"grep -q "OFDLCK.* WRITE .*:$(stat -c %i file) 0 EOF" /proc/locks"#;
const GRACE_IS_OVER: &str = "the grace period is over";
/// The journal is not removed, because a REMOVE that is sent again after a restart fails.
const SQLITE: &str =
    r#"sqlite3 -bail -cmd ".timeout 300000" -cmd PRAGMA\ journal_mode=TRUNCATE db"#;

//! The locks of a Linux NFSv4 client hold against local processes, and across an outage or a
//! restart.

use std::{fs, thread};

use crate::harness::{Case, Lab, Link, Server, Step, User, host_script};

const GUEST_ROWS_EACH: usize = 20;

lab_tests! {
    fn sqlite_writers_on_both_sides_lose_no_row() {
        let lab = Lab::take(Link::ROCE);
        let server = Server::start(&lab, User::Ordinary);
        let export = server.export();
        let mount = server.mount_with("");
        mount.run(User::Ordinary, "sqlite3 db 'CREATE TABLE rows (writer, number, filler)'");
        let transactions = script!("sqlite");
        let in_guest = format!(
            "{transactions}
            transactions guest {GUEST_ROWS_EACH} | sqlite3 -bail db &
            transactions guest {GUEST_ROWS_EACH} | sqlite3 -bail db
            wait $!"
        );
        let on_host = format!("{transactions}\ntransactions host 3 | sqlite3 -bail db; sleep 0.1");
        let mut host_rows = 0;
        thread::scope(|scope| {
            let guest = scope.spawn(|| mount.run(User::Ordinary, &in_guest));
            while !guest.is_finished() {
                host_script(&export, &on_host);
                host_rows += 3;
            }
        });

        let check = "sqlite3 db 'PRAGMA integrity_check;
            SELECT count(*), count(DISTINCT number) FROM rows;
            SELECT max(number) - min(number) >= count(*) FROM rows WHERE writer GLOB \"g*\"'";
        let rows = host_rows + 2 * GUEST_ROWS_EACH;
        // The last line says that the host wrote between the guest's first row and its last.
        let expected = format!("ok\n{rows}|{rows}\n1\n");
        assert_eq!(host_script(&export, check), expected);
        assert_eq!(mount.run(User::Ordinary, check), expected);
    }

    fn a_transaction_outlasts_an_outage_longer_than_the_lease_as_with_nfsd() {
        let steps = format!(
            "{}
            restart_nfsd 10
            within vers=4.2 /srv/a '{{
              echo \"CREATE TABLE t (n); BEGIN EXCLUSIVE; INSERT INTO t VALUES (1);\"
              echo .shell touch begun
              until [[ -e /mnt/begun ]]; do sleep 0.1; done
              outage
              echo \"INSERT INTO t VALUES (2); COMMIT; SELECT sum(n) FROM t;\"
            }} | sqlite3 -bail db'
            restart_nfsd 90",
            script!("outage")
        );
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check,fsid=7)",
            prepare: "mkdir -m 777 /srv/a",
            options: "--lease-seconds 10",
            steps: &[Step::Client(&steps)],
        }
        .matches_nfsd();
        assert!(printed.ends_with(": 3 (exit 0)\n"), "{printed}");
    }

    fn a_lock_is_reclaimed_over_roce() { a_lock_is_reclaimed(Link::ROCE) }
    fn a_lock_is_reclaimed_over_tcp() { a_lock_is_reclaimed(Link::TCP) }
}

fn a_lock_is_reclaimed(link: Link) {
    let lab = Lab::take(link);
    let mut server = Server::start(&lab, User::Ordinary);
    let export = server.export();
    let mount = server.mount_with("");
    let is_locked = r#"grep -q "OFDLCK.* WRITE .*:$(stat -c %i file) 0 EOF" /proc/locks"#;
    let writes_under_lock = format!("await_growth file; {is_locked}");
    mount.run_with_pause(User::Ordinary, script!("write-locked"), || {
        host_script(&export, &writes_under_lock);
        server.restart(|| _ = host_script(&export, &format!("if {is_locked}; then false; fi")));
        host_script(&export, &writes_under_lock);
    });

    let blocks = fs::read_to_string(lab.share().join("blocks")).unwrap();
    let blocks = 0..blocks.parse().unwrap();
    let expected: String = blocks
        .map(|n: u32| format!("{n:07}\n").repeat(4096))
        .collect();
    assert!(fs::read_to_string(export.join("file")).unwrap() == expected);
    let dmesg = lab.run("dmesg");
    assert!(!dmesg.contains("lost"), "{dmesg}");
}

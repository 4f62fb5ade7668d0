//! The client over NFSv4.1 and 4.2, against Linux nfsd.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use flitfs_client::mount::Stability;
use flitfs_client::{Access, Cause, Client, LockKind, Options, Transport, Url};
use flitfs_test_support::until;

use crate::harness::{
    Checked, Lab, Link, PROJECT, USUAL_LIMIT_KIB, User, give_to_user, host_script, write_pattern,
};

/// Fails unless nfsd has no client left.
const NO_CLIENTS: &str = "same \"$(ls /proc/fs/nfsd/clients)\" ''";

lab_tests! {
    fn trees_are_copied_over_roce() { trees_are_copied(Link::ROCE) }
    fn trees_are_copied_over_iwarp() { trees_are_copied(Link::IWARP) }
    fn trees_are_copied_over_tcp() { trees_are_copied(Link::TCP) }

    fn trees_are_copied_over_verbs() {
        let lab = take(Link::ROCE);
        lab.prepare_for_verbs();
        let url = lab.url("/export");
        let describe = script!("describe-tree");
        lab.run_limited(USUAL_LIMIT_KIB, &format!(
            "mkdir tree; seq 300000 >tree/long; echo short >tree/short; ln -s short tree/link
            describe() {{ (cd $1\n{describe}) }}
            for version in 4.1 4.2; do
              flitfs cp --transport verbs --nfs-version $version -r tree {url}/$version
              flitfs cp --transport verbs --nfs-version $version -r {url}/$version $version
              same \"$(describe tree)\" \"$(describe /export/$version)\"
              same \"$(describe tree)\" \"$(describe $version)\"
            done"
        ));
        lab.run(NO_CLIENTS);
    }

    fn holes_are_kept_and_the_server_copies_by_itself() {
        let lab = take(Link::ROCE);
        let sparse = fs::File::create(lab.scratch().join("sparse")).unwrap();
        sparse.set_len(1 << 40).unwrap();
        let offsets = [1 << 20, 1 << 35];
        offsets.iter().for_each(|&at| sparse.write_all_at(b"data", at).unwrap());
        let [up, twin] = ["/export/up", "/export/twin"].map(|path| lab.url(path));
        run(&lab, "cp", &["sparse", &up]);
        let log = run(&lab, "cp", &[&up, &twin]);
        assert!(log.contains("bytes itself") && !log.contains("does not copy"), "{log}");
        run(&lab, "cp", &[&twin, "back"]);

        lab.run("(($(du -kc /export/{up,twin} | tail -1 | cut -f1) < 1024))");
        let back = fs::File::open(lab.scratch().join("back")).unwrap();
        let metadata = back.metadata().unwrap();
        assert!(metadata.len() == 1 << 40 && metadata.blocks() < 1024, "{metadata:?}");
        for at in offsets {
            let mut found = [1; 6];
            back.read_exact_at(&mut found, at - 1).unwrap();
            assert_eq!(&found, b"\0data\0");
        }
    }

    fn a_url_means_one_file_whichever_version_is_taken() {
        let lab = take(Link::ROCE);
        lab.run("echo outer >/export/file; mkdir -p /top/export; echo inner >/top/export/file");
        let url = lab.url("/export/file");
        assert!(run(&lab, "cat", &[&url]).contains("using NFS version 4.2"));
        let error = lab.client(User::Root, "rm").args(["-r", "--nfs-version", "4.2", &lab.url("/export")]).fails();
        assert!(error.contains("top of the export"), "{error}");

        // In version 4's tree, /export is now /top/export.
        lab.run("exportfs -o rw,insecure,fsid=0 '*:/top'; exportfs -f");
        let cat = |arguments: &[&str]| lab.client(User::Ordinary, "cat").args(arguments).succeeds();
        assert_eq!(cat(&[&url]), "outer\n");
        assert_eq!(cat(&[&lab.url("/top/export/file")]), "inner\n");
        assert_eq!(cat(&["--nfs-version", "4.2", &url]), "inner\n");
        let report = lab.client(User::Ordinary, "probe").args(["--timeout", "10", &url]).succeeds();
        assert!(report.contains("vers=3,"), "{report}");
        lab.run(&format!("exportfs -u '*:/top'; exportfs -f; {NO_CLIENTS}"));
    }

    fn an_open_file_is_cut_and_an_inner_export_is_told_apart() {
        with_library(Link::ROCE, async |client| {
            guest("mkdir /export/{inner,empty}; exportfs -o rw,insecure,fsid=22 '*:/export/inner'").await;
            let url = Url::parse(env::var("LAB_URL").unwrap()).unwrap();
            let outer = client.connect_also(&url).await.unwrap();
            guest("exportfs -u '*:/export/inner'").await;
            let paths = ["/export/file", "/export/innermost", "/export/inner/file", "/other"];
            assert_eq!(paths.map(|path| outer.covers(path)), [true, true, false, false]);

            let file = client.create_new("/export/file", 0o644).await.unwrap();
            file.write_at(0, "contents").await.unwrap();
            file.set_len(3).await.unwrap();
            file.set_modified(std::time::UNIX_EPOCH + Duration::from_secs(7)).await.unwrap();
            client.remove_dir("/export/empty").await.unwrap();
            guest("same \"$(stat -c '%s %Y' /export/file)\" '3 7'; [[ ! -e /export/empty ]]").await;
        });
    }

    fn owners_that_come_as_names_are_understood() {
        let lab = take(Link::TCP);
        let switch = "/sys/module/nfsd/parameters/nfs4_disable_idmapping";
        lab.run(&format!(
            "touch /export/file; chown daemon:bin /export/file
            rpc.idmapd -S -p /run/rpc_pipefs; echo N >{switch}"
        ));
        let shown = lab.client(User::Ordinary, "stat").arg(lab.url("/export/file")).succeeds();
        lab.run(&format!("echo Y >{switch}; kill $(pidof rpc.idmapd)"));
        assert!(shown.contains("uid:      1\ngid:      2\n"), "{shown}");
    }

    fn an_interrupted_command_leaves_no_state() {
        let lab = take(Link::ROCE);
        lab.run("truncate -s 1G /export/file");
        let mut cat = lab.flitfs_as(User::Ordinary);
        cat.args(["cat", "--transport", "roce", &lab.url("/export/file")]);
        let mut cat = cat.stdout(Stdio::piped()).spawn().unwrap();
        cat.stdout.as_mut().unwrap().read_exact(&mut vec![0; 2 << 20]).unwrap();
        lab.run("grep -q 'type: open' /proc/fs/nfsd/clients/*/states");
        Command::new("kill").args(["-INT", &cat.id().to_string()]).succeeds();
        assert!(!cat.wait().unwrap().success());
        lab.run(NO_CLIENTS);
    }

    fn a_copy_survives_a_restart_of_nfsd() {
        let lab = take(Link::ROCE);
        write_pattern(&lab.scratch().join("file"), 64 << 20);
        // At most 16 MiB are in flight, so by 17 MiB some write has been answered.
        let restart = format!("await test_size; {}", script!("restart-nfsd"));
        let restart = format!("test_size() {{ [[ $(find /export -size +17M) ]]; }}; {restart}");
        let log = thread::scope(|scope| {
            scope.spawn(|| lab.run(&restart));
            run(&lab, "cp", &["file", &lab.url("/export/file")])
        });
        assert!(log.contains("the server has restarted") && log.contains("bytes again"), "{log}");
        let sum = "md5sum <file";
        assert_eq!(lab.run(&format!("cd /export; {sum}")), host_script(lab.scratch(), sum));
        lab.run(NO_CLIENTS);
    }

    fn several_connections_share_a_session_through_a_restart_of_nfsd() {
        let lab = take(Link::ROCE);
        write_pattern(&lab.scratch().join("file"), 40 << 20);
        let restart = format!("await test_size; {}", script!("restart-nfsd"));
        let restart = format!("test_size() {{ [[ $(find /export -size +17M) ]]; }}; {restart}");
        let url = lab.url("/export/file");
        let log = thread::scope(|scope| {
            scope.spawn(|| lab.run(&restart));
            run(&lab, "cp", &["--connections", "4", "file", &url])
        });
        assert!(log.contains("using 4 connections") && log.contains("has restarted"), "{log}");
        run(&lab, "cp", &["--connections", "4", "--nfs-version", "3", &url, "back"]);
        host_script(lab.scratch(), "cmp file back");
        lab.run(NO_CLIENTS);
    }

    fn nfsd_recalls_a_delegation_from_one_connection() {
        with_connections(Link::ROCE, 1, delegations_are_recalled);
    }

    fn nfsd_recalls_a_delegation_from_several_connections() {
        with_connections(Link::TCP, 3, async |client| {
            let privileged = "ss -Htn state established sport = 2049 and dport lt 1024";
            guest(&format!("await eval '(($({privileged} | wc -l) == 3))'")).await;
            guest("same \"$(ls /proc/fs/nfsd/clients | wc -l)\" 1").await;
            delegations_are_recalled(client).await;
        });
    }

    fn a_sync_that_filled_the_disk_is_resumed() {
        let lab = take(Link::TCP);
        write_pattern(&lab.scratch().join("file"), 14 << 20);
        lab.run("mkdir -p /small; mount -t tmpfs -o size=10M small /small; exportfs -o rw,insecure,no_root_squash,fsid=21 '*:/small'");
        let arguments = ["file", &lab.url("/small")];
        let error = lab.client(User::Ordinary, "sync").args(arguments).fails();
        assert!(error.contains("space"), "{error}");
        let partial = lab.run("mount -o remount,size=20M /small; echo -n /small/.flitfs-*");
        let log = run(&lab, "sync", &arguments);
        assert!(log.contains("copied 1 file, 6.00 MiB"), "{log}");
        let sum = "md5sum <file";
        let original = host_script(lab.scratch(), sum);
        let copy = || lab.run(&format!("cd /small; same \"$(ls -A)\" file; {sum}"));
        assert_eq!(copy(), original);
        let log = run(&lab, "sync", &arguments);
        assert!(log.contains("copied 0 files"), "{log}");

        // Not even root trusts a partial file that another user has made.
        lab.run(&format!("rm /small/file; truncate -s 8M {partial}; chown daemon {partial}; mount -o remount,size=40M /small"));
        lab.client(User::Root, "sync").args(arguments).succeeds();
        assert_eq!(copy(), original);
        lab.run("exportfs -u '*:/small'; exportfs -f; umount -l /small");
    }

    fn locks_hold_against_a_process_in_the_guest() {
        with_library(Link::ROCE, async |client| {
            let file = client.create_new("/export/file", 0o644).await.unwrap();
            file.lock(10..20, LockKind::Exclusive).await.unwrap();
            file.lock(30.., LockKind::Shared).await.unwrap();
            file.unlock(12..14).await.unwrap();
            let expected = "w 9 free\nr 10 held\nw 12 free\nr 19 held\nw 20 free\nr 30 free\nw 99999 held\n";
            assert_eq!(try_in_guest(expected).await, expected);

            guest(script!("restart-nfsd")).await;
            file.write_at(0, "after the restart").await.unwrap();
            assert_eq!(try_in_guest(expected).await, expected);
            file.unlock(..).await.unwrap();

            let hold = format!("{}\nhold_byte /export/file w 5", script!("lock-byte"));
            guest(&hold).await;
            assert!(!file.try_lock(..6, LockKind::Shared).await.unwrap());
            assert!(file.try_lock(..5, LockKind::Shared).await.unwrap());
            let (locked, _) = tokio::join!(file.lock(.., LockKind::Exclusive), guest("rm /run/held"));
            locked.unwrap();

            guest("echo expire | tee /proc/fs/nfsd/clients/*/ctl").await;
            let lost = file.write_at(0, "unprotected").await.unwrap_err();
            assert!(matches!(lost.cause(), Cause::LockLost), "{lost}");
            assert_eq!(guest("cat /export/file").await, "after the restart");
        });
    }

    fn a_callback_in_a_transfer_leaves_the_credits_alone_over_roce() {
        with_library(Link::ROCE, a_callback_in_a_transfer);
    }

    fn a_callback_in_a_transfer_leaves_the_credits_alone_over_iwarp() {
        with_library(Link::IWARP, a_callback_in_a_transfer);
    }
}

/// A guest whose nfsd has no client left from another test.
fn take(link: Link) -> Lab {
    let lab = Lab::take(link);
    lab.run(
        "shopt -s nullglob; for client in /proc/fs/nfsd/clients/*; do echo expire >$client/ctl; done",
    );
    lab
}

/// Runs a client command, and returns its log.
#[track_caller]
fn run(lab: &Lab, subcommand: &str, arguments: &[&str]) -> String {
    let mut command = lab.client(User::Ordinary, subcommand);
    let output = command.arg("-v").args(arguments).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{log}");
    log
}

fn trees_are_copied(link: Link) {
    let lab = take(link);
    let tree = lab.scratch().join("tree");
    for size in [0, 1, 4095, 8194, 131_073, 500_001, (2 << 20) + 3] {
        write_pattern(&tree.join(format!("a/b/c/{size}")), size);
    }
    host_script(
        &tree,
        "ln -s $(printf 'long/%.0s' {1..800})x link; mkdir many; cd many; seq -f %0200g 200 | xargs touch",
    );
    give_to_user(&tree);
    let describe = script!("describe-tree");
    let original = host_script(&tree, describe);
    for version in ["4.1", "4.2"] {
        let url = lab.url(&format!("/export/{version}"));
        run(&lab, "cp", &["--nfs-version", version, "-r", "tree", &url]);
        let in_guest = lab.run(&format!("cd /export/{version}\n{describe}"));
        assert_eq!(in_guest, original);
        run(&lab, "cp", &["--nfs-version", version, "-r", &url, version]);
        assert_eq!(
            host_script(&lab.scratch().join(version), describe),
            original
        );
    }
    run(&lab, "rm", &["-r", &lab.url("/export/4.1/a")]);
    lab.run(&format!("[[ ! -e /export/4.1/a ]]; {NO_CLIENTS}"));
}

async fn delegations_are_recalled(client: &Client) {
    guest("cd /export; for name in recalled returned closed; do echo contents >$name; done").await;
    let mount = client.mount();
    let delegated = async |name: &str| {
        let node = mount.lookup(mount.root(), name.as_ref()).await.unwrap();
        let file = mount.open_unchecked(node.handle);
        let mut delegation = None;
        // nfsd grants none until it has tried the backchannel.
        until(async || {
            delegation = file.open_now(Access::Read, true).await.unwrap().delegation;
            delegation.is_some()
        })
        .await;
        (file, delegation.unwrap())
    };
    let count = "same \"$(cat /proc/fs/nfsd/clients/*/states | grep -c 'type: deleg')\"";
    let (file, recalled) = delegated("recalled").await;
    let (_file, returned) = delegated("returned").await;
    let (_file, closed) = delegated("closed").await;
    guest(&format!("{count} 3")).await;
    assert!(recalled.is_held());

    // Unless the client returns the delegation, the write waits for a whole lease.
    guest(&format!("echo new >/export/recalled; {count} 2")).await;
    assert!(!recalled.is_held() && returned.is_held());
    assert_eq!(file.read(0, 9).await.unwrap(), "new\n");
    returned.give_back().await;
    guest(&format!("{count} 1")).await;
    assert!(closed.is_held());
    ranges_are_changed(client, "/export").await;
    client.close().await;
}

/// Copies, allocates and deallocates ranges of a new file in `dir`.
pub(crate) async fn ranges_are_changed(client: &Client, dir: &str) {
    let source = client
        .create_new(format!("{dir}/source"), 0o644)
        .await
        .unwrap();
    source.write_at(0, "0123456789").await.unwrap();
    let file = client
        .mount()
        .open_unchecked(source.as_open_file().handle());
    assert_eq!(
        file.open_now(Access::Read, true)
            .await
            .unwrap()
            .metadata
            .size,
        10
    );

    let target = client
        .create_new(format!("{dir}/target"), 0o644)
        .await
        .unwrap();
    let target = target.as_open_file();
    // A server may decline to copy.
    if target.copy_range(&file, 2..6, 1).await.unwrap() == 0 {
        target
            .write(1, "2345".into(), Stability::Unstable)
            .await
            .unwrap();
    }
    target.commit().await.unwrap();
    target.allocate(0..7).await.unwrap();
    target.deallocate(2..4).await.unwrap();
    assert_eq!(target.read(0, 99).await.unwrap(), "\x002\0\x005\0\0");
}

/// nfsd asks for 2 credits in its callbacks, and grants 64 in its replies.
async fn a_callback_in_a_transfer(client: &Client) {
    guest(&format!(
        "truncate -s 1T /export/file; {}\nhold_byte /export/file w 0
        cd /sys/kernel; mountpoint -q tracing || mount -t tracefs tracefs tracing
        : >tracing/trace; echo 1 >tracing/events/nfsd/nfsd_cb_notify_lock_done/enable",
        script!("lock-byte")
    ))
    .await;
    let file = client.open("/export/file").await.unwrap();
    assert_eq!(client.credits(), 64);

    let transfer = async {
        let mut chunks = file.chunks().await.unwrap();
        while let Some(chunk) = chunks.next().await {
            assert!(chunk.unwrap().iter().all(|&byte| byte == 0));
        }
    };
    let watch = async {
        loop {
            assert_eq!(client.credits(), 64);
            tokio::task::yield_now().await;
        }
    };
    // Once the client waits for the lock, the guest frees it. nfsd then sends CB_NOTIFY_LOCK, and
    // traces the client's answer.
    let notify = guest(
        "await grep -q -- '->' /proc/locks; rm /run/held
        cd /sys/kernel/tracing; await grep -q 'notify_lock_done.*status=0' trace
        echo 0 >events/nfsd/nfsd_cb_notify_lock_done/enable",
    );
    let locked = async { tokio::join!(file.lock(..1, LockKind::Shared), notify).0 };
    tokio::select! {
        locked = locked => locked.unwrap(),
        () = transfer => panic!("the transfer ended before the callback"),
        () = watch => {}
    }
}

/// Runs `test` with a client of the library. The client must be at the host's end of the link, so
/// the current test is run again in that network namespace.
fn with_library(link: Link, test: impl AsyncFnOnce(&Client)) {
    with_connections(link, 1, test);
}

fn with_connections(link: Link, connections: usize, test: impl AsyncFnOnce(&Client)) {
    let Ok(url) = env::var("LAB_URL") else {
        let lab = take(link);
        let this = env::current_exe().unwrap();
        let url = lab.url("/export");
        let name = thread::current().name().unwrap().to_owned();
        lab.on_host(&format!(
            "LAB_URL={url} timeout 300 {this:?} --ignored --exact {name} | tee /dev/stderr | grep ' 1 passed'"
        ));
        lab.run(NO_CLIENTS);
        return;
    };
    let mut options = Options::default();
    options.transport = Some(match link.transport {
        "roce" => Transport::Roce,
        "tcp" => Transport::Tcp,
        _ => Transport::Iwarp,
    });
    options.connections = connections;
    options.timeout = Duration::from_secs(120);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(async {
        let client = Client::connect(&Url::parse(url).unwrap(), &options)
            .await
            .unwrap();
        assert_eq!(client.nfs_version(), "4.2");
        test(&client).await;
        client.close().await;
    });
}

/// Runs a script in the guest from within [`with_library`], while the client goes on.
async fn guest(script: &str) -> String {
    let mut command = Command::new(Path::new(PROJECT).join("lab/lab"));
    command.args(["guest", &format!("{}\n{script}", script!("prelude"))]);
    let ran = tokio::task::spawn_blocking(move || command.succeeds());
    ran.await.unwrap()
}

/// Has a process in the guest try the lock that starts each line, and say how that went.
async fn try_in_guest(lines: &str) -> String {
    let tries = format!(
        "printf '{lines}' | while read -r kind at _; do try_byte /export/file $kind $at; done"
    );
    guest(&format!("{}\n{tries}", script!("lock-byte"))).await
}

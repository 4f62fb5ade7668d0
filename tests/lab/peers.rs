//! Every client command against the servers of other projects, beside a local directory.

use std::path::Path;
use std::{env, fs, iter, thread};

use flitfs_client::{Client, Options, Url, Version};
use tempfile::TempDir;
use tokio::task::JoinSet;

use crate::client_v4::ranges_are_changed;
use crate::harness::{FLITFS, Lab, Link, PROJECT, host_script};

lab_tests! {
    fn every_command_works_against_rclone() {
        in_namespaces(&format!(
            "{} --links --vfs-cache-mode full --cache-dir cache &
            await is_listening 12049
            # Data reaches the directory some seconds after its WRITE.
            url=nfs://127.0.0.1:12049 version=3 settle=await
            every_command",
            serve_with_rclone()
        ));
    }

    fn rclone_without_its_cache_is_a_read_only_export() {
        in_namespaces(&format!(
            "(cd export; seq 300 | xargs touch; head -c 3M /dev/urandom >long)
            {} &
            await is_listening 12049
            url=nfs://127.0.0.1:12049 version=
            flitfs sync $url/ back
            fails_with read-only cp back/1 $url/new
            fails_with read-only rm $url/long
            diff -r export back",
            serve_with_rclone()
        ));
    }

    fn every_command_works_against_ganesha() {
        with_ganesha(
            "# Ganesha ignores the times that it is given for a symlink.
            types_with_times=f
            url=nfs://127.0.0.1:12049/run/bench/export version=3 every_command
            url=nfs://127.0.0.1:12049/bench version=4.1 every_command
            url=nfs://127.0.0.1:12049/bench version=4.2 every_command"
        );
    }

    /// The test runs itself again, in Ganesha's namespaces.
    fn the_library_works_against_ganesha_over_several_connections() {
        let Ok(url) = env::var("GANESHA_URL") else {
            let this = env::current_exe().unwrap();
            let name = thread::current().name().unwrap().to_owned();
            return with_ganesha(&format!(
                "GANESHA_URL=nfs://127.0.0.1:12049/bench {this:?} --ignored --exact {name} |
                  tee >(cat >&2) | grep ' 1 passed'"
            ));
        };
        let mut options = Options::default();
        options.nfs_version = Some(Version::V4_2);
        options.connections = Options::CONNECTIONS_MAX;
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build().unwrap().block_on(async {
            let client = Client::connect(&Url::parse(url).unwrap(), &options).await.unwrap();
            let mut calls = JoinSet::new();
            for (name, client) in (0..200).zip(iter::repeat(client.clone())) {
                calls.spawn(async move { client.create_dir(format!("/bench/{name}"), 0o755).await.unwrap() });
            }
            calls.join_all().await;
            ranges_are_changed(&client, "/bench").await;
            client.close().await;
        });
    }

    fn every_command_works_against_nfsd() {
        let lab = Lab::take(Link::TCP);
        lab.on_host(&format!(
            "cd {scratch:?}; FLITFS={FLITFS}\n{}
            on_server() {{ {PROJECT}/lab/lab guest \"cd /export; $1\"; }}
            url={url} version=3 every_command",
            script!("every-command"),
            scratch = lab.scratch(),
            url = lab.url("/export"),
        ));
    }
}

/// Runs `script` while Ganesha serves `export` on port 12049.
#[track_caller]
pub(crate) fn with_ganesha(script: &str) {
    in_namespaces(&format!(
        "mkdir -p /run/rpcbind /run/bench/export
        mount --bind export /run/bench/export
        # Without an IPv6 address, Ganesha rejects Bind_Addr.
        ip address add fd00::1/128 dev lo
        rpcbind
        ganesha.nfsd -F -f {PROJECT}/bench/ganesha.conf -L STDERR -p /run/ganesha.pid &
        await is_listening 12049; await is_listening 12048
        {script}"
    ));
}

/// The command that serves `export` on port 12049.
fn serve_with_rclone() -> String {
    let lab_dir = env::var("LAB_DIR").unwrap_or("/var/tmp/flitfs-lab".into());
    let rclone = format!("{lab_dir}/tools/rclone/bin/rclone");
    assert!(
        Path::new(&rclone).exists(),
        "{rclone} is missing: install micromamba, and run lab/prepare"
    );
    format!("{rclone} serve nfs export --addr 127.0.0.1:12049 --config /dev/null")
}

/// Runs `script` as root where only loopback exists, `/run` is empty, and no process outlives it.
/// The server that it starts is to serve the directory `export`.
#[track_caller]
fn in_namespaces(script: &str) {
    // Ganesha needs a file system with handles, which /tmp may not be.
    let dir = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (prelude, functions) = (script!("prelude"), script!("every-command"));
    let script = format!(
        "{prelude}\n{functions}\nFLITFS={FLITFS}
        ip link set lo up; mount -t tmpfs run /run; mkdir export
        on_server() {{ (cd export; eval \"$1\"); }}
        {script}"
    );
    fs::write(dir.path().join("script"), script).unwrap();
    host_script(
        dir.path(),
        "timeout -s KILL 300 unshare --net --pid --mount-proc --kill-child bash script",
    );
}

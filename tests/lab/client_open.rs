//! Opening and creating files with the library, against Linux nfsd and beside a local process.

use flitfs_client::{Access, Client, Mode, Options, Transport, Url, Version};
use rustix::io::Errno;

use crate::harness::{Lab, Link, User};

lab_tests! {
    fn the_owner_opens_on_nfsd_just_what_it_can_open_locally() {
        in_each_version(async |lab, client, dir| {
            let modes = [0o644, 0o444, 0o200, 0o100, 0];
            let mut opened = String::new();
            for mode in modes {
                let path = format!("{dir}/{mode:o}");
                let created = client.create_new(&path, mode).await.unwrap();
                created.write_at(0, "data!").await.unwrap();
                created.set_len(4).await.unwrap();
                for (access, redirection) in [(Access::Read, "<"), (Access::Write, ">>")] {
                    match client.open_for(&path, access).await {
                        Ok(_) => opened += &format!("{mode:o} {redirection}\n"),
                        Err(error) => assert_eq!(error.errno(), Errno::ACCESS.raw_os_error()),
                    }
                }
                let cut = client.open(&path).await.unwrap().set_len(4).await;
                assert_eq!(cut.is_ok(), mode & 0o200 != 0, "{path}");
            }
            let locally = lab.run_as(User::Ordinary, &format!(
                "cd {dir}; for mode in 644 444 200 100 0; do
                  same \"$(stat -c '%a %s' $mode)\" \"$mode 4\"
                  for how in '<' '>>'; do ! (eval \"true $how$mode\") 2>/dev/null || echo $mode $how; done
                done"
            ));
            assert_eq!(opened, locally);
        });
    }

    fn files_made_on_nfsd_below_a_default_acl_are_like_local_ones() {
        in_each_version(async |lab, client, dir| {
            // Version 4.1 cannot send the umask apart.
            if client.nfs_version() == "4.1" {
                return;
            }
            lab.run_as(User::Ordinary, &format!(
                "cd {dir}; mkdir plain shared; setfattr -n system.posix_acl_default -v {ACL} shared"
            ));
            let [file, directory] = [0o666, 0o777].map(|bits| Mode::new(bits, 0o022));
            for parent in ["plain", "shared"] {
                let path = |name| format!("{dir}/{parent}/{name}");
                client.create_new(path("exclusive"), file).await.unwrap();
                client.open_or_create(path("file"), Access::Write, file).await.unwrap();
                client.create_dir(path("dir"), directory).await.unwrap();
            }
            lab.run_as(User::Ordinary, &format!(
                "permissions() {{ stat -c %a \"$@\"; getfattr -d -m posix_acl -e hex \"$@\" | sed /^#/d; }}
                for parent in plain shared; do
                  cd {dir}/$parent; touch local-file; mkdir local-dir
                  same \"$(permissions exclusive file dir)\" \"$(permissions local-file local-file local-dir)\"
                  same \"$(find exclusive -mmin -10 -amin -10 ! -newer local-dir)\" exclusive
                done"
            ));
        });
    }
}

/// Runs `test` as the ordinary user, with a new directory of theirs.
fn in_each_version(test: impl AsyncFn(&Lab, &Client, &str)) {
    let lab = Lab::take(Link::TCP);
    lab.enter_host();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(async {
        for version in [Version::V3, Version::V4_1, Version::V4_2] {
            let dir = format!("/export/{version}");
            lab.run(&format!("install -d -o user -g user {dir}"));
            let mut options = Options::default();
            options.transport = Some(Transport::Tcp);
            options.nfs_version = Some(version);
            options.uid = Some(1000);
            options.gid = Some(1000);
            let url = Url::parse(lab.url(&dir)).unwrap();
            let client = Client::connect(&url, &options).await.unwrap();
            test(&lab, &client, &dir).await;
            client.close().await;
        }
    });
}

/// `user::rwx,user:2:rwx,group::rwx,mask::rwx,other::---`, in the form that Linux stores.
const ACL: &str = "0x0200000001000700ffffffff020007000200000004000700ffffffff\
                   10000700ffffffff20000000ffffffff";

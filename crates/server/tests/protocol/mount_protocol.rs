//! The MOUNT protocol, and calls to programs that are not served.

use flitfs_nfs::v3::{self, Status};
use flitfs_nfs::{Request, mount};
use flitfs_rpc::{Procedure, Refusal};

use crate::harness::*;

#[test]
fn any_directory_that_the_caller_can_reach_can_be_mounted() {
    let (_server, root) = start(builder());
    let top = root.root();
    let private = root.mkdir(top, "a", 0o700).unwrap();
    let inner = root.mkdir(private, "b", 0o777).unwrap();
    root.symlink(top, "link", b"a").unwrap();
    assert_eq!(root.mount("//a/./b/"), Ok(inner));
    assert_eq!([root.mount(""), root.mount("/../..")], [Ok(top); 2]);
    assert_eq!(root.mount("/c"), Err(Status::NOENT));
    assert_eq!(
        ["/link", "/link/b"].map(|it| root.mount(it)),
        [Ok(private), Ok(inner)]
    );
    root.create(top, "file", 0o644).unwrap();
    assert_eq!(root.mount("/file"), Err(Status::NOTDIR));
    // Neither leads to the served directory's `a`.
    root.symlink(top, "absolute", b"/a").unwrap();
    root.symlink(top, "above", b"../a").unwrap();
    assert_eq!(
        ["/absolute", "/above"].map(|it| root.mount(it)),
        [Err(Status::ACCES); 2]
    );
    assert_eq!(root.mount(&"/".repeat(1025)), Err(Status::NAMETOOLONG));
    assert_eq!(root.user(BOB, &[]).mount("/a/b"), Err(Status::ACCES));
}

#[test]
fn auth_sys_is_offered() {
    let (_server, root) = start(builder());
    let mounted = root
        .request(mount::Mount { path: b"/" })
        .into_result()
        .unwrap();
    assert_eq!(mounted.flavors, [mount::AUTH_SYS]);
}

#[test]
fn the_export_is_listed_with_its_clients() {
    let network: flitfs_server::IpNet = "198.51.100.0/24".parse().unwrap();
    let (_server, root) = start(builder().allow(network));
    let exports = root.request(mount::Exports).0;
    assert_eq!(exports.len(), 1);
    assert_eq!(exports[0].path, b"/");
    assert_eq!(exports[0].groups.0, [b"198.51.100.0/24"]);
}

#[test]
fn mounts_are_listed_until_they_are_unmounted() {
    let (_server, root) = start(builder());
    root.mkdir(root.root(), "a", 0o755).unwrap();
    root.mount("/a").unwrap();
    root.mount("/a").unwrap();
    root.request(mount::Unmount { path: b"/a" });
    root.request(mount::Unmount { path: b"/" });
    assert_eq!(
        root.request(mount::Dump).0,
        [mount::MountEntry {
            host: b"127.0.0.1",
            path: b"/a"
        }]
    );
    root.request(mount::UnmountAll);
    assert_eq!(root.request(mount::Dump).0, []);
}

#[test]
fn what_is_not_served_gets_the_refusal_that_lets_linux_go_on() {
    let (_server, root) = start(builder());
    let call = |program, version, number| {
        root.raw(
            Procedure {
                program,
                version,
                number,
            },
            &(),
        )
        .err()
    };
    let only_three = Some(Refusal::ProgramMismatch { low: 3, high: 3 });
    let nfsacl = 100_227;
    let nlm = 100_021;
    assert_eq!(call(v3::PROGRAM, 3, 0), None);
    assert_eq!(call(v3::PROGRAM, 4, 0), None);
    assert_eq!(call(v3::PROGRAM, 4, 2), Some(Refusal::ProcedureUnavailable));
    let three_or_four = Some(Refusal::ProgramMismatch { low: 3, high: 4 });
    assert_eq!(call(v3::PROGRAM, 2, 0), three_or_four);
    assert_eq!(call(mount::PROGRAM, 1, 0), only_three);
    assert_eq!(call(nfsacl, 3, 0), None);
    assert_eq!(call(nfsacl, 2, 0), only_three);
    assert_eq!(call(nlm, 4, 0), Some(Refusal::ProgramUnavailable));
    assert_eq!(
        call(v3::PROGRAM, 3, 22),
        Some(Refusal::ProcedureUnavailable)
    );
    for number in 1..=v3::Commit::NUMBER {
        assert_eq!(
            call(v3::PROGRAM, 3, number),
            Some(Refusal::GarbageArguments)
        );
    }
}

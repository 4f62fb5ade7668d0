//! The numbers that errors carry.

use std::io;

use flitfs_client::{Location, Transfer};
use flitfs_nfs::v3::{self, Status};

use crate::on_call;
use crate::server::{Faults, ScriptedServer};

#[tokio::test]
async fn a_status_gets_the_errno_that_linux_gives_it() {
    for (status, errno) in [
        (Status::PERM, libc::EPERM),
        (Status::NOENT, libc::ENOENT),
        (Status::IO, libc::EIO),
        (Status::NXIO, libc::ENXIO),
        (Status::ACCES, libc::EACCES),
        (Status::EXIST, libc::EEXIST),
        (Status::XDEV, libc::EXDEV),
        (Status::NODEV, libc::ENODEV),
        (Status::NOTDIR, libc::ENOTDIR),
        (Status::ISDIR, libc::EISDIR),
        (Status::INVAL, libc::EINVAL),
        (Status::FBIG, libc::EFBIG),
        (Status::NOSPC, libc::ENOSPC),
        (Status::ROFS, libc::EROFS),
        (Status::MLINK, libc::EMLINK),
        (Status::NAMETOOLONG, libc::ENAMETOOLONG),
        (Status::NOTEMPTY, libc::ENOTEMPTY),
        (Status::DQUOT, libc::EDQUOT),
        (Status::STALE, libc::ESTALE),
        (Status::REMOTE, libc::EREMOTE),
        (Status::NOTSUPP, libc::EOPNOTSUPP),
        (Status::SERVERFAULT, libc::EREMOTEIO),
        (Status::new(12345).unwrap(), libc::EIO),
    ] {
        let server = ScriptedServer::start(on_call::<v3::Write>(1, move |_| Some(status)));
        let client = server.connect().await;
        let file = client.create_new("/export/file", 0o644).await.unwrap();
        let error = file.write_at(0, "data").await.unwrap_err();
        assert_eq!(error.errno(), errno, "{status:?}");
        assert_eq!(io::Error::from(error).kind(), status.kind());
    }
}

#[tokio::test]
async fn a_local_failure_keeps_its_errno() {
    let server = ScriptedServer::start(Faults::default());
    let dir = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("loop", dir.path().join("loop")).unwrap();
    let source = Location::local(dir.path().join("loop/file"));
    let dest = Location::remote(&server.connect().await, "/export");
    let error = Transfer::new(source, dest).run().await.unwrap_err();
    assert_eq!(error.errno(), libc::ELOOP);
}

//! Changes that come at once and may share a flush, judged by what reaches the disk's image.

use std::sync::Arc;

use flitfs_fs::{Error, FileId, FileSystem, LocalFs, Name, NewFile, Result, Stability};

use super::{ROOT, Server};
use crate::common::mode;
use crate::common::mounted::{EXT4, IMAGE, Mounted, Recipe};

#[test]
#[ignore = "needs root, to mount file systems"]
fn concurrent_changes_are_on_disk_when_they_return() {
    let without_journal = Recipe {
        make: "truncate -s 64M image; mkfs.ext4 -q -I 256 -O ^has_journal image",
        mount: IMAGE,
    };
    for recipe in [EXT4, without_journal] {
        let mounted = Mounted::new(recipe);
        let server = Server::new(mounted.dirs("mnt").start().fs);
        // A copy of the image has what a loss of power would leave.
        let after_crash = |check: &str| {
            mounted.sh(&format!(
                "cp image copy; e2fsck -fy copy || [ $? = 1 ]; rm -rf found; mkdir found
                debugfs -R 'rdump / found' copy; cd found; rmdir lost+found
                for n in $(seq 0 {}); do {check}; done",
                CALLS - 1
            ));
        };
        let made = server.at_once(|fs, n| async move {
            let (root, _) = fs.resolve(&ROOT, &fs.root()).await?;
            let name = format!("old{n}");
            let (name, set) = (Name::new(&name).unwrap(), mode(0o600));
            let file = fs
                .create(&ROOT, &root, name, NewFile::Regular, &set)
                .await?;
            write(&fs, file.id, 0, Stability::File).await?;
            Result::<FileId>::Ok(file.id)
        });
        let ids = Vec::from_iter(made.into_iter().map(Result::unwrap));
        after_crash("[ $(cat old$n) = new ]");

        let moved = server.at_once(move |fs, n| {
            let id = ids[n];
            async move {
                let (root, _) = fs.resolve(&ROOT, &fs.root()).await?;
                let names = [format!("old{n}"), format!("new{n}")];
                let [old, new] = names.each_ref().map(|name| Name::new(name).unwrap());
                fs.rename(&ROOT, &root, old, &root, new).await?;
                let (file, _) = fs.resolve(&ROOT, &id).await?;
                fs.set_attributes(&ROOT, &file, &mode(0o640)).await
            }
        });
        assert_eq!(moved, [Ok(()); CALLS]);
        after_crash("[ ! -e old$n ]; [ $(stat -c %a new$n) = 640 ]");
    }
}

#[test]
#[ignore = "needs root, to mount file systems"]
fn a_write_back_error_fails_the_commit_of_its_file_and_no_other_call() {
    let mounted = Mounted::new(Recipe {
        make: "mkdir memory; mount -t tmpfs -o size=40M tmpfs memory; truncate -s 32M memory/image
            mkfs.ext4 -q -b 4096 memory/image; fallocate -l 32M memory/image",
        mount: "mount -o loop,noinit_itable memory/image mnt",
    });
    // The middle block of file 0 becomes a hole in an image that cannot grow. Only middle blocks
    // are written, so that the kernel merges no other file's write with the one that fails.
    mounted.sh(&format!(
        "for n in $(seq 0 {CALLS}); do head -c 12K /dev/urandom >mnt/$n; done; sync -f mnt
        block=$(debugfs -R 'bmap 0 1' memory/image)
        fallocate --punch-hole -o $((block * 4096)) -l 4096 memory/image
        ! cat /dev/zero >memory/filler"
    ));
    let fs = mounted.dirs("mnt").start();
    let ids: [_; CALLS + 1] = std::array::from_fn(|n| fs.id(&n.to_string()));
    let server = Server::new(fs.fs);
    let epoch = server.fs.write_epoch();

    // The common flush of these writes is the first to meet the error.
    let written = server.at_once(move |fs, n| async move {
        let stability = [Stability::Unstable, Stability::File][n.min(1)];
        write(&fs, ids[n], 4096, stability).await
    });
    assert_eq!(written, [Ok(()); CALLS]);
    let committed = server.at_once(move |fs, n| async move {
        fs.commit(&ROOT, &fs.resolve(&ROOT, &ids[n]).await?.0).await
    });
    assert_eq!(committed[1..], [Ok(()); CALLS - 1]);
    // On a slow machine, the background flush may have taken the error first.
    assert!(matches!(
        committed[0],
        Ok(()) | Err(Error::Io | Error::NoSpace)
    ));
    assert_ne!(server.fs.write_epoch(), epoch);
}

impl Server {
    /// Starts all calls in one turn of the loop.
    fn at_once<F: Future<Output: Send> + Send + 'static>(
        &self,
        call: impl Fn(Arc<LocalFs>, usize) -> F + Send + 'static,
    ) -> Vec<F::Output> {
        let all = self.start(|fs| async move {
            let calls = Vec::from_iter((0..CALLS).map(|n| tokio::spawn(call(fs.clone(), n))));
            let mut outputs = Vec::new();
            for call in calls {
                outputs.push(call.await.unwrap());
            }
            outputs
        });
        all.end()
    }
}

async fn write(fs: &LocalFs, id: FileId, offset: u64, stability: Stability) -> Result<()> {
    let (file, _) = fs.resolve(&ROOT, &id).await?;
    assert_eq!(
        fs.write(&ROOT, &file, offset, "new".into(), stability)
            .await?,
        3
    );
    Ok(())
}

const CALLS: usize = 24;

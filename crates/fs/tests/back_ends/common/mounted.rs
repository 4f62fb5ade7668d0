//! File systems that a test makes and mounts, as root.

use std::path::PathBuf;
use std::process::Command;

use flitfs_test_support::Checked;
use tempfile::TempDir;

use super::{ExportDirs, open_tempdir, unprivileged};

/// A file system, made and mounted by shell commands that run in a directory of its own.
#[derive(Clone, Copy)]
pub(crate) struct Recipe {
    pub(crate) make: &'static str,
    pub(crate) mount: &'static str,
}

pub(crate) const IMAGE: &str = "mount -o loop image mnt";
pub(crate) const EXT4: Recipe = Recipe {
    make: "truncate -s 64M image; mkfs.ext4 -q -I 256 image",
    mount: IMAGE,
};
pub(crate) const EXT4_FAST_COMMIT: Recipe = Recipe {
    make: "truncate -s 64M image; mkfs.ext4 -q -I 256 -O fast_commit image",
    mount: IMAGE,
};
pub(crate) const XFS: Recipe = Recipe {
    make: "truncate -s 320M image; mkfs.xfs -q image",
    mount: IMAGE,
};
pub(crate) const BTRFS: Recipe = Recipe {
    make: "truncate -s 256M image; mkfs.btrfs -q image",
    mount: IMAGE,
};
pub(crate) const TMPFS: Recipe = Recipe {
    make: "mkdir memory; mount -t tmpfs tmpfs memory",
    mount: "mount --bind memory mnt",
};
pub(crate) const OVERLAY: Recipe = Recipe {
    make: "truncate -s 64M image; mkfs.ext4 -q -I 256 image; mkdir disk; mount -o loop image disk
           mkdir disk/lower disk/upper disk/work; ln -s disk/lower lower",
    mount: "mount -t overlay -o lowerdir=lower,upperdir=$PWD/disk/upper,workdir=disk/work none mnt",
};
/// Its handles are too long for an id, and its layers' inode numbers are unrelated.
pub(crate) const MIXED_OVERLAY: Recipe = Recipe {
    make: "truncate -s 256M image; mkfs.btrfs -q image; mkdir disk lower; mount -o loop image disk
           mount -t tmpfs tmpfs lower; mkdir disk/upper disk/work",
    mount: "mount -t overlay -o xino=off,lowerdir=lower,upperdir=$PWD/disk/upper,workdir=disk/work none mnt",
};

pub(crate) struct Mounted {
    dir: TempDir,
    recipe: Recipe,
}

impl Mounted {
    pub(crate) fn new(recipe: Recipe) -> Self {
        Self::prepared(recipe, "")
    }

    /// Runs `prepare` between making the file system and mounting it.
    pub(crate) fn prepared(recipe: Recipe, prepare: &str) -> Self {
        let dir = open_tempdir(&std::env::temp_dir());
        let mounted = Self { dir, recipe };
        for script in [
            "mkdir mnt",
            recipe.make,
            prepare,
            recipe.mount,
            "chmod 777 mnt",
        ] {
            mounted.sh(script);
        }
        mounted
    }

    pub(crate) fn sh(&self, script: &str) {
        Command::new("sh")
            .args(["-exc", script])
            .current_dir(&self.dir)
            .succeeds();
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    /// Exports `export`, with the state kept on another file system and open to `NOBODY`.
    pub(crate) fn dirs(&self, export: &str) -> ExportDirs {
        let dirs = ExportDirs {
            export: self.path(export),
            ..ExportDirs::new(self.dir.path())
        };
        unprivileged(|| drop(dirs.start()));
        dirs
    }

    /// Empties the kernel's caches of the file system, and gives it another device number.
    pub(crate) fn remount(&self) {
        self.sh(r#"device=$(findmnt -no SOURCE mnt); umount mnt; spare=$(mktemp -dp .)
            mount -t tmpfs tmpfs "$spare"; truncate -s 16M "$spare/image"
            case $device in /dev/loop*) mkfs.ext4 -q "$spare/image"; mount -o loop "$spare/image" "$spare"; esac"#);
        self.sh(self.recipe.mount);
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        self.sh(r#"findmnt -rno TARGET | grep "^$(pwd -P)/" | tac | xargs -r -n1 umount -l"#);
    }
}

//! One suite over both back ends, and what only the local one must do.

#[macro_use]
mod common;
mod event_loop;
mod local;
mod mounts;

use common::{Driver, Wait, mode, on_disk};
use flitfs_fs::{Error, FileSystem, MemoryFs, Name, NameError, NewFile};

macro_rules! tests {
    ($($case:ident),*) => {$(
        mod $case {
            use super::*;

            #[test]
            fn memory() {
                common::behaviour::$case(&Driver::new(MemoryFs::new()));
            }

            #[test]
            fn local() {
                on_disk(|dirs| common::behaviour::$case(&dirs.start()));
            }
        }
    )*};
}
behaviours!(tests);

#[test]
fn a_memory_fs_is_bounded_and_frees_a_file_at_its_last_close() {
    let fs = Driver::new(MemoryFs::with_capacity(512 + 8192));
    let free = || {
        fs.call(fs.id(""), |cx, root| {
            Ok(fs.fs.usage(cx, root).wait()?.bytes_free)
        })
    };
    let file = fs.put("file", &[1; 4096]);
    assert_eq!(fs.write(file, 1 << 40, b"sparse"), Ok(6));
    assert_eq!(fs.write(file, 4096, b"x"), Err(Error::NoSpace));
    assert_eq!(fs.create("x", NewFile::Fifo, mode(0)), Err(Error::NoSpace));
    let open = fs.open(file, common::features::READ).unwrap();
    fs.remove("file").unwrap();
    assert_eq!(free(), Ok(512));
    drop(open);
    assert_eq!(free(), Ok(512 + 8192));
}

#[test]
fn ids_of_another_memory_fs_are_stale() {
    let [old, new] = [(); 2].map(|()| Driver::new(MemoryFs::new()));
    new.put("file", b"");
    assert_eq!(new.stat(old.put("file", b"")), Err(Error::Stale));
}

#[test]
fn bad_names_are_refused() {
    for (name, error) in [
        ("", NameError::Empty),
        (".", NameError::Dot),
        ("..", NameError::DotDot),
        ("../x", NameError::SlashOrNul),
        ("a\0", NameError::SlashOrNul),
        (&"x".repeat(256), NameError::TooLong),
    ] {
        assert_eq!(Name::new(name), Err(error));
    }
    assert!(Name::new(&[0xff; 255]).is_ok() && Name::new("...").is_ok());
}

//! What every back end must do.

use std::collections::HashSet;

use flitfs_fs::{
    Cookie, Error, FileSystem, FileType, Listing, NewFile, SetAttributes, SetTime, Timestamp,
};

pub(crate) use super::features::*;
use super::{Driver, Wait, mode, size};

/// Gives the name of every case to the macro `$then`.
macro_rules! behaviours {
    ($then:ident) => {
        $then!(
            data_matches_a_model,
            extreme_offsets_are_safe,
            a_new_file_gets_exactly_the_mode_asked_for,
            attributes_are_set_on_old_and_new_files,
            an_exclusive_create_can_be_repeated_with_its_verifier,
            only_regular_files_do_io,
            symlinks_keep_their_targets,
            hard_links_share_an_id,
            rename_follows_posix,
            removal_checks_the_type,
            parents_end_at_the_root,
            cookies_stay_valid_while_a_directory_changes,
            listed_attributes_are_those_of_a_lookup,
            an_open_outlives_mode_and_name,
            holes_are_made_and_found,
            ranges_are_copied,
            xattrs_are_kept,
            writers_clear_set_id_bits,
            a_watch_reports_changes_made_through_the_back_end
        );
    };
}

pub(crate) fn data_matches_a_model(fs: &Driver<impl FileSystem>) {
    let id = fs.put("file", b"");
    let mut model = Vec::new();
    let mut rng = fastrand::Rng::with_seed(1);
    for step in 0..30 {
        let (at, len) = (rng.usize(..40_000), rng.usize(1..9_000));
        if step % 10 == 9 {
            fs.set(id, size(at as u64)).unwrap();
            model.resize(at, 0);
        } else {
            assert_eq!(fs.write(id, at as u64, &vec![step + 1; len]), Ok(len));
            model.resize(model.len().max(at + len), 0);
            model[at..at + len].fill(step + 1);
        }
        assert!(fs.read_at(id, 0, 50_000).unwrap() == model, "step {step}");
        assert_eq!(fs.stat(id).unwrap().size, model.len() as u64);
    }
    assert_eq!(fs.commit(id), Ok(()));
    assert_eq!(fs.fs.write_epoch(), 0);
}

pub(crate) fn extreme_offsets_are_safe(fs: &Driver<impl FileSystem>) {
    let id = fs.put("file", b"data");
    for offset in [(1 << 63) - 2, (1 << 63) - 1, 1 << 63, u64::MAX] {
        assert_eq!(fs.read_at(id, offset, 100), Ok(vec![]));
        assert_eq!(fs.write(id, offset, b"xy"), Err(Error::TooLarge));
    }
    assert_eq!(fs.set(id, size(1 << 63)), Err(Error::TooLarge));
    assert_eq!(fs.text(id).unwrap(), "data");
}

pub(crate) fn a_new_file_gets_exactly_the_mode_asked_for(fs: &Driver<impl FileSystem>) {
    let kinds = [NewFile::Regular, NewFile::Directory, NewFile::Fifo];
    for (index, new) in kinds.into_iter().enumerate() {
        for bits in [0o777, 0o1722, 0o2770, 0o4755] {
            let made = fs.create(&format!("{index}-{bits:o}"), new, mode(bits));
            let made = made.unwrap().attributes;
            assert_eq!((made.file_type, made.mode), (new.file_type(), bits));
            assert_eq!(made.uid, fs.cx.caller.uid);
        }
    }
    let child = fs.create("1-2770/child", NewFile::Directory, mode(0o777));
    assert_eq!(child.unwrap().attributes.mode, 0o2777);
}

pub(crate) fn attributes_are_set_on_old_and_new_files(fs: &Driver<impl FileSystem>) {
    let time = Timestamp {
        seconds: 1_000_000_000,
        nanoseconds: 123,
    };
    let set = SetAttributes {
        mode: Some(0o640),
        mtime: Some(SetTime::To(time)),
        ..size(10)
    };
    let changed = fs.set(fs.put("old", b"abc"), set).unwrap();
    let made = fs.create("new", NewFile::Regular, set).unwrap().attributes;
    for file in [changed, made] {
        assert_eq!((file.mode, file.size, file.mtime), (0o640, 10, time));
    }
    let touch = SetAttributes {
        mtime: Some(SetTime::Now),
        ..SetAttributes::default()
    };
    assert!(fs.set(fs.id("old"), touch).unwrap().mtime > time);
}

pub(crate) fn an_exclusive_create_can_be_repeated_with_its_verifier(fs: &Driver<impl FileSystem>) {
    let create = |new| fs.create("file", new, SetAttributes::default());
    let first = create(NewFile::Exclusive([0xfe; 8])).unwrap();
    assert_eq!(create(NewFile::Exclusive([0xfe; 8])), Ok(first));
    assert_eq!(create(NewFile::Exclusive([1; 8])), Err(Error::Exists));
    assert_eq!(create(NewFile::Regular), Err(Error::Exists));
}

pub(crate) fn only_regular_files_do_io(fs: &Driver<impl FileSystem>) {
    for (name, new, error) in [
        ("dir", NewFile::Directory, Error::IsDirectory),
        ("fifo", NewFile::Fifo, Error::Invalid),
        ("socket", NewFile::Socket, Error::Invalid),
        ("link", NewFile::Symlink(b"file"), Error::Invalid),
    ] {
        let id = fs.create(name, new, mode(0o700)).unwrap().id;
        assert_eq!(fs.text(id), Err(error));
        assert_eq!(fs.write(id, 0, b"x"), Err(error));
        assert_eq!(fs.set(id, size(0)), Err(error));
        assert_eq!(fs.commit(id), Err(error));
    }
    assert_eq!(fs.lookup("fifo/x"), Err(Error::NotDirectory));
    let listed = fs.page(fs.id("fifo"), Cookie::START, 1);
    assert_eq!(listed, Err(Error::NotDirectory));
}

pub(crate) fn symlinks_keep_their_targets(fs: &Driver<impl FileSystem>) {
    let create = |target| fs.create("link", NewFile::Symlink(target), mode(0o600));
    assert_eq!(create(b"a\0b"), Err(Error::Invalid));
    assert_eq!(create(&[b'x'; 4096]), Err(Error::NameTooLong));
    let link = create(b"/no/\xff/where").unwrap();
    assert_eq!(link.attributes.file_type, FileType::Symlink);
    let target = |id| fs.call(id, |cx, link| fs.fs.read_link(cx, link).wait());
    assert_eq!(target(link.id).unwrap(), b"/no/\xff/where");
    assert_eq!(target(fs.id("")), Err(Error::Invalid));
}

pub(crate) fn hard_links_share_an_id(fs: &Driver<impl FileSystem>) {
    let id = fs.put("a", b"data");
    fs.link(id, "b").unwrap();
    assert_eq!(fs.link(id, "b"), Err(Error::Exists));
    assert_eq!(fs.link(fs.mkdir("dir"), "c"), Err(Error::NotPermitted));
    assert_eq!((fs.id("b"), fs.stat(id).unwrap().links), (id, 2));
    fs.rename("a", "b").unwrap();
    assert_eq!(fs.names(""), ["a", "b", "dir"]);
    fs.remove("b").unwrap();
    assert_eq!(fs.text(id).unwrap(), "data");
    fs.remove("a").unwrap();
    assert_eq!(fs.stat(id), Err(Error::Stale));
    assert_ne!(fs.put("a", b""), id);
}

pub(crate) fn rename_follows_posix(fs: &Driver<impl FileSystem>) {
    let [_, inner, empty] = ["dir", "dir/inner", "empty"].map(|path| fs.mkdir(path));
    let (file, other) = (fs.put("file", b"kept"), fs.put("dir/other", b"lost"));
    assert_eq!(fs.rename("none", "x"), Err(Error::NotFound));
    assert_eq!(fs.rename("file", "empty"), Err(Error::IsDirectory));
    assert_eq!(fs.rename("empty", "file"), Err(Error::NotDirectory));
    assert_eq!(fs.rename("empty", "dir"), Err(Error::NotEmpty));
    assert_eq!(fs.rename("dir", "dir/inner/x"), Err(Error::Invalid));

    fs.rename("file", "dir/other").unwrap();
    assert_eq!(
        (fs.id("dir/other"), fs.stat(other)),
        (file, Err(Error::Stale))
    );
    fs.rename("dir/inner", "empty").unwrap();
    assert_eq!((fs.id("empty"), fs.stat(empty)), (inner, Err(Error::Stale)));
    assert_eq!(fs.parent(inner), Ok(fs.id("")));
}

pub(crate) fn removal_checks_the_type(fs: &Driver<impl FileSystem>) {
    let dir = fs.mkdir("dir");
    fs.put("dir/file", b"");
    assert_eq!(fs.remove("dir"), Err(Error::IsDirectory));
    assert_eq!(fs.rmdir("dir"), Err(Error::NotEmpty));
    assert_eq!(fs.rmdir("dir/file"), Err(Error::NotDirectory));
    assert_eq!(fs.remove("dir/none"), Err(Error::NotFound));
    fs.remove("dir/file").unwrap();
    fs.rmdir("dir").unwrap();
    assert_eq!(fs.stat(dir), Err(Error::Stale));
}

pub(crate) fn parents_end_at_the_root(fs: &Driver<impl FileSystem>) {
    let root = fs.id("");
    let a = fs.mkdir("a");
    let b = fs.mkdir("a/b");
    assert_eq!(
        [b, a, root].map(|id| fs.parent(id).unwrap()),
        [a, root, root]
    );
    let usage = fs
        .call(root, |cx, root| fs.fs.usage(cx, root).wait())
        .unwrap();
    assert!(usage.bytes_available > 0 && usage.bytes_available <= usage.bytes_total);
}

pub(crate) fn cookies_stay_valid_while_a_directory_changes(fs: &Driver<impl FileSystem>) {
    let file = fs.put("file", b"");
    let dir = fs.mkdir("dir");
    let fileid = fs.stat(file).unwrap().fileid;
    let mut unseen: HashSet<_> = (0..40).map(|index| format!("old-{index}")).collect();
    for name in &unseen {
        fs.link(file, &format!("dir/{name}")).unwrap();
    }
    let mut after = Cookie::START;
    while let page @ [.., (_, _, last)] = &fs.page(dir, after, 7).unwrap()[..] {
        for (name, listed_fileid, cookie) in page {
            assert!(cookie.0 >= Cookie::MIN.0 && *listed_fileid == fileid);
            assert!(
                unseen.remove(name) || name.starts_with("new"),
                "{name} twice"
            );
        }
        // Removing what was seen shifts every later entry, if cookies are mere counts.
        for (name, ..) in page.iter().step_by(2) {
            fs.remove(&format!("dir/{name}")).unwrap();
        }
        if !unseen.is_empty() {
            fs.link(file, &format!("dir/new-{}", last.0)).unwrap();
        }
        after = *last;
    }
    assert!(unseen.is_empty(), "never listed: {unseen:?}");
}

pub(crate) fn listed_attributes_are_those_of_a_lookup(fs: &Driver<impl FileSystem>) {
    fs.put("file", b"data");
    fs.mkdir("dir");
    let root = fs.node(fs.id(""));
    let mut listing = Listing::new(4096, 0, true);
    fs.fs
        .read_dir(&fs.cx, &root, Cookie::START, &mut listing)
        .wait()
        .unwrap();
    assert_eq!(listing.iter().len(), 2);
    for entry in listing.iter() {
        let name = str::from_utf8(entry.name.as_bytes()).unwrap();
        assert_eq!(entry.file, Some(fs.lookup(name).unwrap()));
    }
}

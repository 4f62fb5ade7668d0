//! Copies to file systems that ignore case, round times, or have no use for modes.

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use flitfs_server::Squash;
use flitfs_server::fs::{
    Attributes, Bytes, Context, Cookie, Entry, Error, FileId, FileSystem, Listing, LocalFs,
    LocalNode, Name, NewFile, Result, SetAttributes, SetTime, Stability,
};
use flitfs_test_support::pattern;

use crate::fixture::{Fixture, open_export};

again_with_version!(v3, "3": a_file_never_replaces_one_whose_name_the_destination_takes_for_the_same,
    a_server_that_refuses_chmod_takes_uploads_with_one_warning,
    each_file_that_is_left_more_readable_than_its_source_is_named);

#[test]
fn a_file_never_replaces_one_whose_name_the_destination_takes_for_the_same() {
    for (first, second) in [
        ("a", "A"),
        ("\u{e9}", "e\u{301}"),
        ("\u{434}", "\u{414}"),
        ("dot.", "dot"),
    ] {
        for command in ["cp -r", "sync"] {
            let fixture = serve(Quirk::FoldsNames);
            for name in [first, second] {
                fixture.put(format!("both/files/{name}"), name);
                fixture.put(format!("both/dirs/{name}/file"), name);
            }
            // The second run finds one of each pair in place.
            for _ in 0..2 {
                let output = fixture
                    .command(&format!("{command} both/. @/both"))
                    .output()
                    .unwrap();
                let stderr = String::from_utf8(output.stderr).unwrap();
                assert_eq!(output.status.code(), Some(1), "{first}: {stderr}");
                for kind in ["files", "dirs"] {
                    let reports = |line: &str| {
                        line.contains(kind) && line.contains("for another file's name")
                    };
                    assert!(stderr.lines().any(reports), "{first}: {stderr}");
                }
                assert_eq!(fixture.count("export/both/files"), 1);
            }
        }
    }
}

#[test]
fn an_existing_file_is_replaced_only_under_its_own_name() {
    let fixture = serve(Quirk::FoldsNames);
    fixture.put("new", "newer");
    for (name, variant) in [
        ("README", "readme"),
        ("\u{e9}", "e\u{301}"),
        ("\u{414}", "\u{434}"),
        ("1", "1."),
    ] {
        let file = format!("export/{name}");
        fixture.put(&file, "old");
        for command in ["cp", "sync"] {
            fixture.fails(
                &format!("{command} new @/{variant}"),
                "for another file's name",
            );
            assert_eq!(fixture.get(&file), "old");
        }
        fixture.ok(&format!("cp new @/{name}"));
        assert_eq!(fixture.get(&file), "newer");
    }
}

#[test]
fn variants_of_a_name_are_all_copied_where_they_can_be_told_apart() {
    let fixture = Fixture::new("tcp");
    for name in ["a", "A", "a.", "\u{e9}", "e\u{301}", "dir/f", "DIR/f"] {
        fixture.put(format!("source/{name}"), name);
    }
    fixture.put("export/dest/A", "old");
    for line in ["cp -r source/. @/dest", "sync source @/dest"].repeat(2) {
        fixture.ok(line);
    }
    fixture.ok("sync @/dest back");
    fixture.ok("cp -r @/dest/. back");
    assert!(
        fixture
            .snapshot("back")
            .into_iter()
            .skip(1)
            .eq(fixture.snapshot("source").into_iter().skip(1))
    );
}

#[test]
fn a_file_is_updated_although_its_variant_cannot_be_copied() {
    // In one of these two cases, the socket is listed before the file.
    for (socket, file) in [("a", "A"), ("A", "a")] {
        let fixture = Fixture::new("tcp");
        for name in ["a", "A"] {
            fixture.put(format!("source/{name}"), "newer");
        }
        fs::remove_file(fixture.path("source").join(socket)).unwrap();
        UnixListener::bind(fixture.path("source").join(socket)).unwrap();
        for line in ["cp -r source/. @/dest", "sync source @/dest"] {
            fixture.put(format!("export/dest/{file}"), "old");
            fixture.fails(line, "incomplete: 1 failed");
            assert_eq!(fixture.get(&format!("export/dest/{file}")), "newer");
        }
    }
}

#[test]
fn a_directory_is_not_listed_again_for_each_name_that_is_taken() {
    const PAIRS: u64 = 30;
    let fixture = serve(Quirk::FoldsNames);
    for n in 0..PAIRS {
        fixture.put(format!("source/a{n}"), "");
        fixture.put(format!("source/A{n}"), "");
    }
    for line in [
        "cp -r source @/dest",
        "cp -r source/. @/dest",
        "sync source @/dest",
    ] {
        let line = format!("{line} --nfs-version 3");
        fixture.fails(&line, &format!("incomplete: {PAIRS} failed"));
    }
    let metrics = fixture.server.metrics().unwrap();
    let calls = metrics.calls();
    let listings =
        calls.filter(|(_, procedure, _)| procedure.to_uppercase().starts_with("READDIR"));
    let listings: u64 = listings.map(|(_, _, timing)| timing.count()).sum();
    assert!((1..=3).contains(&listings), "{listings}");
}

#[test]
fn a_server_that_refuses_chmod_takes_uploads_with_one_warning() {
    let fixture = serve(Quirk::RefusesChmod);
    fixture.put("source/dir/short", "short");
    fixture.put("source/long", pattern(9 << 20));
    let short = File::open(fixture.path("source/dir/short")).unwrap();
    short.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    fs::create_dir(fixture.path("export/dest")).unwrap();
    let inode = || fixture.ok("stat @/dest/long");
    let mut before = None;
    for line in ["cp -r source/. @/dest", "sync source @/dest"] {
        let stderr = fixture.warnings(line);
        assert!(
            stderr.lines().count() == 1 && stderr.contains("instead of"),
            "{stderr}"
        );
        assert!(fs::read(fixture.path("export/dest/long")).unwrap() == pattern(9 << 20));
        let short = fixture.path("export/dest/dir/short").metadata().unwrap();
        assert_eq!(short.modified().unwrap(), SystemTime::UNIX_EPOCH);
        // The sync copies nothing again.
        let number = inode()
            .lines()
            .find(|line| line.starts_with("inode"))
            .unwrap()
            .to_owned();
        assert_eq!(*before.get_or_insert(number.clone()), number);
    }
}

#[test]
fn each_file_that_is_left_more_readable_than_its_source_is_named() {
    let fixture = serve(Quirk::IgnoresModes);
    for (name, mode) in [
        ("key", 0o600),
        ("diary", 0o640),
        ("one", 0o644),
        ("two", 0o644),
    ] {
        fixture.put(format!("source/{name}"), name);
        fixture.set_mode(&format!("source/{name}"), mode);
    }
    fixture.set_mode("source", 0o700);
    let stderr = fixture.warnings("cp -r source @/dest");
    for problem in [
        "/dest: the destination gives it mode 777 instead of 700, so more users",
        "/key: the destination gives it mode 777 instead of 600, so more users",
        "/diary: the destination gives it mode 777 instead of 640, so more users",
        "mode 777 instead of 644, and other files may differ too",
    ] {
        assert_eq!(stderr.matches(problem).count(), 1, "{stderr}");
    }
    assert_eq!(fixture.count("export/dest"), 4);
}

#[test]
fn a_name_that_the_destination_folds_onto_a_sources_name_is_not_deleted() {
    let fixture = serve(Quirk::FoldsNames);
    for name in ["readme", "dir/f", "dot.", "skipped"] {
        fixture.put(format!("source/{name}"), "new");
    }
    for name in ["README", "DIR/only-here", "dot", "SKIPPED", "gone"] {
        fixture.put(format!("export/dest/{name}"), "old");
    }
    let line = "sync --delete --exclude skipped source/ @/dest";
    fixture.fails(line, "for another file's name");
    assert_eq!(
        fixture.names("export/dest"),
        "DIR DIR/only-here README SKIPPED dot"
    );
}

#[test]
fn only_a_destination_that_rounds_times_has_them_compared_roughly() {
    let time = |millis| SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    for (quirk, changes) in [(Quirk::RoundsTimes, ""), (Quirk::FoldsNames, "update f\n")] {
        let fixture = serve(quirk);
        fixture.put("f", "data");
        let file = File::open(fixture.path("f")).unwrap();
        file.set_modified(time(1_000_000)).unwrap();
        fixture.ok("sync f @/f");
        file.set_modified(time(1_000_500)).unwrap();
        // A dry run cannot try out how times are rounded, so it lists the file in either case.
        assert_eq!(fixture.ok("sync -n f @/f"), "update f\n");
        assert_eq!(fixture.ok("sync -i f @/f"), changes);
        file.set_modified(time(1_002_000)).unwrap();
        assert_eq!(fixture.ok("sync -i f @/f"), "update f\n");
        assert_eq!(fixture.names("export"), "f");
    }
}

#[test]
fn a_hard_link_that_the_destination_refuses_becomes_a_copy_and_is_reported() {
    let fixture = serve(Quirk::RoundsTimes);
    fixture.put("source/one", "data");
    fs::hard_link(fixture.path("source/one"), fixture.path("source/two")).unwrap();
    fixture.fails("cp -a source @/dest", "its hard link could not be kept");
    assert_eq!(fixture.names("export/dest"), "one two");
    assert_eq!(
        fixture.get("export/dest/one"),
        fixture.get("export/dest/two")
    );
}

fn serve(quirk: Quirk) -> Fixture {
    Fixture::start("tcp", |builder, dir| {
        let files = open_export(dir);
        let builder = builder.writable(true).squash(Squash::None).metrics(true);
        let builder = builder.acts_as_caller(files.acts_as_caller());
        builder.start(Arc::new(QuirkyFs { files, quirk })).unwrap()
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    /// Names ignore case and the composition of `é`, and lose the dots at their end.
    FoldsNames,
    /// Like ZFS with `aclmode=restricted`.
    RefusesChmod,
    /// Like ntfs-3g by default: every mode is 0777, and chmod succeeds.
    IgnoresModes,
    /// Like FAT: the modification time is an even second.
    RoundsTimes,
}

/// A local directory with a quirk, and without hard links.
struct QuirkyFs {
    files: LocalFs,
    quirk: Quirk,
}

impl QuirkyFs {
    /// The name under which `name` is, or would be, in `dir`.
    async fn stored(&self, cx: &Context<'_>, dir: &LocalNode, name: Name<'_>) -> Result<Vec<u8>> {
        if self.quirk != Quirk::FoldsNames {
            return Ok(name.as_bytes().into());
        }
        let trim = |name: Name| {
            String::from_utf8_lossy(name.as_bytes())
                .trim_end_matches('.')
                .to_owned()
        };
        let fold = |name: Name| trim(name).to_lowercase().replace("e\u{301}", "\u{e9}");
        let mut listing = Listing::new(usize::MAX, 0, false);
        self.files
            .read_dir(cx, dir, Cookie::START, &mut listing)
            .await?;
        let found = listing.iter().find(|entry| fold(entry.name) == fold(name));
        let stored = trim(found.map_or(name, |entry| entry.name));
        Ok(stored.into())
    }
}

impl FileSystem for QuirkyFs {
    type Node = LocalNode;

    fn root(&self) -> FileId {
        self.files.root()
    }

    async fn resolve(&self, cx: &Context<'_>, id: &FileId) -> Result<(LocalNode, Attributes)> {
        self.files.resolve(cx, id).await
    }

    async fn attributes(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Attributes> {
        self.files.attributes(cx, node).await
    }

    async fn lookup(&self, cx: &Context<'_>, dir: &LocalNode, name: Name<'_>) -> Result<Entry> {
        let name = self.stored(cx, dir, name).await?;
        self.files.lookup(cx, dir, Name::new(&name).unwrap()).await
    }

    async fn parent(&self, cx: &Context<'_>, dir: &LocalNode) -> Result<Entry> {
        self.files.parent(cx, dir).await
    }

    async fn read_dir(
        &self,
        cx: &Context<'_>,
        dir: &LocalNode,
        after: Cookie,
        listing: &mut Listing,
    ) -> Result<()> {
        self.files.read_dir(cx, dir, after, listing).await
    }

    async fn read(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        len: usize,
    ) -> Result<Bytes> {
        self.files.read(cx, file, offset, len).await
    }

    async fn set_attributes(
        &self,
        cx: &Context<'_>,
        node: &LocalNode,
        set: &SetAttributes,
    ) -> Result<()> {
        let mut set = *set;
        match self.quirk {
            Quirk::RefusesChmod if set.mode.is_some() => return Err(Error::NotPermitted),
            Quirk::IgnoresModes => set.mode = None,
            Quirk::RoundsTimes => {
                if let Some(SetTime::To(time)) = &mut set.mtime {
                    (time.seconds, time.nanoseconds) = (time.seconds & !1, 0);
                }
            }
            _ => {}
        }
        self.files.set_attributes(cx, node, &set).await
    }

    async fn write(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        data: Bytes,
        stability: Stability,
    ) -> Result<usize> {
        self.files.write(cx, file, offset, data, stability).await
    }

    async fn commit(&self, cx: &Context<'_>, file: &LocalNode) -> Result<()> {
        self.files.commit(cx, file).await
    }

    async fn create(
        &self,
        cx: &Context<'_>,
        dir: &LocalNode,
        name: Name<'_>,
        new: NewFile<'_>,
        set: &SetAttributes,
    ) -> Result<Entry> {
        let name = self.stored(cx, dir, name).await?;
        let mut set = *set;
        if self.quirk == Quirk::IgnoresModes {
            set.mode = Some(0o777);
        }
        self.files
            .create(cx, dir, Name::new(&name).unwrap(), new, &set)
            .await
    }

    async fn link(&self, _: &Context<'_>, _: &LocalNode, _: &LocalNode, _: Name<'_>) -> Result<()> {
        Err(Error::NotPermitted)
    }

    async fn remove_file(&self, cx: &Context<'_>, dir: &LocalNode, name: Name<'_>) -> Result<()> {
        self.files.remove_file(cx, dir, name).await
    }

    async fn rename(
        &self,
        cx: &Context<'_>,
        from_dir: &LocalNode,
        from: Name<'_>,
        to_dir: &LocalNode,
        to: Name<'_>,
    ) -> Result<()> {
        let to = self.stored(cx, to_dir, to).await?;
        self.files
            .rename(cx, from_dir, from, to_dir, Name::new(&to).unwrap())
            .await
    }
}

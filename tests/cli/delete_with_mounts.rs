//! `flitfs sync --delete` where mounts hide how the two trees overlap, or how little room there is.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use flitfs_server::Squash;

use crate::fixture::{DIRECTIONS, Fixture, Mounted, open_export, succeed};

#[test]
#[ignore = "needs root"]
fn a_source_below_a_directory_that_cannot_be_listed_is_not_deleted() {
    // The directory is either deleted, or is filled as a copy of the source's own.
    for file in ["f", "locked/f"] {
        let fixture = Fixture::new("tcp");
        fixture.put(format!("export/top/locked/src/{file}"), "only copy");
        succeed(
            Command::new("chown")
                .args(["-R", "1000:1000"])
                .arg(fixture.path("export")),
        );
        fixture.set_mode("export/top/locked", 0o311);
        fs::create_dir(fixture.path("b")).unwrap();
        let _bound = Mounted::bind(&fixture.path("export/top/locked/src"), fixture.path("b"));
        fixture.fails(
            "sync --uid 1000 --gid 1000 --delete b/ @/top",
            "lies inside the destination",
        );
        assert_eq!(fixture.get(&format!("b/{file}")), "only copy");
    }
}

#[test]
#[ignore = "needs root"]
fn a_mount_in_the_source_that_shows_part_of_the_destination_is_not_emptied() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/dest/keep/f", "only copy");
    fs::create_dir_all(fixture.path("src/m")).unwrap();
    let _bound = Mounted::bind(&fixture.path("export/dest/keep"), fixture.path("src/m"));
    fixture.fails("sync --delete src/ @/dest", "lies inside the destination");
    assert_eq!(fixture.get("src/m/f"), "only copy");
}

#[test]
#[ignore = "needs root"]
fn a_full_destination_gets_room_from_what_the_source_lacks() {
    for [from, to, here, there] in DIRECTIONS {
        let mut disk = None;
        let fixture = Fixture::start("tcp", |builder, dir| {
            fs::create_dir_all(dir.join(there).join("disk")).unwrap();
            // An upload goes to an export that is the small disk itself.
            let small = if there.is_empty() { "disk" } else { there };
            disk = Some(Mounted::with_options(dir.join(small), "size=4m"));
            let files = Arc::new(open_export(dir));
            let builder = builder
                .writable(true)
                .acts_as_caller(files.acts_as_caller());
            builder.squash(Squash::None).start(files).unwrap()
        });
        let _disk = disk;
        fixture.put(format!("{here}source/dir/new"), vec![1; 3 << 20]);
        fixture.put(format!("{there}disk/obsolete"), vec![2; 3 << 20]);
        let line = format!("sync --delete {from}source/ {to}disk");
        fixture.warnings(&line);
        assert_eq!(fixture.names(&format!("{there}disk")), "dir dir/new");

        // With nothing to delete, the lack of room is the failure.
        fixture.put(format!("{here}source/more"), vec![3; 3 << 20]);
        fixture.fails(&line, "space");
        assert_eq!(fixture.names(&format!("{there}disk")), "dir dir/new");
    }
}

//! How many calls a copy takes for each short file.

use crate::fixture::Fixture;

#[test]
fn a_short_file_takes_no_more_calls_than_it_needs() {
    const FILES: u64 = 200;
    for (version, up, down) in [("3", 4, 2), ("4.2", 2, 1)] {
        let fixture = Fixture::with("tcp", |builder| builder.metrics(true));
        for n in 0..FILES {
            let name = format!("tree/\u{c9}t\u{e9}{n}");
            fixture.put(&name, "");
            fixture.set_mode(&name, 0o664);
            fixture.put(&name, "data");
        }
        let metrics = fixture.server.metrics().unwrap();
        let calls = || -> u64 { metrics.calls().map(|(_, _, timing)| timing.count()).sum() };
        let check = |line, per_file| {
            let before = calls();
            fixture.ok(&format!("{line} --nfs-version {version}"));
            let calls = calls() - before;
            assert_eq!(calls / FILES, per_file, "{line} over {version}: {calls}");
        };
        check("cp -r tree @/tree", up);
        check("sync --delete tree @/tree", 0);
        // These files were last changed by a write, so their ctimes show that no ACL is new.
        std::fs::rename(fixture.path("tree"), fixture.path("export/written")).unwrap();
        check("cp -r @/written back", down);
        check("sync --delete @/written/ back", 0);
    }
}

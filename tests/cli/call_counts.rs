//! How many calls a copy takes for each short file.

use crate::fixture::Fixture;

#[test]
fn a_short_file_takes_no_more_calls_than_it_needs() {
    const FILES: u64 = 100;
    for (version, up, down, skipped_down) in [("3", 4, 2, 1), ("4.2", 2, 1, 0)] {
        let fixture = Fixture::with("tcp", |builder| builder.metrics(true));
        for n in 0..FILES {
            let name = format!("tree/\u{c9}t\u{e9}{n}");
            fixture.put(&name, "data");
            fixture.set_mode(&name, 0o664);
        }
        let metrics = fixture.server.metrics().unwrap();
        let calls = || -> u64 { metrics.calls().map(|(_, _, timing)| timing.count()).sum() };
        for (line, per_file) in [
            ("cp -r tree @/tree", up),
            ("cp -r @/tree back", down),
            ("sync tree @/tree", 1),
            ("sync @/tree back", skipped_down),
        ] {
            let before = calls();
            fixture.ok(&format!("{line} --nfs-version {version}"));
            assert_eq!(
                (calls() - before) / FILES,
                per_file,
                "{line} over {version}"
            );
        }
    }
}

//! Commands under `ulimit -f`.

use flitfs_test_support::{flitfs, pattern};

use crate::fixture::Fixture;

#[test]
fn a_write_past_the_limit_is_an_error_and_leaves_no_temporary_file() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/tree/long", pattern(3 << 20));
    fixture.put("export/tree/short", pattern(200_000));
    fixture.put("export/tree/tiny", "fits");
    for (line, redirection) in [
        ("cp -r @/tree copied", ""),
        ("sync @/tree synced", ""),
        ("cat @/tree/long", ">output"),
    ] {
        let script = format!(r#"ulimit -f 100; exec "$@" {redirection}"#);
        let limited = flitfs!("sh", "-c", &script, "sh");
        let output = fixture.command_from(limited, line).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{line}: {stderr}");
        assert!(stderr.contains("File too large"), "{line}: {stderr}");
    }
    for dir in ["copied", "synced"] {
        assert_eq!(fixture.count(dir), 1);
        assert_eq!(fixture.get(&format!("{dir}/tiny")), "fits");
    }
}

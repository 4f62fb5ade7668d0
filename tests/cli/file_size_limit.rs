//! Commands under `ulimit -f`.

use std::process::Command;

use crate::fixture::{Fixture, pattern};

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
        let flitfs = fixture.command(line);
        let output = Command::new("sh")
            .args([
                "-c",
                &format!(r#"ulimit -f 100; exec "$@" {redirection}"#),
                "sh",
            ])
            .arg(flitfs.get_program())
            .args(flitfs.get_args())
            .current_dir(fixture.path(""))
            .output()
            .unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{line}: {said}");
        assert!(said.contains("File too large"), "{line}: {said}");
    }
    for dir in ["copied", "synced"] {
        assert_eq!(fixture.count(dir), 1);
        assert_eq!(fixture.get(&format!("{dir}/tiny")), "fits");
    }
}

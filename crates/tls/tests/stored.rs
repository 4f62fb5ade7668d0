//! Key directories that earlier versions have stored, and that people have edited.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use flitfs_tls::{KeyDirectory, PublicKey};
use tempfile::TempDir;

/// The fixture's key is the first of RFC 8032 §7.1, so it is nobody's secret. `openssl pkey` wrote
/// the file, and this is the RFC's public half in base64url.
const KEY: &str = "ed25519:11qYAYKxCrfVS_7TyWQHOg7hcvPapiMlrwIaaPcHURo";
const FILES: [&str; 3] = [
    "key",
    "known_servers/node1.example:2049",
    "known_servers/::1:12049",
];

/// A copy of the fixture, in which `edit` has rewritten each file.
fn keys_1(edit: fn(&str) -> String) -> (TempDir, KeyDirectory) {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/keys-1");
    let copy = TempDir::new().unwrap();
    fs::create_dir(copy.path().join("known_servers")).unwrap();
    for file in FILES {
        let path = copy.path().join(file);
        fs::write(
            &path,
            edit(&fs::read_to_string(fixture.join(file)).unwrap()),
        )
        .unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o600)).unwrap();
    }
    let directory = KeyDirectory::new(copy.path());
    (copy, directory)
}

#[test]
fn format_1_opens_as_it_was_stored_and_as_an_editor_leaves_it() {
    let key: PublicKey = KEY.parse().unwrap();
    let edits: [fn(&str) -> String; 4] = [
        str::to_owned,
        |text| text.trim_end().to_owned(),
        |text| text.replace('\n', "\r\n"),
        |text| format!("\u{feff}# From the login node\n\n{text}\n"),
    ];
    for edit in edits {
        let (_copy, directory) = keys_1(edit);
        assert_eq!(directory.key().unwrap().public().to_string(), KEY);
        let known = |host, port| directory.known_server(host, port).unwrap();
        assert_eq!(known("Node1.example.", 2049), Some(key));
        assert_eq!(known("::1", 12049), Some(key));
        assert_eq!(known("node1.example", 12049), None);
    }
}

#[test]
fn a_server_is_remembered_in_format_1() {
    let (fixture, _) = keys_1(str::to_owned);
    let new = TempDir::new().unwrap();
    KeyDirectory::new(new.path())
        .remember_server("node1.example", 2049, KEY.parse().unwrap())
        .unwrap();
    let read = |dir: &TempDir| fs::read(dir.path().join(FILES[1])).unwrap();
    assert_eq!(read(&new), read(&fixture));
}

#[test]
fn a_damaged_entry_is_an_error_and_not_an_unknown_server() {
    let damages: [fn(&str) -> String; 3] = [
        |_| String::new(),
        |text| text[..20].to_owned(),
        |text| text.repeat(2),
    ];
    for damage in damages {
        let (_copy, directory) = keys_1(damage);
        let error = directory.known_server("node1.example", 2049).unwrap_err();
        assert!(error.to_string().contains(FILES[1]), "{error}");
    }
}

#[test]
fn a_closed_directory_of_the_users_own_does_not_make_a_server_unknown() {
    let (copy, directory) = keys_1(str::to_owned);
    let chmod = |mode| {
        let servers = copy.path().join("known_servers");
        fs::set_permissions(servers, PermissionsExt::from_mode(mode)).unwrap();
    };
    chmod(0o600);
    let known = directory.known_server("node1.example", 2049);
    chmod(0o700);
    // Root reads it all the same, and anybody else gets an error.
    assert!(!matches!(known, Ok(None)));
}

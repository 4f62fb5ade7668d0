//! The client against servers that are odd, failing or hostile.

mod cookies;
mod errno;
mod new_names;
mod paths;
mod second_run;
mod server;

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::sync::Arc;

use flitfs_client::{Cause, Client, Error, Location, Result, Transfer};
use flitfs_nfs::Request;
use flitfs_nfs::v3::FileType::{Directory, Fifo, Regular, Symlink};
use flitfs_nfs::v3::{self, Status};
use flitfs_test_support::pattern;
use parking_lot::Mutex;
use server::{Faults, Files, ScriptedServer, TOP, TRANSFER_BYTES};
use tempfile::{NamedTempFile, tempdir};

/// Does `act` before the `nth` call of `P`, counted from 1.
fn on_call<P: Request>(
    nth: usize,
    mut act: impl FnMut(&mut Files) -> Option<Status> + Send + 'static,
) -> Faults {
    let hook = move |files: &mut Files, number| {
        let count = files.log.iter().filter(|&&n| n == P::NUMBER).count();
        (number == P::NUMBER && count == nth).then(|| act(files))?
    };
    Faults {
        before: Some(Box::new(hook)),
        ..Faults::default()
    }
}

fn restart(files: &mut Files) -> Option<Status> {
    files.restart();
    None
}

fn download(client: &Client, from: &str, to: &Path) -> Transfer {
    Transfer::new(Location::remote(client, from), Location::local(to)).recursive(true)
}

fn upload(client: &Client, source: &NamedTempFile) -> Transfer {
    let dest = Location::remote(client, "/export/file");
    Transfer::new(Location::local(source.path()), dest)
}

fn local_file(data: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, data).unwrap();
    file
}

/// Runs a copy to its end, and returns the failures on the way.
async fn failures_of(transfer: Transfer) -> Vec<Error> {
    let failures = Arc::new(Mutex::new(Vec::new()));
    let sink = failures.clone();
    let transfer = transfer.keep_going(move |error| sink.lock().push(error));
    let error = transfer.run().await.unwrap_err();
    let failures = std::mem::take(&mut *failures.lock());
    assert!(matches!(error.cause(), &Cause::Incomplete(n) if n == failures.len() as u64));
    failures
}

fn local_names(dir: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    let mut names: Vec<_> = fs::read_dir(dir).unwrap().flat_map(name).collect();
    names.sort();
    names
}

async fn remote_names(client: &Client) -> Result<Vec<String>> {
    let mut entries = client.read_dir("/export").await?;
    let mut names = Vec::new();
    while let Some(entry) = entries.next().await {
        names.push(entry?.name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

fn add_numbered(server: &ScriptedServer, dir: usize, count: usize) -> Vec<String> {
    let names: Vec<_> = (0..count).map(|n| format!("{n:03}")).collect();
    for name in &names {
        server.files().add(dir, name.as_bytes(), Regular, b"data");
    }
    names
}

/// Uploads `len` bytes, and checks that they would survive a crash the moment that succeeds.
async fn assert_upload_is_durable(faults: Faults, len: usize) -> ScriptedServer {
    let server = ScriptedServer::start(faults);
    let data = pattern(len);
    let source = local_file(&data);
    let transfer = upload(&server.connect().await, &source);
    let progress = transfer.run().await.unwrap();
    assert_eq!((progress.files, progress.bytes), (1, len as u64));
    let files = server.files();
    assert!(files.nodes[files.find(TOP, b"file").unwrap()].stable == data);
    assert_eq!(files.nodes[TOP].entries.len(), 1);
    drop(files);
    server
}

const LONG: usize = 9 * TRANSFER_BYTES + 1;

#[tokio::test]
async fn data_lost_in_a_restart_is_sent_again() {
    assert_upload_is_durable(on_call::<v3::Write>(4, restart), LONG).await;
    assert_upload_is_durable(on_call::<v3::Commit>(1, restart), LONG).await;
}

#[tokio::test]
async fn a_copy_ends_even_if_the_server_restarts_before_every_call() {
    let faults = Faults {
        before: Some(Box::new(|files, _| restart(files))),
        ..Faults::default()
    };
    assert_upload_is_durable(faults, LONG).await;
}

#[tokio::test]
async fn a_stable_write_that_is_answered_as_unstable_is_committed() {
    for len in [100, LONG] {
        let faults = Faults {
            unstable_only: true,
            ..on_call::<v3::Commit>(1, restart)
        };
        assert_upload_is_durable(faults, len).await;
    }
}

#[tokio::test]
async fn sync_says_when_writes_were_lost() {
    let server = ScriptedServer::start(on_call::<v3::Commit>(1, restart));
    let client = server.connect().await;
    let file = client.create_new("/export/f", 0o644).await.unwrap();
    file.write_at(0, "data").await.unwrap();
    let error = file.sync().await.unwrap_err();
    assert!(matches!(error.cause(), Cause::WritesLost));
    file.write_at(0, "data").await.unwrap();
    file.sync().await.unwrap();
    assert_eq!(server.files().nodes[1].stable, b"data");
}

#[tokio::test]
async fn a_short_file_takes_four_calls_up_and_one_down() {
    let server = assert_upload_is_durable(Faults::default(), 100).await;
    let log = std::mem::take(&mut server.files().log);
    let last: Vec<_> = log
        .into_iter()
        .skip_while(|&n| n != v3::Create::NUMBER)
        .collect();
    let create = v3::Create::NUMBER;
    let write = v3::Write::NUMBER;
    assert_eq!(
        last,
        [create, write, v3::SetAttr::NUMBER, v3::Rename::NUMBER]
    );

    let client = server.connect().await;
    let dest = tempdir().unwrap();
    download(&client, "/export", dest.path())
        .run()
        .await
        .unwrap();
    assert!(
        server
            .files()
            .log
            .ends_with(&[v3::ReadDirPlus::NUMBER, v3::Read::NUMBER])
    );
}

#[tokio::test]
async fn copies_work_with_short_transfers_and_no_optional_attributes() {
    for len in [0, 1, 3000, TRANSFER_BYTES, LONG] {
        let faults = Faults {
            short: Some(1001),
            omits_optional_results: true,
            ..Faults::default()
        };
        let server = assert_upload_is_durable(faults, len).await;
        let client = server.connect().await;
        let dest = tempdir().unwrap();
        let transfer = download(&client, "/export/.", dest.path());
        transfer.run().await.unwrap();
        assert!(fs::read(dest.path().join("file")).unwrap() == pattern(len));
    }
}

#[tokio::test]
async fn transfers_that_make_no_progress_are_errors() {
    let server = ScriptedServer::start(Faults {
        short: Some(0),
        ..Faults::default()
    });
    server.files().add(TOP, b"f", Regular, b"data");
    let file = server.connect().await.open("/export/f").await.unwrap();
    let read = file.read_at(0, 4).await.unwrap_err();
    let write = file.write_at(0, "data").await.unwrap_err();
    assert_eq!([read.kind(), write.kind()], [ErrorKind::InvalidData; 2]);
}

#[tokio::test]
async fn a_call_that_gets_jukebox_is_made_again() {
    assert_upload_is_durable(on_call::<v3::Write>(2, |_| Some(Status::JUKEBOX)), LONG).await;
}

#[tokio::test]
async fn a_failed_upload_leaves_the_old_file_and_no_temporary() {
    for faults in [
        on_call::<v3::Write>(3, |_| Some(Status::NOSPC)),
        on_call::<v3::Commit>(1, |_| Some(Status::IO)),
        on_call::<v3::SetAttr>(1, |_| Some(Status::IO)),
        on_call::<v3::Rename>(1, |_| Some(Status::IO)),
    ] {
        let server = ScriptedServer::start(faults);
        let source = local_file(&pattern(LONG));
        let old = server.files().add(TOP, b"file", Regular, b"old");
        let transfer = upload(&server.connect().await, &source);
        let error = transfer.run().await.unwrap_err();
        assert!(error.to_string().contains("/export/file: "), "{error}");
        assert_eq!(server.files().nodes[TOP].entries, [(b"file".into(), old)]);
    }
}

#[tokio::test]
async fn a_dropped_copy_has_cleaned_up_once_the_client_is_closed() {
    let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
    let server = ScriptedServer::start(Faults {
        before: Some(Box::new(move |_, number| {
            (number == v3::Write::NUMBER).then(|| tell.send(()))?.ok()?;
            Some(Status::JUKEBOX)
        })),
        ..Faults::default()
    });
    let client = server.connect().await;
    let source = local_file(&pattern(LONG));
    tokio::select! {
        result = upload(&client, &source).run() => panic!("it ended with {result:?}"),
        _ = told.recv() => assert_eq!(server.files().nodes[TOP].entries.len(), 1),
    }
    client.close().await;
    assert_eq!(server.files().nodes[TOP].entries, []);
}

#[tokio::test]
async fn a_source_that_changes_is_not_passed_off_as_copied() {
    let changes: [fn(&mut server::Node); 3] = [
        |node| node.data.truncate(100),
        |node| node.data.push(0),
        |node| node.mtime += 1,
    ];
    for (change, omits_optional_results) in
        changes.into_iter().flat_map(|c| [(c, false), (c, true)])
    {
        let faults = on_call::<v3::Read>(5, move |files| {
            change(&mut files.nodes[1]);
            None
        });
        let server = ScriptedServer::start(Faults {
            omits_optional_results,
            ..faults
        });
        let dest = tempdir().unwrap();
        server.files().add(TOP, b"f", Regular, &pattern(LONG));
        let transfer = download(&server.connect().await, "/export/f", dest.path());
        let error = transfer.run().await.unwrap_err();
        assert!(matches!(error.cause(), Cause::SourceChanged), "{error}");
        assert_eq!(local_names(dest.path()), [""; 0]);
    }
}

#[tokio::test]
async fn a_local_source_that_is_longer_than_it_claims_is_an_error() {
    let server = ScriptedServer::start(Faults::default());
    let dest = Location::remote(&server.connect().await, "/export");
    let transfer = Transfer::new(Location::local("/proc/version"), dest);
    let error = transfer.run().await.unwrap_err();
    assert!(matches!(error.cause(), Cause::SourceChanged), "{error}");
}

#[tokio::test]
async fn hostile_names_write_nothing_outside_the_destination() {
    let server = ScriptedServer::start(Faults::default());
    let around = tempdir().unwrap();
    let absolute = format!("{}/absolute", around.path().display());
    let bad = ["../up", "a/b", "", "nul\0", "sub/", "./x", &absolute];
    for name in bad.into_iter().chain([".", "..", "good"]) {
        server.files().add(TOP, name.as_bytes(), Regular, b"data");
    }
    let dest = around.path().join("dest");
    let failures = failures_of(download(&server.connect().await, "/export", &dest)).await;
    assert_eq!(failures.len(), bad.len());
    assert!(
        failures
            .iter()
            .all(|e| matches!(e.cause(), Cause::BadName(_)))
    );
    assert_eq!(local_names(around.path()), ["dest"]);
    assert_eq!(local_names(&dest), ["good"]);
}

#[tokio::test]
async fn no_symlink_is_written_through_whether_listed_or_already_there() {
    let server = ScriptedServer::start(Faults::default());
    let (dest, outside) = (tempdir().unwrap(), tempdir().unwrap());
    let victim = outside.path().join("victim");
    fs::write(&victim, "safe").unwrap();
    symlink(&outside, dest.path().join("old-dir")).unwrap();
    symlink(&victim, dest.path().join("old-file")).unwrap();
    {
        let mut files = server.files();
        let bytes = |path: &Path| path.as_os_str().as_encoded_bytes().to_vec();
        files.add(TOP, b"new-dir", Symlink, &bytes(outside.path()));
        files.add(TOP, b"new-file", Symlink, &bytes(&victim));
        for age in ["old", "new"] {
            files.add(TOP, format!("{age}-file").as_bytes(), Regular, b"evil");
            let dir = files.add(TOP, format!("{age}-dir").as_bytes(), Directory, b"");
            files.add(dir, b"victim", Regular, b"evil");
        }
    }
    let before = fs::metadata(&outside).unwrap().modified().unwrap();
    failures_of(download(&server.connect().await, "/export/.", dest.path())).await;
    assert_eq!(fs::read(&victim).unwrap(), b"safe");
    assert_eq!(fs::metadata(&outside).unwrap().modified().unwrap(), before);
    assert_eq!(fs::read(dest.path().join("old-file")).unwrap(), b"evil");
}

#[tokio::test]
async fn no_listing_gets_anything_outside_the_destination_deleted() {
    let server = ScriptedServer::start(Faults::default());
    let client = server.connect().await;
    let around = tempdir().unwrap();
    let [dest, outside] = ["dest", "outside"].map(|name| around.path().join(name));
    for dir in [&dest, &outside] {
        fs::create_dir(dir).unwrap();
        fs::write(dir.join("old"), "old").unwrap();
    }
    let top = {
        let mut files = server.files();
        let top = files.add(TOP, b"top", Directory, b"");
        for name in ["..", "../outside", "twice"] {
            files.add(top, name.as_bytes(), Symlink, b"../outside");
            files.add(top, name.as_bytes(), Directory, b"");
        }
        top
    };
    let sync = |from, to| Transfer::sync(from, to).delete(true);
    let remote = || Location::remote(&client, "/export/top");
    failures_of(sync(remote(), Location::local(&dest))).await;
    assert_eq!(local_names(&outside), ["old"]);
    // The listing had names that could not be used, so it does not show what the source lacks.
    assert_eq!(local_names(&dest), ["old", "twice"]);

    // As a destination, the server is never asked to remove such a name.
    fs::remove_file(outside.join("old")).unwrap();
    failures_of(sync(Location::local(&outside), remote())).await;
    let files = server.files();
    let left = files.nodes[top].entries.iter();
    assert_eq!(left.filter(|(name, _)| name.starts_with(b"..")).count(), 4);
}

#[tokio::test]
async fn a_stream_is_sent_again_after_a_restart() {
    let server = ScriptedServer::start(on_call::<v3::Commit>(1, restart));
    let dest = Location::remote(&server.connect().await, "/export/file");
    let stream = std::io::Cursor::new(pattern(LONG));
    let transfer = Transfer::from_reader(stream, 0o644.into(), dest);
    assert_eq!(transfer.run().await.unwrap().bytes, LONG as u64);
    let files = server.files();
    assert!(files.nodes[files.find(TOP, b"file").unwrap()].stable == pattern(LONG));
}

#[tokio::test]
async fn loops_and_special_files_are_reported_and_the_rest_is_copied() {
    let server = ScriptedServer::start(Faults::default());
    let dest = tempdir().unwrap();
    let dir = server.files().add(TOP, b"dir", Directory, b"");
    server.files().nodes[dir].entries.push((b"top".into(), TOP));
    server.files().add(TOP, b"pipe", Fifo, b"");
    server.files().add(TOP, b"rest", Regular, b"data");
    let failures = failures_of(download(&server.connect().await, "/export/.", dest.path())).await;
    let has = |text: &str| failures.iter().any(|e| e.to_string().contains(text));
    assert!(
        has("/dir/top: the directory contains itself"),
        "{failures:?}"
    );
    assert!(has("/pipe: is a named pipe"), "{failures:?}");
    assert_eq!(local_names(dest.path()), ["dir", "rest"]);
}

#[tokio::test]
async fn another_users_program_loses_its_set_id_bits() {
    let server = ScriptedServer::start(Faults::default());
    let dest = tempdir().unwrap();
    let file = server.files().add(TOP, b"f", Regular, b"data");
    server.files().nodes[file].mode = 0o6755;
    let transfer = download(&server.connect().await, "/export/f", dest.path());
    transfer.run().await.unwrap();
    let mode = fs::metadata(dest.path().join("f")).unwrap().mode();
    assert_eq!(mode & 0o7777, 0o755);
}

#[tokio::test]
async fn a_sync_resumes_only_from_what_has_outlasted_restarts() {
    const SEGMENT_BYTES: usize = 8 << 20;
    // The first segment is sent twice. The second is cut short, and lost too.
    let per_segment = SEGMENT_BYTES / TRANSFER_BYTES;
    let mut writes = 0;
    let hook = move |files: &mut Files, number| {
        writes += usize::from(number == v3::Write::NUMBER);
        let is_nth = |nth| number == v3::Write::NUMBER && writes == nth;
        if is_nth(per_segment / 2) {
            files.restart();
        }
        is_nth(2 * per_segment + 20).then_some(Status::IO)
    };
    let server = ScriptedServer::start(Faults {
        before: Some(Box::new(hook)),
        ..Faults::default()
    });
    let data = pattern(TRANSFER_BYTES + 1).repeat(per_segment + 30);
    let source = local_file(&data);
    let sync = async || {
        let client = server.connect().await;
        let dest = Location::remote(&client, "/export/file");
        let done = Transfer::sync(Location::local(source.path()), dest)
            .run()
            .await;
        client.close().await;
        done
    };
    sync().await.unwrap_err();
    server.files().restart();
    assert_eq!(sync().await.unwrap().bytes_kept, SEGMENT_BYTES as u64);
    let files = server.files();
    assert_eq!(files.nodes[TOP].entries.len(), 1);
    assert!(files.nodes[files.find(TOP, b"file").unwrap()].stable == data);
}

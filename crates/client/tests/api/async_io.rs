//! A file as tokio's `AsyncRead`, `AsyncWrite` and `AsyncSeek`.

use std::future::poll_fn;
use std::io::{ErrorKind, SeekFrom};
use std::pin::pin;
use std::task::Poll;

use flitfs_client::mount::Credential;
use flitfs_client::{Cause, Version};
use futures_util::{FutureExt, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use crate::local_export::{LocalExport, OTHER_USER, in_each_version};

#[tokio::test]
async fn reads_writes_and_seeks_match_those_of_a_local_file() {
    use std::io::{Read, Seek, Write};
    in_each_version(async |served| {
        let mut remote = served.client.create_new("/file", 0o644).await.unwrap();
        let mut local = tempfile::tempfile().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut data = vec![0; random.usize(..5000)];
            match random.u8(..3) {
                0 => {
                    random.fill(&mut data);
                    local.write_all(&data).unwrap();
                    remote.write_all(&data).await.unwrap();
                }
                1 => {
                    let len = local.read(&mut data).unwrap();
                    let expected = data[..len].to_vec();
                    data.fill(0);
                    let len = remote.read(&mut data).await.unwrap();
                    assert_eq!(data[..len], expected);
                }
                _ => {
                    let by = random.i64(-9000..3000);
                    let choices = [
                        SeekFrom::Start(by.unsigned_abs()),
                        SeekFrom::Current(by),
                        SeekFrom::End(by),
                    ];
                    let to = random.choice(choices).unwrap();
                    let expected = local.seek(to).map_err(|error| error.kind());
                    assert_eq!(
                        remote.seek(to).await.map_err(|error| error.kind()),
                        expected
                    );
                }
            }
        }
        remote.shutdown().await.unwrap();
        let mut expected = Vec::new();
        local.rewind().unwrap();
        local.read_to_end(&mut expected).unwrap();
        assert!(served.read("file") == expected);
        let chunks: Vec<_> = remote.chunks().await.unwrap().try_collect().await.unwrap();
        assert!(chunks.concat() == expected);
    })
    .await;
}

#[tokio::test]
async fn a_write_is_seen_by_later_calls_and_outlasts_the_drop_of_its_file() {
    in_each_version(async |served| {
        let mut file = served.client.create_new("/file", 0o644).await.unwrap();
        file.write_all(b"first").await.unwrap();
        assert_eq!(file.read_at(0, 9).await.unwrap(), "first");
        let long = vec![7; 2 * served.client.write_bytes_max() + 1];
        file.write_all(&long).await.unwrap();
        drop(file);
        served.client.close().await;
        assert!(served.read("file") == [b"first", &long[..]].concat());
    })
    .await;
}

#[tokio::test]
async fn a_failed_write_is_reported_once_by_the_next_write_flush_shutdown_or_sync() {
    in_each_version(async |served| {
        served.write("file", "old");
        served.chmod("file", 0o644);
        let other_user = Credential::new(OTHER_USER, OTHER_USER, &[]);
        let other_user = served.mount().with_credential(other_user);
        let open = other_user.open_deferred(&served.lookup("file").await);
        let mut file = flitfs_client::File::new(&served.client, "/file", open);
        for next in ["write", "flush", "shutdown", "sync"] {
            file.write_all(b"new").await.unwrap();
            let reported = match next {
                "write" => file.write_all(b"more").await,
                "flush" => file.flush().await,
                "shutdown" => file.shutdown().await,
                _ => file.sync().await.map_err(Into::into),
            };
            assert_eq!(
                reported.unwrap_err().kind(),
                ErrorKind::PermissionDenied,
                "{next}"
            );
            file.flush().await.unwrap();
        }
        assert_eq!(served.read("file"), b"old");
    })
    .await;
}

#[tokio::test]
async fn an_abandoned_read_loses_no_data() {
    let served = LocalExport::new(Version::V4_2).await;
    served.write("file", "0123456789");
    let mut file = served.client.open("/file").await.unwrap();
    assert!(file.read(&mut [0; 8]).now_or_never().is_none());
    assert_eq!(file.read_u8().await.unwrap(), b'0');
    assert!(file.read(&mut [0; 8]).now_or_never().is_none());
    file.write_all(b"ab").await.unwrap();
    let mut rest = String::new();
    file.read_to_string(&mut rest).await.unwrap();
    assert_eq!(rest, "3456789");
    assert_eq!(served.read("file"), b"0ab3456789");
}

#[tokio::test]
async fn an_abandoned_read_does_not_hide_a_later_write_at() {
    let served = LocalExport::new(Version::V4_2).await;
    let mut file = served.client.create_new("/file", 0o644).await.unwrap();
    file.write_at(0, "old").await.unwrap();
    abandon_when_answered(file.read(&mut [0; 3])).await;
    file.write_at(0, "new").await.unwrap();
    let mut contents = String::new();
    file.read_to_string(&mut contents).await.unwrap();
    assert_eq!(contents, "new");
}

#[tokio::test]
async fn an_abandoned_shutdown_hides_no_lost_write() {
    let mut served = LocalExport::new(Version::V3).await;
    let mut file = served.client.create_new("/file", 0o644).await.unwrap();

    file.write_at(0, "before").await.unwrap();
    served.restart();
    abandon_when_answered(file.shutdown()).await;
    let error = file.sync().await.unwrap_err();
    assert!(matches!(error.cause(), Cause::WritesLost), "{error}");

    abandon_when_answered(file.shutdown()).await;
    file.write_at(0, "after").await.unwrap();
    served.restart();
    file.shutdown().await.unwrap_err();
}

/// Starts `operation`, and drops it when it is woken, before it has seen its result.
async fn abandon_when_answered(operation: impl Future) {
    let mut operation = pin!(operation);
    let mut has_started = false;
    poll_fn(|cx| {
        if !has_started {
            has_started = true;
            assert!(operation.as_mut().poll(cx).is_pending());
            return Poll::Pending;
        }
        Poll::Ready(())
    })
    .await;
}

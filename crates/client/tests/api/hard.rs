//! A hard client, whose calls outwait any outage.

use std::io::{Read, Seek};
use std::sync::Arc;
use std::time::Duration;

use flitfs_client::mount::{Creation, Stability};
use flitfs_client::{Access, LockKind, Options, Transport, Version};
use flitfs_test_support::until;
use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::local_export::{LocalExport, without_hanging};

#[tokio::test]
async fn calls_wait_for_the_server_and_the_outage_is_logged_once() {
    use Transport::{Iwarp, Roce, Tcp};
    use Version::{V3, V4_2};
    for (transport, version) in [(Tcp, V3), (Tcp, V4_2), (Roce, V4_2), (Iwarp, V3)] {
        let log = Arc::new(tempfile::tempfile().unwrap());
        let subscriber = tracing_subscriber::fmt().with_writer(log.clone());
        let _logging = tracing::subscriber::set_default(subscriber.finish());

        let mut served = hard(transport, version).await;
        served.write("file", "old");
        let file = served.open("file").await;
        served.stop();
        let mut write = Box::pin(file.write(0, "new".into(), Stability::Stable));
        assert!(timeout(3 * SHORT_TIMEOUT, &mut write).await.is_err());
        served.start();
        without_hanging(write).await.unwrap();
        assert_eq!(served.read("file"), b"new");
        served.client.close().await;

        let mut text = String::new();
        (&*log).rewind().unwrap();
        (&*log).read_to_string(&mut text).unwrap();
        let counts = ["is not responding", "is back"].map(|words| text.matches(words).count());
        assert_eq!(counts, [1, 1], "{transport}, version {version}: {text}");
    }
}

#[tokio::test]
async fn dropped_calls_do_not_pile_up_and_the_client_closes_in_an_outage() {
    let mut served = hard(Transport::Tcp, Version::V4_2).await;
    served.write("file", "");
    let file = served.open("file").await;
    let mount = served.mount().clone();
    served.stop();
    for _ in 0..2000 {
        let unopened = mount.open_unchecked(file.handle());
        let owner = file.new_lock_owner();
        assert!(mount.metadata(file.handle()).now_or_never().is_none());
        assert!(
            unopened
                .open_now(Access::Read, true)
                .now_or_never()
                .is_none()
        );
        assert!(owner.lock(.., LockKind::Shared).now_or_never().is_none());
        let create = mount.create(mount.root(), "new".as_ref(), 0o644, Creation::Exclusive);
        assert!(create.now_or_never().is_none());
        tokio::task::yield_now().await;
    }
    let tasks = || Handle::current().metrics().num_alive_tasks();
    until(async || tasks() < 1000).await;

    let waiting = mount.metadata(file.handle());
    let closed = async { tokio::join!(waiting, served.client.close_now()).0 };
    without_hanging(closed).await.unwrap_err();
    until(async || tasks() == 0).await;
}

async fn hard(transport: Transport, version: Version) -> LocalExport {
    let mut options = Options::default();
    options.transport = Some(transport);
    options.nfs_version = Some(version);
    options.timeout = SHORT_TIMEOUT;
    options.hard = true;
    LocalExport::with_options(options).await
}

const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

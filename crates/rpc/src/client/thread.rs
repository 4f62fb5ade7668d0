//! Runs a client's connection on a thread of its own.

use std::thread;

use tokio::runtime::Builder;
use tokio::sync::oneshot;

use crate::Error;

/// Starts a thread that awaits `connect`, hands over the client that it yields, and then runs the
/// driver that it yields. The thread ends with the driver, or when this future is dropped.
pub(super) async fn start<C, D>(
    connect: impl Future<Output = Result<(C, D), Error>> + Send + 'static,
) -> Result<C, Error>
where
    C: Send + 'static,
    D: Future<Output = ()>,
{
    let (mut sender, connected) = oneshot::channel();
    let run = move || {
        let runtime = match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime,
            Err(error) => return drop(sender.send(Err(error.into()))),
        };
        runtime.block_on(async {
            let connected = tokio::select! {
                connected = connect => connected,
                () = sender.closed() => return,
            };
            match connected {
                Ok((client, driver)) => {
                    // If nobody takes the client, it is dropped here, which stops the driver.
                    drop(sender.send(Ok(client)));
                    driver.await;
                }
                Err(error) => drop(sender.send(Err(error))),
            }
        });
    };
    thread::Builder::new()
        .name("flitfs-conn".into())
        .spawn(run)?;
    connected.await.map_err(|_| Error::Closed)?
}

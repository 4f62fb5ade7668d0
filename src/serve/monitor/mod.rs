//! `flitfs serve --metrics`: `/metrics` and `/health`, on a thread that serves no NFS.

mod exposition;
mod http;

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use flitfs_runtime::TcpListener;
use flitfs_server::{HealthCheck, Server};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::registry::Registry;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::time::timeout;

use self::exposition::Exposition;
use self::http::Response;

/// The metrics endpoint before it answers. Its port is bound before the server starts, so that a
/// port in use is reported early.
pub(super) struct Monitor {
    listener: TcpListener,
    pub(super) addr: SocketAddr,
    runtime: Runtime,
}

/// The endpoint answers until this is dropped.
pub(super) struct MonitorGuard {
    _stop: oneshot::Sender<()>,
}

impl Monitor {
    pub(super) fn bind(addr: SocketAddr) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let _entered = runtime.enter();
        let listener = TcpListener::bind(addr)
            .with_context(|| format!("cannot listen on --metrics {addr}"))?;
        Ok(Self {
            addr: listener.local_addr()?,
            listener,
            runtime,
        })
    }

    pub(super) fn start(self, server: &Server) -> Result<MonitorGuard> {
        let metrics = server.metrics().context("the server keeps no metrics")?;
        let mut registry = Registry::with_prefix("flitfs");
        registry.register_collector(Box::new(Exposition(metrics)));
        let health = server.pulse();
        let pages = Arc::new(Pages { registry, health });
        let answering = http::serve(self.listener, move |path| pages.clone().get(path));
        self.runtime.spawn(answering);
        let (_stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("flitfs-metrics".to_owned());
        thread.spawn(move || self.runtime.block_on(stopped))?;
        Ok(MonitorGuard { _stop })
    }
}

struct Pages {
    registry: Registry,
    health: Arc<HealthCheck>,
}

impl Pages {
    async fn get(self: Arc<Self>, path: String) -> Response {
        match &*path {
            "/metrics" => {
                let mut text = String::new();
                prometheus_text::encode(&mut text, &self.registry)
                    .expect("a string takes anything");
                Response::new("200 OK", text).with_type(PROMETHEUS_TEXT)
            }
            "/health" => match timeout(HEALTH_CHECK_TIMEOUT, self.health.is_alive()).await {
                Ok(true) => Response::new("200 OK", "ok\n"),
                _ => Response::new("503 Service Unavailable", "an event loop does not answer\n"),
            },
            _ => Response::new("404 Not Found", "try /metrics or /health\n"),
        }
    }
}

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

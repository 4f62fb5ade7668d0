//! `flitfs rdma`: the latency and bandwidth of a bare connection.

mod args;
mod protocol;
mod requester;
mod responder;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use flitfs_rdma::{Connection, Error, Listener, Provider};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

pub(crate) use self::args::Args;
use self::args::{Connect, Listen, LoadArgs, Loopback, Role, name};
use self::protocol::PeerCounters;
use self::requester::Requester;
use crate::output;
use crate::signals::Signals;

pub(crate) fn run(args: Args) -> Result<()> {
    runtime()?.block_on(async {
        let mut signals = Signals::stop()?;
        let _capture = args.fabric().start_capture()?;
        let is_listener = matches!(args.role, Role::Listen(_));
        let work = async {
            match &args.role {
                Role::Listen(args) => listen(args).await,
                Role::Connect(args) => connect(args).await,
                Role::Loopback(args) => loopback(args).await,
            }
        };
        let signal = tokio::select! {
            result = work => return result,
            signal = signals.next() => signal,
        };
        if !is_listener {
            signal.end_process()?;
        }
        Ok(())
    })
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

async fn listen(args: &Listen) -> Result<()> {
    let ip = args.listen.to_canonical();
    let provider = args.fabric.provider();
    ensure!(
        ip.is_loopback() || !args.allow.is_empty(),
        "listening on {ip} would let nobody in; name the clients with --allow ADDR|CIDR"
    );
    let config = responder::configure(args.ports.config(&args.fabric), provider);
    let addr = SocketAddr::new(ip, args.ports.rdma_port);
    let listener = Listener::bind(provider, addr, &config, &[]).map_err(|error| match error {
        Error::UdpPortTaken { .. } | Error::OpaPortTaken { .. } => {
            anyhow!("{error}; choose another with {}", args.fabric.port_option())
        }
        _ => anyhow!(error).context(format!("cannot listen for {provider} on {addr}")),
    })?;
    let udp_port = listener
        .udp_port()
        .map(|port| format!(" {} {port}", args.fabric.port_option()));
    output::write(format!(
        "flitfs rdma connect {} --transport {provider} --rdma-port {}{}\n",
        if ip.is_unspecified() {
            "HOST".to_owned()
        } else {
            ip.to_string()
        },
        listener.local_addr().port(),
        udp_port.unwrap_or_default(),
    ))
    .await?;
    let allowed = args.allow.iter().flat_map(|allowed| &allowed.networks);
    match responder::serve(listener, allowed.copied().collect()).await? {}
}

async fn connect(args: &Connect) -> Result<()> {
    let host = args.host.trim_matches(['[', ']']);
    let found = tokio::net::lookup_host((host, args.ports.rdma_port)).await;
    let found = found.with_context(|| format!("cannot find the host {host:?}"))?;
    // A listener's default is 127.0.0.1, and `localhost` often has ::1 first.
    let addr = found
        .min_by_key(SocketAddr::is_ipv6)
        .context("the host has no address")?;
    measure(
        args.fabric.provider(),
        addr,
        args.ports.config(&args.fabric),
        &args.load,
    )
    .await
}

/// Runs each end on a thread of its own, as if the two were on separate machines.
async fn loopback(args: &Loopback) -> Result<()> {
    let provider = args.fabric.provider();
    let ip = IpAddr::from(Ipv4Addr::LOCALHOST);
    let mut config = responder::configure(args.fabric.config(0, 0), provider);
    // `--lid` applies to the connecting end only.
    config.opa.lid = None;
    let (_stop, stopped) = oneshot::channel::<()>();
    let (sender, listener) = oneshot::channel();
    let other = runtime()?;
    let loops = [other.handle().clone()];
    thread::spawn(move || {
        other.block_on(async {
            let serve = async { responder::serve(listener.await?, Vec::new()).await };
            tokio::select! {
                Err(error) = serve => tracing::debug!("the listening end has stopped: {error}"),
                _ = stopped => {}
            }
        });
    });
    let listener = Listener::bind(provider, (ip, 0).into(), &config, &loops)?;
    let addr = listener.local_addr();
    let port = listener.udp_port().unwrap_or_default();
    drop(sender.send(listener));
    measure(provider, addr, args.fabric.config(port, port), &args.load).await
}

async fn measure(
    provider: Provider,
    addr: SocketAddr,
    mut config: flitfs_rdma::Config,
    load: &LoadArgs,
) -> Result<()> {
    let parameters = load.parameters()?;
    let depth = load.depth.into();
    config.unreliable = load.is_unreliable();
    config.peer_timeout = load.timeout;
    config.connect_timeout = config.connect_timeout.min(load.timeout);
    requester::configure(&mut config, parameters, depth);
    let connection = Connection::connect(provider, addr, &config, &parameters.encode()).await;
    let connection = connection.with_context(|| {
        format!(
            "cannot connect to {addr} for {}",
            name(load.service).to_uppercase()
        )
    })?;

    let mut requester = Requester::new(connection, parameters, load.timeout).await?;
    let single = requester.run(1, load.seconds).await?.latency_ns;
    let many = requester.run(depth, load.seconds).await?;
    let peer_counters = requester.peer_counters().await?;
    let counters = requester.connection.counters();
    let path_mtu = requester.connection.path_mtu();
    requester.connection.close().await;

    let number = |value: Option<String>| value.unwrap_or("null".into());
    let total = |count: fn(PeerCounters) -> u64| {
        number(counters.map(|ours| (count(ours.into()) + count(peer_counters)).to_string()))
    };
    let micros = |quantile| {
        let micros = single.value_at_quantile(quantile) as f64 / 1e3;
        number((!single.is_empty()).then(|| format!("{micros:.1}")))
    };
    let rate = many.latency_ns.len() as f64 / many.elapsed.as_secs_f64();
    let tid_segments = counters.map(|ours| ours.tid_write_segments + ours.tid_read_segments);
    let fields = [
        ("transport", format!("\"{provider}\"")),
        ("service", format!("\"{}\"", name(load.service))),
        ("operation", format!("\"{}\"", name(parameters.operation))),
        ("size", parameters.size.to_string()),
        ("depth", depth.to_string()),
        ("path_mtu", number(path_mtu.map(|mtu| mtu.to_string()))),
        ("p50_us", micros(0.5)),
        ("p99_us", micros(0.99)),
        ("ops_per_s", format!("{rate:.1}")),
        (
            "mib_per_s",
            format!(
                "{:.1}",
                rate * f64::from(parameters.size) / f64::from(1 << 20)
            ),
        ),
        ("checked", requester.checked.to_string()),
        ("lost", requester.lost.to_string()),
        ("retransmits", total(|counters| counters.retransmits)),
        ("rnr_naks", total(|counters| counters.rnr_naks)),
        ("drops", total(|counters| counters.drops)),
        (
            "tid_segments",
            number(tid_segments.map(|count| count.to_string())),
        ),
    ];
    output::write(output::record(&fields, load.json)).await?;
    ensure!(requester.checked > 0, "every transfer was lost");
    Ok(())
}

//! `flitfs rdma`: the latency and bandwidth of a bare connection.

mod args;
mod meter;
mod protocol;
mod source;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use flitfs_rdma::{Connection, Error, Listener, Provider};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

pub(crate) use self::args::Args;
use self::args::{Connect, End, Listen, Load, Loopback, name};
use self::meter::Meter;
use self::protocol::Tally;
use crate::output;
use crate::signals::Signals;

pub(crate) fn run(args: Args) -> Result<()> {
    runtime()?.block_on(async {
        let mut signals = Signals::new()?;
        let _capture = args.fabric().start_capture()?;
        let is_listener = matches!(args.end, End::Listen(_));
        let work = async {
            match &args.end {
                End::Listen(args) => listen(args).await,
                End::Connect(args) => connect(args).await,
                End::Loopback(args) => loopback(args).await,
            }
        };
        let signal = tokio::select! {
            result = work => return result,
            signal = signals.next() => signal,
        };
        if !is_listener {
            // Dying of the signal is what tells a shell to stop its script too.
            signal_hook::low_level::emulate_default_handler(signal)?;
        }
        Ok(())
    })
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

async fn listen(args: &Listen) -> Result<()> {
    let (ip, provider) = (args.listen.to_canonical(), args.fabric.provider());
    ensure!(
        ip.is_loopback() || !args.allow.is_empty(),
        "listening on {ip} would let nobody in; name the clients with --allow ADDR|CIDR"
    );
    let config = source::configure(args.ports.config(&args.fabric), provider);
    let addr = SocketAddr::new(ip, args.ports.rdma_port);
    let listener = Listener::bind(provider, addr, &config, &[]).map_err(|error| match error {
        Error::UdpPortTaken { .. } | Error::OpaPortTaken { .. } => {
            anyhow!("{error}; choose another with {}", args.fabric.port_option())
        }
        _ => anyhow!(error).context(format!("cannot listen for {provider} on {addr}")),
    })?;
    let udp_port =
        (listener.udp_port()).map(|port| format!(" {} {port}", args.fabric.port_option()));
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
    match source::serve(listener, args.allow.clone()).await? {}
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

/// Each end has a thread, as it would have a machine.
async fn loopback(args: &Loopback) -> Result<()> {
    let (provider, ip) = (args.fabric.provider(), IpAddr::from(Ipv4Addr::LOCALHOST));
    let mut config = source::configure(args.fabric.config(0, 0), provider);
    // `--lid` is the connecting end's.
    config.opa.lid = None;
    let (_stop, stopped) = oneshot::channel::<()>();
    let (sender, listener) = oneshot::channel();
    let other = runtime()?;
    let loops = [other.handle().clone()];
    thread::spawn(move || {
        other.block_on(async {
            let serve = async { source::serve(listener.await?, Vec::new()).await };
            tokio::select! {
                Err(error) = serve => tracing::debug!("the listening end has stopped: {error}"),
                _ = stopped => {}
            }
        });
    });
    let listener = Listener::bind(provider, (ip, 0).into(), &config, &loops)?;
    let (addr, port) = (
        listener.local_addr(),
        listener.udp_port().unwrap_or_default(),
    );
    drop(sender.send(listener));
    measure(provider, addr, args.fabric.config(port, port), &args.load).await
}

async fn measure(
    provider: Provider,
    addr: SocketAddr,
    mut config: flitfs_rdma::Config,
    load: &Load,
) -> Result<()> {
    let (terms, depth) = (load.terms()?, load.depth.into());
    (config.unreliable, config.peer_timeout) = (load.is_unreliable(), load.timeout);
    config.connect_timeout = config.connect_timeout.min(load.timeout);
    meter::configure(&mut config, terms, depth);
    let connection = Connection::connect(provider, addr, &config, &terms.encode()).await;
    let connection = connection.with_context(|| {
        format!(
            "cannot connect to {addr} for {}",
            name(load.service).to_uppercase()
        )
    })?;

    let mut meter = Meter::new(connection, terms, load.timeout).await?;
    let single = meter.run(1, load.seconds).await?.latency_ns;
    let many = meter.run(depth, load.seconds).await?;
    let theirs = meter.peer_tally().await?;
    let counters = meter.connection.counters();
    let path_mtu = meter.connection.path_mtu();
    meter.connection.close().await;

    let number = |value: Option<String>| value.unwrap_or("null".into());
    let total = |count: fn(Tally) -> u64| {
        number(counters.map(|ours| (count(ours.into()) + count(theirs)).to_string()))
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
        ("operation", format!("\"{}\"", name(terms.operation))),
        ("size", terms.size.to_string()),
        ("depth", depth.to_string()),
        ("path_mtu", number(path_mtu.map(|mtu| mtu.to_string()))),
        ("p50_us", micros(0.5)),
        ("p99_us", micros(0.99)),
        ("ops_per_s", format!("{rate:.1}")),
        (
            "mib_per_s",
            format!("{:.1}", rate * f64::from(terms.size) / f64::from(1 << 20)),
        ),
        ("checked", meter.checked.to_string()),
        ("lost", meter.lost.to_string()),
        ("retransmits", total(|tally| tally.retransmits)),
        ("rnr_naks", total(|tally| tally.rnr_naks)),
        ("drops", total(|tally| tally.drops)),
        (
            "tid_segments",
            number(tid_segments.map(|count| count.to_string())),
        ),
    ];
    output::write(output::record(&fields, load.json)).await?;
    ensure!(meter.checked > 0, "every transfer was lost");
    Ok(())
}

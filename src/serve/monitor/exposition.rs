//! The server's counters under their Prometheus names.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use flitfs_server::metrics::{Event, ExportCounts, Metrics, Timing, Totals};
use flitfs_server::{Provider, Transport};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

/// Reads the server's counters at each scrape. The families and histograms of `prometheus_client`
/// are not used for counting, because they take locks.
#[derive(Debug)]
pub(super) struct Exposition(pub(super) Arc<Metrics>);

impl Collector for Exposition {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        let calls = self.0.calls().map(|(protocol, name, timing)| {
            (vec![("protocol", protocol), ("procedure", name)], timing)
        });
        encode_timings(&mut out, "call", "RPC calls", calls.collect())?;
        let operations = self
            .0
            .operations()
            .map(|(name, timing)| (vec![("operation", name)], timing));
        encode_timings(
            &mut out,
            "nfs4_operation",
            "NFSv4 operations",
            operations.collect(),
        )?;

        let transports = Vec::from_iter(self.0.transports());
        for Family(name, kind, scope, value, help) in BY_TRANSPORT {
            let rows = transports.iter().filter(|(transport, _)| scope(*transport));
            let rows = rows.map(|(transport, totals)| {
                let name = match transport {
                    Transport::Tcp => "tcp",
                    Transport::Udp => "udp",
                    Transport::Rdma(provider) => provider.name(),
                };
                (vec![("transport", name)], value(totals))
            });
            encode_numbers(&mut out, name, help, kind, rows)?;
        }

        for (name, event, help) in EVENTS {
            let rows = [(Vec::new(), self.0.events(event))];
            encode_numbers(&mut out, name, help, COUNTER, rows)?;
        }

        let rows = [(Vec::new(), self.0.stalled_exports() as u64)];
        let help = "Exports on which a call has waited 5 seconds for the file system.";
        encode_numbers(&mut out, "stalled_exports", help, GAUGE, rows)?;

        for (name, value, help) in self.0.exports().into_iter().flat_map(export_gauges) {
            encode_numbers(&mut out, name, help, GAUGE, [(Vec::new(), value as u64)])?;
        }
        Ok(())
    }
}

#[rustfmt::skip]
fn export_gauges(counts: ExportCounts) -> [(&'static str, usize, &'static str); 3] {
    [
        ("exports_served", counts.served, "Directories of the exports file that are served."),
        ("exports_left_out", counts.left_out, "Directories that are left out for some client."),
        ("exports_errors", counts.errors, "Errors that stand against the exports file."),
    ]
}

fn encode_timings(
    out: &mut DescriptorEncoder,
    name: &str,
    subject: &str,
    rows: Vec<(Labels, Timing)>,
) -> fmt::Result {
    let counts = rows.iter().map(|(labels, it)| (labels.clone(), it.count()));
    let help = format!("{subject} that have ended.");
    encode_numbers(out, &format!("{name}s"), &help, COUNTER, counts)?;
    let errors = rows.iter().map(|(labels, it)| (labels.clone(), it.errors));
    let help = format!("{subject} that ended in an error.");
    encode_numbers(out, &format!("{name}_errors"), &help, COUNTER, errors)?;

    let name = format!("{name}_duration_seconds");
    let help = format!("How long {subject} ran.");
    let mut family = out.encode_descriptor(&name, &help, None, MetricType::Histogram)?;
    // Most operations are never used, and each would cost 14 series.
    for (labels, timing) in rows.iter().filter(|(_, timing)| timing.count() > 0) {
        // Not `as_secs_f64`, whose sum of two parts can be off in the last digit.
        let seconds = |time: Duration| time.as_nanos() as f64 / 1e9;
        let bounds = Timing::BOUNDS
            .map(seconds)
            .into_iter()
            .chain([f64::INFINITY]);
        let buckets = Vec::from_iter(bounds.zip(timing.buckets));
        let mut series = family.encode_family(labels)?;
        series.encode_histogram::<NoLabelSet>(
            seconds(timing.total),
            timing.count(),
            &buckets,
            None,
        )?;
    }
    Ok(())
}

fn encode_numbers(
    out: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    kind: MetricType,
    rows: impl IntoIterator<Item = (Labels, u64)>,
) -> fmt::Result {
    let mut family = out.encode_descriptor(name, help, None, kind)?;
    rows.into_iter().try_for_each(|(labels, value)| {
        let series = family.encode_family(&labels)?;
        match kind {
            MetricType::Counter => ConstCounter::new(value).encode(series),
            _ => ConstGauge::new(value.cast_signed()).encode(series),
        }
    })
}

type Labels = Vec<(&'static str, &'static str)>;

/// A name, a kind, the transports that have it, its value and its help.
struct Family(
    &'static str,
    MetricType,
    fn(Transport) -> bool,
    fn(&Totals) -> u64,
    &'static str,
);

fn all(_: Transport) -> bool {
    true
}

fn rdma(transport: Transport) -> bool {
    transport != Transport::Tcp
}

/// Whether flitfs itself retransmits on this transport. The other transports leave that to TCP or
/// to a device, so a count of zero would mislead.
fn over_udp(transport: Transport) -> bool {
    matches!(transport, Transport::Rdma(Provider::Roce | Provider::Opa))
}

const COUNTER: MetricType = MetricType::Counter;
const GAUGE: MetricType = MetricType::Gauge;

#[rustfmt::skip]
const BY_TRANSPORT: [Family; 10] = [
    Family("open_connections", GAUGE, all, |it| it.connections, "Connections that are open."),
    Family("connections", COUNTER, all, |it| it.connections_made, "Connections that were made."),
    Family("received_bytes", COUNTER, all, |it| it.received_bytes, "Bytes of RPC calls."),
    Family("sent_bytes", COUNTER, all, |it| it.sent_bytes, "Bytes of RPC replies."),
    Family("rdma_credits_granted", GAUGE, rdma, |it| it.credits_granted, "Credits of the open connections."),
    Family("rdma_credits_used", GAUGE, rdma, |it| it.credits_used, "Credits that unanswered calls hold."),
    Family("rdma_credit_stalls", COUNTER, rdma, |it| it.credit_stalls, "Calls that began with no credit left."),
    Family("rdma_retransmits", COUNTER, over_udp, |it| it.retransmits, "Packets that were sent again."),
    Family("rdma_rnr_naks_sent", COUNTER, over_udp, |it| it.rnr_naks_sent, "Times that the server was not ready."),
    Family("rdma_rnr_naks_received", COUNTER, over_udp, |it| it.rnr_naks_received, "Times that a client was not ready."),
];

#[rustfmt::skip]
const EVENTS: [(&str, Event, &str); 9] = [
    ("reply_cache_hits", Event::ReplyCacheHit, "Repeated calls that got their first reply."),
    ("read_cache_hits", Event::ReadCacheHit, "Reads that an event loop served without waiting."),
    ("read_cache_misses", Event::ReadCacheMiss, "Reads that had to wait for their file system."),
    ("tls_handshakes", Event::TlsHandshake, "TLS handshakes that succeeded."),
    ("tls_failures", Event::TlsFailure, "TLS handshakes that failed or were declined."),
    ("key_refusals", Event::KeyRefusal, "Calls that were refused for want of an allowed key."),
    ("kerberos_failures", Event::KerberosFailure, "Kerberos tickets that were not accepted."),
    ("kerberos_forgeries", Event::KerberosForgery, "Kerberos calls that were replayed or altered."),
    ("wrong_security_refusals", Event::WrongSecurity, "Calls that an export refused for their flavor or connection."),
];

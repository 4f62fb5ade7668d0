//! Random work in both directions at once, checked against what was posted.

use std::ops::Range;

use super::*;

/// What one end should see, in order for each kind.
struct Expected {
    received: VecDeque<Message>,
    written: VecDeque<Bytes>,
    sent: VecDeque<u64>,
    read: VecDeque<(u64, Key, Bytes)>,
    /// An atomic's ID, and what it finds.
    found: VecDeque<(u64, u64)>,
    /// The peer's number, and what that is after all the atomics posted so far.
    number: (Segment, u64),
}

struct Message {
    /// None for a Write with immediate data.
    data: Option<Bytes>,
    extension: Option<SendExtension>,
    /// The region that was written before it, and its contents.
    written: Option<(Key, Bytes)>,
}

impl Expected {
    fn new(peer: &mut QueuePair) -> Self {
        Self {
            received: VecDeque::new(),
            written: VecDeque::new(),
            sent: VecDeque::new(),
            read: VecDeque::new(),
            found: VecDeque::new(),
            number: (peer.number(0), 0),
        }
    }

    fn is_empty(&self) -> bool {
        self.received.is_empty()
            && self.written.is_empty()
            && self.sent.is_empty()
            && self.read.is_empty()
            && self.found.is_empty()
    }
}

/// Mostly lengths at the edge of a packet, with every remainder of a flit.
fn length(rng: &mut fastrand::Rng, mtu: usize, packets_max: usize) -> usize {
    let edge = rng.usize(..packets_max) * mtu;
    if rng.bool() {
        (edge + rng.usize(..17)).saturating_sub(8)
    } else {
        edge + rng.usize(..mtu)
    }
}

fn post(
    link: &mut Simulation<QueuePair>,
    expected: &mut [Expected; 2],
    rng: &mut fastrand::Rng,
    setup: Setup,
) {
    let id = rng.u64(..);
    let side = rng.usize(..2);
    let mtu = setup.mtu.bytes();
    let [us, peer] = link.nodes.get_disjoint_mut([side, 1 - side]).unwrap();
    let [ours, peers] = expected.get_disjoint_mut([side, 1 - side]).unwrap();
    let is_large = setup.has_tid && rng.u8(..4) > 0;
    let len = if is_large {
        rng.choice([64, 65, 128, 191, 256, 330]).unwrap() * 4096
    } else {
        length(rng, mtu, 24)
    };
    let bulk = seeded_bytes(!id, len);
    let immediate = id as u32;
    let written = match rng.u8(..10) {
        0 | 1 => None,
        2 => {
            let (target, value) = ours.number;
            let compare = value + rng.u64(..2);
            let swap = id >> 16;
            let (atomic, after) = if rng.bool() {
                (Atomic::FetchAdd(swap), value + swap)
            } else {
                (
                    Atomic::CompareSwap { compare, swap },
                    if compare == value { swap } else { value },
                )
            };
            us.post(Work::Atomic { id, target, atomic });
            ours.number.1 = after;
            return ours.found.push_back((id, value));
        }
        3 => {
            let data = bulk.clone();
            let to = peer.writable(len);
            us.post(Work::WriteImmediate {
                id,
                data,
                to,
                immediate,
            });
            ours.sent.push_back(id);
            let extension = Some(SendExtension::Immediate(immediate));
            let written = Some((to.key, bulk));
            return peers.received.push_back(Message {
                data: None,
                extension,
                written,
            });
        }
        4..8 => {
            let data = bulk.clone();
            let to = peer.writable(len);
            us.post(Work::Write { data, to });
            Some((to.key, bulk))
        }
        _ if bulk.is_empty() => return,
        _ => {
            let from = peer.expose(Memory::Readable(bulk.clone())).unwrap();
            let cut = rng.u32(..=from.len) & if is_large { !0x3_FFFF } else { !0 };
            let parts = vec![(cut as usize, from.skip(cut)), (0, from.take(cut))];
            let into = Pool::default().take(len);
            us.post(Work::Read { id, into, parts });
            return ours.read.push_back((id, from.key, bulk));
        }
    };
    let packets_max = rng.choice([1, 1, 4]).unwrap();
    let data = seeded_bytes(id, length(rng, mtu, packets_max));
    let invalidate = written.as_ref().map(|&(key, _)| key);
    let (work, extension) = match (rng.u8(..4), data.clone()) {
        (0, data) => (
            Work::SendImmediate {
                id,
                data,
                immediate,
            },
            Some(SendExtension::Immediate(immediate)),
        ),
        (_, data) => (
            Work::Send {
                id,
                data,
                invalidate,
            },
            invalidate.map(SendExtension::Invalidate),
        ),
    };
    us.post(work);
    ours.sent.push_back(id);
    peers.received.push_back(Message {
        data: Some(data),
        extension,
        written,
    });
}

fn check(us: &mut QueuePair, peer: &mut QueuePair, expected: &mut Expected) {
    while let Some(completion) = us.poll_completion() {
        let (data, extension) = match completion.unwrap() {
            Completion::Received { data, invalidated } => {
                (Some(data), invalidated.map(SendExtension::Invalidate))
            }
            Completion::ReceivedImmediate { data, immediate } => {
                (Some(data), Some(SendExtension::Immediate(immediate)))
            }
            Completion::Written { immediate, .. } => {
                (None, Some(SendExtension::Immediate(immediate)))
            }
            other => {
                check_own(other, peer, expected);
                continue;
            }
        };
        let message = expected.received.pop_front().unwrap();
        assert!(data == message.data && extension == message.extension);
        if let Some((key, contents)) = message.written {
            // At once, so that the Write must be in place already.
            us.post(Work::Revoke { id: 0, key });
            expected.written.push_back(contents);
        }
    }
}

fn check_own(completion: Completion, peer: &mut QueuePair, expected: &mut Expected) {
    match completion {
        Completion::Revoked {
            buffer: Some(buffer),
            ..
        } => assert!(*buffer == expected.written.pop_front().unwrap()),
        Completion::Revoked { buffer: None, .. } => {}
        Completion::Sent { id } => assert_eq!(Some(id), expected.sent.pop_front()),
        Completion::Atomic { id, original } => {
            assert_eq!(Some((id, original)), expected.found.pop_front())
        }
        Completion::Read { id, buffer } => {
            let (posted, key, contents) = expected.read.pop_front().unwrap();
            assert!(id == posted && *buffer == contents);
            // At once, so that late duplicates of the request find the region gone.
            peer.post(Work::Revoke { id: 0, key });
        }
        other => panic!("{other:?}"),
    }
}

#[derive(Clone, Copy, Debug)]
struct Setup {
    seed: u64,
    format: Format,
    mtu: Mtu,
    fault_rate: f64,
    /// Most Writes and Reads qualify for TID RDMA.
    has_tid: bool,
}

impl Setup {
    fn plain(seed: u64, fault_rate: f64) -> Self {
        let format = [Format::Roce, Format::Opa9B, Format::Opa16B][seed as usize % 3];
        let codes = if format == Format::Roce { 5 } else { 6 };
        let mtu = Mtu::within_opa(256 << (seed / 3 % codes)).unwrap();
        Self {
            seed,
            format,
            mtu,
            fault_rate,
            has_tid: false,
        }
    }

    fn tid(seed: u64) -> Self {
        Self {
            seed,
            format: Format::Opa9B,
            mtu: [Mtu::OPA_MAX, Mtu::OPA_MAX, Mtu::MAX][seed as usize % 3],
            fault_rate: [0.002, 0.01, 0.05, 0.12][seed as usize % 4],
            has_tid: true,
        }
    }

    /// Its PSNs are about to wrap.
    fn link(self, rng: &mut fastrand::Rng, pools: &[TidPool; 2]) -> Simulation<QueuePair> {
        let psn = match (self.format, u32::MAX - rng.u32(..100)) {
            (Format::Roce, number) => Psn::new(number),
            (_, number) => Psn::wide(number),
        };
        let attributes = Attributes {
            mtu: self.mtu,
            send_psn: psn,
            receive_psn: psn,
            receive_bytes: 4 * self.mtu.bytes(),
            receive_depth: rng.choice([1, 8, 8]).unwrap(),
            credits_are_window: rng.bool(),
            ..attributes()
        };
        let mut link = link(attributes, self.seed);
        link.nodes[0] = queue_pair(Attributes {
            paces_responses: self.format == Format::Roce && rng.bool(),
            ..attributes
        });
        link.format = self.format;
        link.fault_rate = self.fault_rate;
        if self.format != Format::Roce {
            for (qp, pool) in link.nodes.iter_mut().zip(pools) {
                qp.enable_opfn(pool, Qpn::new(2), self.format == Format::Opa9B);
            }
        }
        link
    }
}

fn exchange(setup: Setup) -> Simulation<QueuePair> {
    println!("{setup:?}");
    let mut rng = fastrand::Rng::with_seed(setup.seed);
    let pools = [(); 2].map(|()| TidPool::new(rng.u16(1..4), rng.choice([4, 9, 64]).unwrap()));
    let all_free = pools.each_ref().map(TidPool::free);
    let mut link = setup.link(&mut rng, &pools);
    let mut expected = [1, 0].map(|peer| Expected::new(&mut link.nodes[peer]));
    let start = link.now;
    let mut unposted = if setup.has_tid { 40 } else { 120 };
    while unposted > 0 || !expected.iter().all(Expected::is_empty) {
        assert!(link.now - start < 600 * SECOND, "stuck");
        for _ in 0..rng.usize(..6).min(unposted) {
            post(&mut link, &mut expected, &mut rng, setup);
            unposted -= 1;
        }
        link.nodes[rng.usize(..2)].set_receive_window(rng.u64(1..200));
        link.run(Duration::from_micros(rng.u64(..2000)));
        let [a, b] = &mut link.nodes;
        check(a, b, &mut expected[0]);
        check(b, a, &mut expected[1]);
    }
    link.run(10 * SECOND);
    for (qp, peers) in link.nodes.iter_mut().zip(expected.iter().rev()) {
        assert!(qp.outcomes().iter().all(|outcome| outcome == "revoked 0"));
        assert_eq!(
            (qp.error(), qp.is_drained(), qp.poll_timeout()),
            (None, true, None)
        );
        assert_eq!(
            qp.revoke_and_read(peers.number.0),
            peers.number.1.to_ne_bytes()
        );
    }
    assert_eq!(pools.each_ref().map(TidPool::free), all_free);
    link
}

/// `FLITFS_SEEDS=1000..3000` tries others.
fn seeds(usual: Range<u64>) -> Range<u64> {
    std::env::var("FLITFS_SEEDS").map_or(usual, |text| {
        let (start, end) = text.split_once("..").expect("a range");
        start.parse().unwrap()..end.parse().unwrap()
    })
}

#[test]
fn every_message_arrives_once_in_order_and_intact_despite_five_percent_of_each_fault() {
    for seed in seeds(0..54) {
        let link = exchange(Setup::plain(seed, 0.05));
        assert!(
            psns(&link.sent[0]).iter().any(|&psn| psn < 1000),
            "the PSNs wrap"
        );
    }
}

#[test]
fn every_message_still_arrives_with_fifteen_percent_of_each_fault() {
    for seed in seeds(90..96) {
        exchange(Setup::plain(seed, 0.15));
    }
}

#[test]
fn a_link_that_is_lossy_from_the_start_gets_an_rtt_estimate_and_recovers_quickly() {
    let mut link = link(attributes(), 0);
    let mut rng = fastrand::Rng::with_seed(1);
    link.lose = Box::new(move |_, _| rng.u8(..10) == 0);
    let data = seeded_bytes(0, 1000 * MTU);
    let to = link.nodes[1].writable(1000 * MTU);
    link.nodes[0].post(Work::Write { data, to });
    link.run(SECOND / 5);
    assert!(link.nodes[0].is_drained());
}

#[test]
fn tid_rdma_from_small_pools_delivers_every_message_once_in_order_and_intact() {
    let counters =
        seeds(0..12).flat_map(|seed| exchange(Setup::tid(seed)).nodes.map(|qp| qp.counters()));
    let total = counters.fold(Counters::default(), Counters::plus);
    println!("{total:?}");
    assert!(total.tid_write_segments > 100 && total.tid_read_segments > 100);
    assert!(total.tid_resyncs > 10 && total.rnr_naks_received > 10);
}

#[test]
fn nothing_is_sent_twice_on_a_perfect_link() {
    let mut link = link(
        Attributes {
            credits_are_window: true,
            ..attributes()
        },
        0,
    );
    let to = link.nodes[1].writable(3000 * MTU);
    link.nodes[0].post(Work::Write {
        data: seeded_bytes(0, 3000 * MTU),
        to,
    });
    link.nodes[1].set_receive_window(300);
    link.run(SECOND);
    assert_eq!(psns(&link.sent[0]), (0..3000).collect::<Vec<_>>());
    assert!(link.sent[1].len() < 100, "{} ACKs", link.sent[1].len());
}

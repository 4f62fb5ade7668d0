//! Random work in both directions at once, checked against what was posted.

use super::*;

/// What one end should see, in order for each kind.
#[derive(Default)]
struct Expected {
    /// A message, with the region that was written before it and its contents.
    received: VecDeque<(Bytes, Option<(Key, Bytes)>)>,
    written: VecDeque<Bytes>,
    sent: VecDeque<u64>,
    read: VecDeque<(u64, Key, Bytes)>,
}

impl Expected {
    fn is_empty(&self) -> bool {
        self.received.is_empty()
            && self.written.is_empty()
            && self.sent.is_empty()
            && self.read.is_empty()
    }
}

/// Mostly lengths at the edge of a packet.
fn length(rng: &mut fastrand::Rng, mtu: usize, packets_max: usize) -> usize {
    let edge = rng.usize(..packets_max) * mtu;
    if rng.bool() {
        (edge + rng.usize(..4)).saturating_sub(1)
    } else {
        edge + rng.usize(..mtu)
    }
}

fn post(
    link: &mut Simulation<QueuePair>,
    expected: &mut [Expected; 2],
    rng: &mut fastrand::Rng,
    mtu: usize,
) {
    let (id, side) = (rng.u64(..), rng.usize(..2));
    let [us, peer] = link.nodes.get_disjoint_mut([side, 1 - side]).unwrap();
    let bulk = pattern(!id, length(rng, mtu, 24));
    let written = match rng.u8(..3) {
        0 => None,
        1 => {
            let to = peer.writable(bulk.len());
            us.post(Work::Write {
                data: bulk.clone(),
                to,
            });
            Some((to.key, bulk))
        }
        _ if bulk.is_empty() => return,
        _ => {
            let from = peer.expose(Memory::Readable(bulk.clone())).unwrap();
            let cut = rng.u32(..=from.len);
            let parts = vec![(cut as usize, from.skip(cut)), (0, from.take(cut))];
            us.post(Work::Read {
                id,
                into: Pool::default().take(bulk.len()),
                parts,
            });
            return expected[side].read.push_back((id, from.key, bulk));
        }
    };
    let data = pattern(id, length(rng, mtu, 4));
    us.post(Work::Send {
        id,
        data: data.clone(),
        invalidate: written.as_ref().map(|&(key, _)| key),
    });
    expected[side].sent.push_back(id);
    expected[1 - side].received.push_back((data, written));
}

fn check(us: &mut QueuePair, peer: &mut QueuePair, expected: &mut Expected) {
    while let Some(completion) = us.poll_completion() {
        match completion.unwrap() {
            Completion::Received { data, invalidated } => {
                let (message, written) = expected.received.pop_front().unwrap();
                assert_eq!(data, message);
                assert_eq!(invalidated, written.as_ref().map(|&(key, _)| key));
                if let Some((key, contents)) = written {
                    us.post(Work::Revoke { id: 0, key });
                    expected.written.push_back(contents);
                }
            }
            Completion::Revoked {
                buffer: Some(buffer),
                ..
            } => assert_eq!(*buffer, expected.written.pop_front().unwrap()),
            Completion::Revoked { buffer: None, .. } => {}
            Completion::Sent { id } => assert_eq!(Some(id), expected.sent.pop_front()),
            Completion::Read { id, buffer } => {
                let (posted, key, contents) = expected.read.pop_front().unwrap();
                assert_eq!((id, &*buffer), (posted, &*contents));
                // At once, so that late duplicates of the request find the region gone.
                peer.post(Work::Revoke { id: 0, key });
            }
            other => panic!("{other:?}"),
        }
    }
}

fn exchange(seed: u64, mtu: Mtu, fault_rate: f64) -> Simulation<QueuePair> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let psn = Psn::new(0xFF_FFFF - rng.u32(..100));
    let (receive_bytes, credits_are_window) = (4 * mtu.bytes(), rng.bool());
    let attributes = Attributes {
        mtu,
        send_psn: psn,
        receive_psn: psn,
        receive_bytes,
        credits_are_window,
        ..attributes()
    };
    let mut link = link(attributes, seed);
    link.nodes[0] = queue_pair(Attributes {
        paces_responses: seed.is_multiple_of(2),
        ..attributes
    });
    link.fault_rate = fault_rate;
    let mut expected = [Expected::default(), Expected::default()];
    let start = link.now;
    let mut unposted = 120;
    while unposted > 0 || !expected.iter().all(Expected::is_empty) {
        assert!(link.now - start < 60 * SECOND, "seed {seed} is stuck");
        for _ in 0..rng.usize(..6).min(unposted) {
            post(&mut link, &mut expected, &mut rng, mtu.bytes());
            unposted -= 1;
        }
        link.nodes[rng.usize(..2)].set_receive_window(rng.u64(1..200));
        link.run(Duration::from_micros(rng.u64(..2000)));
        let [a, b] = &mut link.nodes;
        check(a, b, &mut expected[0]);
        check(b, a, &mut expected[1]);
    }
    link.run(10 * SECOND);
    for qp in &mut link.nodes {
        assert!(qp.outcomes().iter().all(|outcome| outcome == "revoked 0"));
        assert_eq!(
            (qp.error(), qp.is_drained(), qp.poll_timeout()),
            (None, true, None)
        );
    }
    link
}

#[test]
fn every_message_arrives_once_in_order_and_intact_despite_five_percent_of_each_fault() {
    for seed in 0..40 {
        let link = exchange(seed, Mtu::from_code(1 + seed as u8 % 5).unwrap(), 0.05);
        assert!(
            psns(&link.sent[0]).iter().any(|&psn| psn < 1000),
            "the PSNs wrap"
        );
    }
}

#[test]
fn a_far_worse_link_only_takes_longer() {
    for seed in 100..105 {
        exchange(seed, attributes().mtu, 0.15);
    }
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
        data: pattern(0, 3000 * MTU),
        to,
    });
    link.nodes[1].set_receive_window(300);
    link.run(SECOND);
    assert_eq!(psns(&link.sent[0]), (0..3000).collect::<Vec<_>>());
    assert!(link.sent[1].len() < 100, "{} ACKs", link.sent[1].len());
}

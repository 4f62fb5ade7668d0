//! Omni-Path feature negotiation (OPFN), by which two ends agree on TID RDMA.
//!
//! An end that takes part sets a bit in its packets. On seeing that bit, the other sends its
//! parameters as the compare value of a compare-and-swap to [`ADDR`], and gets the peer's as the
//! result. A result with nothing but the feature code declines.

use super::PAGE_BYTES;
use crate::ib::packet::{Kdeth, Operation, Tid, TidKind};
use crate::ib::{Mtu, Qpn};

/// What both ends can do, and how to address the peer.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct TidParams {
    kdeth_qp: Qpn,
    job_key: u16,
    pub(crate) segment_bytes: u32,
    /// How many segments may be in flight.
    pub(super) reads_max: usize,
    pub(super) writes_max: usize,
}

impl TidParams {
    /// `None` if the peer's `parameters` decline, or are of no use.
    pub(crate) fn agree(parameters: u64, mtu: Mtu) -> Option<Self> {
        let theirs = |field: Field| field.of(parameters);
        let lesser = |field: Field| field.of(parameters).min(field.of(PARAMETERS));
        let params = Self {
            kdeth_qp: Qpn::new(theirs(QP_PREFIX) << 16 | theirs(CONTEXT)),
            job_key: theirs(JOB_KEY) as u16,
            segment_bytes: (lesser(PAGES_LESS_ONE) + 1) * PAGE_BYTES,
            reads_max: lesser(READS) as usize,
            writes_max: lesser(WRITES) as usize,
        };
        let is_usable = theirs(FEATURE) == TID_RDMA
            && theirs(VERSION) == 0
            && params.reads_max.min(params.writes_max) > 0
            && params.segment_bytes as usize >= mtu.bytes();
        is_usable.then_some(params)
    }

    /// The operation of a control packet: any that carries no data.
    pub(crate) fn control(self, kind: TidKind) -> Operation {
        self.operation(None, Kdeth::default(), kind)
    }

    /// A packet's operation. Data is addressed to a `flow_qp`, and anything else to the peer's
    /// KDETH QP.
    pub(super) fn operation(self, flow_qp: Option<Qpn>, kdeth: Kdeth, kind: TidKind) -> Operation {
        let qp = flow_qp.unwrap_or(self.kdeth_qp);
        let kdeth = Kdeth {
            job_key: self.job_key,
            ..kdeth
        };
        Operation::Tid(Tid { qp, kdeth, kind })
    }
}

/// TID RDMA needs a packet to hold whole pages.
pub(crate) fn supports_mtu(mtu: Mtu) -> bool {
    mtu.bytes() >= PAGE_BYTES as usize
}

/// The answer that declines `request`, whichever feature it is for.
pub(crate) fn refusal(request: u64) -> u64 {
    FEATURE.of(request).into()
}

/// Whether a packet has the job key that we gave out.
pub(crate) fn has_our_job_key(kdeth: Kdeth) -> bool {
    u32::from(kdeth.job_key) == JOB_KEY.of(PARAMETERS)
}

/// The number by which the peer addresses one of our flows.
pub(super) fn flow_qp(flow: u16) -> Qpn {
    Qpn::new(QP_PREFIX.of(PARAMETERS) << 16 | u32::from(flow) << 11 | CONTEXT.of(PARAMETERS))
}

/// The highest and the lowest bit of a parameter.
#[derive(Clone, Copy)]
struct Field(u32, u32);

impl Field {
    fn of(self, parameters: u64) -> u32 {
        (parameters << (63 - self.0) >> (63 - self.0 + self.1)) as u32
    }

    const fn holding(self, value: u32) -> u64 {
        (value as u64) << self.1
    }
}

pub(crate) const ADDR: u64 = u64::MAX;
/// Our parameters, which are the same as hfi1's.
pub(crate) const PARAMETERS: u64 = QP_PREFIX.holding(0x80)
    | PAGES_LESS_ONE.holding(63)
    | ACK_TIMEOUT.holding(14)
    | JOB_KEY.holding(32)
    | READS.holding(6)
    | WRITES.holding(4)
    | FEATURE.holding(TID_RDMA);

const CONTEXT: Field = Field(63, 56);
const QP_PREFIX: Field = Field(55, 48);
const PAGES_LESS_ONE: Field = Field(47, 37);
const ACK_TIMEOUT: Field = Field(36, 32);
const VERSION: Field = Field(24, 22);
const JOB_KEY: Field = Field(21, 16);
const READS: Field = Field(15, 10);
const WRITES: Field = Field(9, 4);
const FEATURE: Field = Field(3, 0);
const TID_RDMA: u32 = 1;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_terms_are_the_lesser_limits_and_the_peers_address() {
        assert_eq!(PARAMETERS, 0x0080_07EE_0020_1841);
        let expected = TidParams {
            kdeth_qp: Qpn::new(0x81_0005),
            job_key: 33,
            segment_bytes: 64 << 10,
            reads_max: 6,
            writes_max: 2,
        };
        assert_eq!(
            TidParams::agree(0x0581_01EE_0221_2021, Mtu::OPA_MAX),
            Some(expected)
        );
    }

    #[test]
    fn refusals_and_other_features_and_versions_give_no_terms() {
        let without = |field: Field| PARAMETERS ^ field.holding(field.of(PARAMETERS));
        let later = PARAMETERS | VERSION.holding(1);
        let useless = [READS, WRITES, PAGES_LESS_ONE].map(without);
        for parameters in [refusal(PARAMETERS), PARAMETERS + 1, later]
            .into_iter()
            .chain(useless)
        {
            assert_eq!(
                TidParams::agree(parameters, Mtu::OPA_MAX),
                None,
                "{parameters:x}"
            );
        }
    }
}

//! Memory that a device may access, and its registration.

use std::ffi::c_uint;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem};

use flitfs_runtime::Buffer;

use super::abi::*;
use super::{ProtectionDomain, created};
use crate::verbs::budget::Charge;
use crate::work::{Key, Memory};

/// Memory that a device may be using. Its bytes are out of reach until only one reference remains.
pub(in crate::verbs) struct DmaBuffer {
    memory: Memory,
    addresses: Range<usize>,
}

impl DmaBuffer {
    pub(in crate::verbs) fn new(mut memory: Memory) -> Arc<Self> {
        let start = match &mut memory {
            Memory::Readable(bytes) => bytes.as_ptr().expose_provenance(),
            Memory::Writable(buffer) | Memory::Atomic(buffer) => {
                buffer.as_mut_ptr().expose_provenance()
            }
            Memory::Deferred(..) => {
                unreachable!("deferred memory is allocated before a device gets it")
            }
        };
        let addresses = start..start + memory.len();
        Arc::new(Self { memory, addresses })
    }

    pub(in crate::verbs) fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    pub(in crate::verbs) fn is_writable(&self) -> bool {
        matches!(self.memory, Memory::Writable(_))
    }

    pub(in crate::verbs) fn into_buffer(self) -> Option<Buffer> {
        match self.memory {
            Memory::Writable(buffer) | Memory::Atomic(buffer) => Some(buffer),
            Memory::Readable(_) | Memory::Deferred(..) => None,
        }
    }

    /// The one right that a peer may get to it.
    pub(super) fn remote_access(&self) -> c_uint {
        if self.is_writable() {
            IBV_ACCESS_REMOTE_WRITE
        } else {
            IBV_ACCESS_REMOTE_READ
        }
    }
}

/// Who may use a registration.
#[derive(Clone, Copy)]
pub(in crate::verbs) enum MrAccess<'a> {
    /// Our own requests, to read. The memory may be read-only.
    Source,
    /// Our own requests.
    Local,
    /// Our own requests, and the windows that we bind to it.
    Windows,
    /// Every peer in the protection domain, to read or to write as the buffer's kind allows.
    Remote(&'a Arc<DmaBuffer>),
}

/// Pages that are pinned and known to a device.
///
/// A registration keeps its buffer alive only if peers can reach it. Otherwise it cannot, by
/// itself, make the device touch the memory.
pub(in crate::verbs) struct Registration {
    pub(super) raw: NonNull<ibv_mr>,
    addresses: Range<usize>,
    exposed: Option<Arc<DmaBuffer>>,
    domain: Arc<ProtectionDomain>,
    _charge: Charge,
}

// SAFETY: libibverbs is thread-safe, and the structure never changes.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Registration {
    pub(in crate::verbs) fn new(
        domain: &Arc<ProtectionDomain>,
        addresses: Range<usize>,
        access: MrAccess<'_>,
        charge: Charge,
    ) -> io::Result<Self> {
        let (flags, exposed) = match access {
            MrAccess::Source => (0, None),
            MrAccess::Local => (IBV_ACCESS_LOCAL_WRITE, None),
            MrAccess::Windows => (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND, None),
            MrAccess::Remote(dma) => {
                assert!(covers(&dma.addresses, &addresses));
                let local = if dma.is_writable() {
                    IBV_ACCESS_LOCAL_WRITE
                } else {
                    0
                };
                (local | dma.remote_access(), Some(dma.clone()))
            }
        };
        let register = domain.context.library.verbs.ibv_reg_mr;
        let start = ptr::with_exposed_provenance_mut(addresses.start);
        // SAFETY: the kernel checks the addresses, and what peers can reach is held in `exposed`.
        let raw = created(unsafe { register(domain.raw.as_ptr(), start, addresses.len(), flags) })?;
        Ok(Self {
            raw,
            addresses,
            exposed,
            domain: domain.clone(),
            _charge: charge,
        })
    }

    pub(super) fn sge(&self, addresses: &Range<usize>) -> ibv_sge {
        assert!(covers(&self.addresses, addresses));
        ibv_sge {
            addr: addresses.start as u64,
            length: addresses
                .len()
                .try_into()
                .expect("a message has a 32-bit length"),
            // SAFETY: we own the structure.
            lkey: unsafe { self.raw.as_ref().lkey },
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: every request and window that used it held a reference to it, and so is gone.
        if unsafe { (self.domain.context.library.verbs.ibv_dereg_mr)(self.raw.as_ptr()) } != 0 {
            mem::forget(self.exposed.take());
        }
    }
}

/// A registered part of a buffer: all that a request or a window needs to hold.
pub(in crate::verbs) struct RegisteredRange {
    pub(super) registration: Arc<Registration>,
    pub(super) dma: Arc<DmaBuffer>,
    pub(super) addresses: Range<usize>,
}

impl RegisteredRange {
    pub(in crate::verbs) fn new(
        dma: &Arc<DmaBuffer>,
        addresses: Range<usize>,
        registration: Arc<Registration>,
    ) -> Self {
        assert!(covers(&dma.addresses, &addresses));
        Self {
            registration,
            dma: dma.clone(),
            addresses,
        }
    }

    pub(in crate::verbs) fn len(&self) -> usize {
        self.addresses.len()
    }

    /// The remote key of the range's registration.
    pub(in crate::verbs) fn remote_key(&self) -> Key {
        // SAFETY: the registration owns the structure.
        Key(unsafe { self.registration.raw.as_ref().rkey })
    }

    pub(super) fn sge(&self) -> ibv_sge {
        self.registration.sge(&self.addresses)
    }
}

fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

//! One connection's type 2 memory windows.
//!
//! A window gives the peer of one queue pair a key to a part of a registration. It is bound and
//! invalidated by requests on the send queue, with no system call, and then used again.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{io, mem};

use super::abi::*;
use super::{ProtectionDomain, RegisteredRange, created};
use crate::random;
use crate::work::Key;

pub(super) struct Windows {
    open: HashMap<Key, OpenWindow>,
    idle: Vec<Window>,
    domain: Arc<ProtectionDomain>,
}

struct OpenWindow {
    window: Window,
    range: RegisteredRange,
    is_invalidated: bool,
}

struct Window {
    raw: NonNull<ibv_mw>,
    /// The key of its latest binding. The low byte is ours to choose.
    key: Key,
}

impl Windows {
    pub(super) fn new(domain: Arc<ProtectionDomain>) -> Self {
        Self {
            open: HashMap::new(),
            idle: Vec::new(),
            domain,
        }
    }

    /// Sets a window aside for `range`. The key works once the window is bound.
    pub(super) fn open(&mut self, range: RegisteredRange) -> io::Result<Key> {
        let mut window = self.idle.pop().map_or_else(|| self.allocate(), Ok)?;
        // The key differs from the window's last, so that a late access for an earlier call fails.
        let key = Key(window.key.0 ^ (1 + random::u32() % 0xff));
        window.key = key;
        let open = OpenWindow {
            window,
            range,
            is_invalidated: false,
        };
        self.open.insert(key, open);
        Ok(key)
    }

    /// The request that binds an open window.
    pub(super) fn bind_request(&self, key: Key) -> ibv_send_wr {
        let OpenWindow { window, range, .. } = &self.open[&key];
        ibv_send_wr {
            opcode: IBV_WR_BIND_MW,
            bind_mw: window.raw.as_ptr(),
            bind_rkey: key.0,
            bind_mr: range.registration.raw.as_ptr(),
            bind_addr: range.addresses.start as u64,
            bind_length: range.len() as u64,
            bind_access: range.dma.remote_access(),
            ..ibv_send_wr::default()
        }
    }

    /// Notes that the device has invalidated a key.
    ///
    /// # Safety
    ///
    /// A completion must have said so.
    pub(super) unsafe fn invalidated(&mut self, key: Key) {
        if let Some(open) = self.open.get_mut(&key) {
            open.is_invalidated = true;
        }
    }

    /// Releases a window's memory if its key has been invalidated, and returns whether it has.
    pub(super) fn close(&mut self, key: Key) -> bool {
        if self.open.get(&key).is_some_and(|open| !open.is_invalidated) {
            return false;
        }
        if let Some(OpenWindow { window, .. }) = self.open.remove(&key) {
            // SAFETY: we own the structure. Drivers name the window by this field in the next
            // bind, and leave it to us to keep it current.
            unsafe { (*window.raw.as_ptr()).rkey = key.0 };
            self.idle.push(window);
        }
        true
    }

    /// Destroys every window, which invalidates its key. Soft-RoCE keeps a queue pair until that is
    /// done.
    pub(super) fn clear(&mut self) {
        let deallocate = self.domain.context.ops().dealloc_mw;
        let open = self
            .open
            .drain()
            .map(|(_, open)| (open.window, Some(open.range)));
        for (window, range) in open.chain(self.idle.drain(..).map(|window| (window, None))) {
            // SAFETY: we own the window, and forget it here.
            if deallocate.is_none_or(|deallocate| unsafe { deallocate(window.raw.as_ptr()) } != 0) {
                mem::forget(range);
            }
        }
    }

    fn allocate(&self) -> io::Result<Window> {
        let allocate = self
            .domain
            .context
            .ops()
            .alloc_mw
            .ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the domain outlives the window, and a new window is ours to read.
        unsafe {
            let raw = created(allocate(self.domain.raw.as_ptr(), IBV_MW_TYPE_2))?;
            let key = Key(raw.as_ref().rkey);
            Ok(Window { raw, key })
        }
    }
}

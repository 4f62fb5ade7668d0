//! Whether a device's user-space driver implements memory windows.

use std::ptr::NonNull;

use super::abi::*;
use super::created;

/// Whether a driver implements windows, which only allocating one shows.
///
/// A failure for lack of resources still counts as support, because we may already have told the
/// peer that it can invalidate our keys.
///
/// # Safety
///
/// `domain` must be alive, and on the device of `ops`.
pub(super) unsafe fn driver_has_windows(ops: &ibv_context_ops, domain: NonNull<ibv_pd>) -> bool {
    let Some((allocate, deallocate)) = ops.alloc_mw.zip(ops.dealloc_mw) else {
        return false;
    };
    // SAFETY: the caller vouches for the domain.
    match created(unsafe { allocate(domain.as_ptr(), IBV_MW_TYPE_2) }) {
        Ok(window) => {
            // SAFETY: we own the window, and forget it here.
            unsafe { deallocate(window.as_ptr()) };
            true
        }
        Err(error) => !matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS)),
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::{c_int, c_uint};
    use std::ptr;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    static FREED: AtomicUsize = AtomicUsize::new(0);

    extern "C" fn grant(_: *mut ibv_pd, _: c_uint) -> *mut ibv_mw {
        ptr::dangling_mut()
    }

    extern "C" fn refuse<const ERRNO: c_int>(_: *mut ibv_pd, _: c_uint) -> *mut ibv_mw {
        // SAFETY: it is this thread's own variable.
        unsafe { *libc::__errno_location() = ERRNO };
        ptr::null_mut()
    }

    extern "C" fn free(_: *mut ibv_mw) -> c_int {
        FREED.fetch_add(1, Ordering::Relaxed);
        0
    }

    fn probe(alloc_mw: Option<AllocMw>) -> bool {
        let ops = ibv_context_ops {
            alloc_mw,
            dealloc_mw: Some(free),
            ..ibv_context_ops::default()
        };
        // SAFETY: these drivers never look at the domain.
        unsafe { driver_has_windows(&ops, NonNull::dangling()) }
    }

    #[test]
    fn a_driver_has_windows_unless_it_does_not_implement_them() {
        assert!(probe(Some(grant)));
        assert!(probe(Some(refuse::<{ libc::ENOMEM }>)));
        assert!(!probe(Some(refuse::<{ libc::EOPNOTSUPP }>)));
        assert!(!probe(Some(refuse::<{ libc::ENOSYS }>)));
        assert!(!probe(None));
        assert_eq!(FREED.load(Ordering::Relaxed), 1);
    }
}

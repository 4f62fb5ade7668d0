//! `getrusage`, which `rustix` lacks.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

/// How often this thread has slept. Being preempted does not count.
pub(crate) fn voluntary_context_switches() -> libc::c_long {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is to a whole `rusage`. That is made of integers, so it is valid whether
    // or not the call fills it in.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nvcsw
    }
}

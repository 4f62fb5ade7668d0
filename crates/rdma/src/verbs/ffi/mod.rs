//! libibverbs and librdmacm, behind owning wrappers. All of the provider's `unsafe` is here.
//!
//! A device reads and writes memory behind the compiler's back, so one rule holds throughout:
//! whatever lets the device reach memory (a posted request, a bound window, a remote key) owns a
//! reference to that memory's [`DmaBuffer`], and drops that reference only when the device has said
//! that it is done or has been destroyed. If the kernel refuses to destroy something, its memory is
//! leaked.

#![allow(unsafe_code)]

mod abi;
mod cm;
mod completion_queue;
mod device;
mod device_use;
mod library;
mod memory;
mod protection_domain;
mod queue_pair;
mod removal;
mod rings;
mod send_queue;
mod sizes;
#[cfg(test)]
mod tests;
mod window_support;
mod windows;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub(super) use cm::{CmEvent, CmEventKind, CmId, ConnParam, EventChannel};
pub(super) use completion_queue::CompletionChannel;
pub(super) use device::{DeviceLimits, devices};
pub(super) use library::hides_pages_from_children;
pub(super) use memory::{DmaBuffer, MrAccess, RegisteredRange, Registration};
pub(super) use protection_domain::ProtectionDomain;
pub(super) use queue_pair::{Payload, QpEvent, QueuePair};
pub(super) use sizes::QueueSizes;

/// The result of a call that returns null and sets `errno`.
fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

/// The result of a call that returns -1 and sets `errno`, or returns the error number with either
/// sign. Drivers differ.
fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// Like [`check`], for taking an event from a channel that may have none.
fn took_event(result: c_int) -> io::Result<bool> {
    match check(result) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        result => result.map(|()| true),
    }
}

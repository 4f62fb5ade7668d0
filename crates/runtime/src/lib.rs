//! What a flitfs server runs on: event loops, worker threads, buffers and budgets.
//!
//! A call is a future on one of the [`EventLoops`]. It makes no system call there that can wait for
//! a disk. It gives such work to [`Workers`] as a [`Job`], and is suspended until that has ended.
//! What it holds meanwhile comes out of a [`Budget`].
//!
//! What every transport needs is here too, for clients as well as servers: the buffer [`Pool`],
//! busy polling ([`Spin`]), the [`Watchdog`], the [`LoopBalancer`] and the [`RateLimitedLog`].

mod addr;
mod balancer;
mod budget;
mod descriptors;
mod event_loop;
mod job;
mod pool;
mod rate_limited_log;
mod simulation;
mod spin;
mod sys;
mod tcp_listener;
mod thread_pool;
mod user_dirs;
mod watchdog;
mod workers;

use std::pin::Pin;

pub use addr::{canonical, to_ipv6};
pub use balancer::LoopBalancer;
pub use budget::{Account, Budget, Reservation, Reserving, Share, Threshold};
pub use descriptors::{descriptor_limit, descriptors, descriptors_kept_from_opens};
pub use event_loop::{EventLoops, is_event_loop, is_in_brief_job, run_between_turns};
pub use job::Job;
pub use pool::{Buffer, Extent, Pool, WeakPool};
pub use rate_limited_log::RateLimitedLog;
pub use simulation::confine_to_this_thread;
pub use spin::Spin;
pub use tcp_listener::TcpListener;
pub use user_dirs::{config_dir, state_dir};
pub use watchdog::Watchdog;
pub use workers::Workers;

/// A future that a method of a trait object can return.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Like [`Box::pin`], but the future is constructed in its box, which saves copying a large future.
#[inline(always)]
pub fn pin_in_place<F: Future>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}

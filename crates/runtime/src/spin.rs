//! Whether to keep polling an empty socket or completion queue.
//!
//! When the next packet is microseconds away, polling is cheaper for both ends than sleeping and
//! being woken. When the packet is further off, or the peer needs this very processor to send it,
//! polling is waste. Each spin that finds no traffic therefore doubles the number of pauses at
//! which the caller sleeps without spinning, and each spin that finds traffic halves that number.

use std::time::{Duration, Instant};

/// Decides when a loop that polls for traffic goes to sleep.
#[derive(Debug)]
pub struct Spin {
    duration: Duration,
    /// When the spin under way ends.
    until: Option<Instant>,
    /// How many pauses will skip their spin if the next spin finds no traffic.
    backoff: u32,
    /// How many pauses have yet to skip their spin.
    skips: u32,
}

impl Spin {
    /// Sleeps at the first pause.
    pub const NEVER: Self = Self {
        duration: Duration::ZERO,
        until: None,
        backoff: 0,
        skips: 0,
    };
    /// Polls through short pauses, for as long as that pays.
    pub const ADAPTIVE: Self = Self {
        duration: Duration::from_micros(100),
        ..Self::NEVER
    };

    /// Whether to poll again rather than sleep, for a caller that has just run out of work.
    pub fn polls_while_idle(&mut self, had_traffic: bool) -> bool {
        // Waking for anything but traffic starts no spin.
        if self.duration.is_zero() || !(had_traffic || self.until.is_some()) {
            return false;
        }
        let now = Instant::now();
        if had_traffic {
            self.polls_again(true, now);
        }
        self.polls_again(false, now)
    }

    /// Whether to poll again after the poll that began at `now`. After traffic the answer is always
    /// yes, so this suits a caller that may have left work undone.
    pub fn polls_again(&mut self, had_traffic: bool, now: Instant) -> bool {
        match self.until {
            _ if had_traffic => {
                if self.until.take().is_some() {
                    self.backoff /= 2;
                }
                true
            }
            Some(until) if now < until => true,
            Some(_) => {
                self.until = None;
                self.skips = self.backoff;
                self.backoff = (2 * self.backoff).clamp(1, BACKOFF_MAX);
                false
            }
            None if self.skips > 0 => {
                self.skips -= 1;
                false
            }
            None => {
                self.until = Some(now + self.duration).filter(|&until| now < until);
                self.until.is_some()
            }
        }
    }
}

const BACKOFF_MAX: u32 = 64;

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls every 10 µs through pauses of the given length, and counts the pauses that began with
    /// a spin.
    fn spins(spin: &mut Spin, pause_micros: u64) -> usize {
        let start = Instant::now();
        let spun = |_: &u32| {
            let times = (0..pause_micros)
                .step_by(10)
                .map(|micros| start + Duration::from_micros(micros));
            let turns = times
                .take_while(|&now| spin.polls_again(false, now))
                .count();
            spin.polls_again(true, start);
            turns > 0
        };
        (0..1000).filter(spun).count()
    }

    #[test]
    fn spinning_stops_while_it_does_not_pay_and_resumes_when_it_does() {
        let mut spin = Spin::ADAPTIVE;
        assert_eq!(spins(&mut spin, 30), 1000);
        assert!(spins(&mut spin, 500) < 30);
        assert!(spins(&mut spin, 30) > 900);
        assert_eq!(spins(&mut { Spin::NEVER }, 30), 0);
    }
}

//! Spreads connections over event loops.

use std::sync::Arc;

use tokio::runtime::Handle;

/// Picks the event loop with the fewest connections.
///
/// It is collected from one `T` for each loop: the loop's handle, or whatever the connections on
/// that loop share. Clones of a balancer count the same connections.
#[derive(Debug)]
pub struct LoopBalancer<T = Handle>(Arc<[Arc<T>]>);

impl<T> LoopBalancer<T> {
    /// The loop with the lowest load. Each reference returned counts as one connection on its loop
    /// until it is dropped.
    ///
    /// # Panics
    ///
    /// If the balancer has no loops.
    pub fn least_loaded(&self) -> Arc<T> {
        let least_loaded = self
            .0
            .iter()
            .min_by_key(|event_loop| Arc::strong_count(event_loop));
        least_loaded.expect("there is an event loop").clone()
    }
}

impl<T> FromIterator<T> for LoopBalancer<T> {
    fn from_iter<I: IntoIterator<Item = T>>(loops: I) -> Self {
        Self(loops.into_iter().map(Arc::new).collect())
    }
}

impl<T> Clone for LoopBalancer<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_connection_goes_to_the_loop_with_the_fewest() {
        let balancer = LoopBalancer::from_iter(0..3);
        let mut connections = Vec::from_iter((0..6).map(|_| balancer.least_loaded()));
        let loops = Vec::from_iter(connections.iter().map(|index| **index));
        assert_eq!(loops, [0, 1, 2, 0, 1, 2]);
        connections.remove(1);
        assert_eq!(*balancer.clone().least_loaded(), 1);
    }
}

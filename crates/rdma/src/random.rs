//! Numbers that a peer must not be able to predict: keys, queue pair numbers, first PSNs.

use std::cell::RefCell;

/// The kernel's randomness, fetched in bulk because every RPC with a chunk needs a key.
pub(crate) fn u32() -> u32 {
    thread_local!(static UNUSED: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) });
    UNUSED.with_borrow_mut(|unused| {
        loop {
            if let Some(number) = unused.pop() {
                return number;
            }
            let mut words = [[0; 4]; 64];
            getrandom::fill(words.as_flattened_mut()).expect("the kernel gives random numbers");
            unused.extend(words.map(u32::from_ne_bytes));
        }
    })
}

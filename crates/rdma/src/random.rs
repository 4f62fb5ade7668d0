//! Numbers that a peer must not be able to predict: keys, queue pair numbers, first PSNs.

use std::cell::RefCell;

/// The kernel's randomness, fetched in bulk because every RPC with a chunk needs a key.
pub(crate) fn u32() -> u32 {
    thread_local!(static STOCK: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) });
    STOCK.with_borrow_mut(|stock| {
        loop {
            if let Some(number) = stock.pop() {
                return number;
            }
            let mut words = [[0; 4]; 64];
            getrandom::fill(words.as_flattened_mut()).expect("the kernel gives random numbers");
            stock.extend(words.map(u32::from_ne_bytes));
        }
    })
}

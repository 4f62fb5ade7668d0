//! A file system that is frozen, hung or slow holds up only the calls on it.
//!
//! The tests ask for progress and never for speed: a server that is held up runs into one long
//! timeout.

/// Defines tests that each run in a process and namespaces of their own.
macro_rules! tests_with_disks {
    ($(async fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs root, a C compiler and libfuse3-dev"]
        fn $name() {
            crate::isolation::fixture::run_unshared(async $body);
        }
    )*};
}

mod blocked_renewal;
mod disk;
mod fixture;
mod lifecycle;
mod load;
mod other_exports;
mod shared_connection;

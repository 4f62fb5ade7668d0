#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    flitfs_server::fuzz::nlm(input);
});

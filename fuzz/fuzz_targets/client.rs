#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let [choice, edits @ ..] = input {
        flitfs_rpc::client::fuzz::answer_with(flitfs_server::fuzz::corrupt_replies(edits));
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        let url = "nfs://127.0.0.1/".parse().unwrap();
        let outcome = runtime.block_on(flitfs_client::fuzz::run(&url, *choice));
        assert!(outcome.is_ok() || !edits.is_empty(), "{outcome:?}");
    }
});

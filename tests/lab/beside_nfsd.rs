//! Small cases in which flitfs must do as nfsd does.

use crate::harness::Case;
use crate::harness::Step::{Client, Server};

lab_tests! {
    fn an_exported_file_is_read_and_written_in_both_versions() {
        let printed = Case {
            exports: "/srv/a *(rw,no_subtree_check)",
            prepare: "mkdir -m 777 /srv/a",
            steps: &[
                Client("for v in 3,nolock 4.2; do within vers=$v /srv/a 'echo x >>f'; done"),
                Server("cat /srv/a/f"),
            ],
            ..Case::default()
        }
        .matches_nfsd();
        assert!(printed.ends_with("x\nx\n"), "{printed}");
    }
}

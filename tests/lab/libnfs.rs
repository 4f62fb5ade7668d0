//! libnfs, a second independent client.

use std::path::Path;

use crate::harness::{FLITFS, on_loopback_as_user};

lab_tests! {
    fn nfs_ls_and_nfs_cp_work() {
        on_loopback_as_user(Path::new(FLITFS), script!("libnfs"));
    }
}

//! libnfs, a second independent client.

use std::path::Path;

use crate::harness::{FLITFS, alone};

lab_tests! {
    fn nfs_ls_and_nfs_cp_work() {
        alone(Path::new(FLITFS), script!("libnfs"));
    }
}

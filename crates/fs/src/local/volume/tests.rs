//! Clients keep ids across upgrades, so no value here may ever change.

use super::*;

fn volume(magic: u32, point_digest: u64, uuid: &[u8]) -> Volume {
    Volume {
        id: volume_id(magic, point_digest, uuid),
        has_uuid: !uuid.is_empty(),
        kind: FsType::from_magic(magic),
        is_local: is_local(magic),
        is_private: false,
        limits: OnceLock::new(),
        mount_fd: None,
        atime: AtimePolicy::new(0),
        disk: Disk::of((0, 0), false),
        mount: Mount {
            number: 0,
            point_digest,
            fsid_salt: 0,
            outer: None,
        },
        device: (0, 0),
    }
}

#[test]
fn every_form_of_id_stays_the_same() {
    let handle = |kind| KernelHandle::new(kind, &[2, 0, 0, 0, 0, 0, 0, 0]);
    let root = volume(0xef53, 0, b"uuid").id_by_handle(&handle(1), 2, true);
    let overlay = volume(0x794c_7630, 0, b"");
    let fuse = volume(0x6573_5546, mount_point_digest(&root, b"mnt"), b"");
    let birth = Timestamp {
        seconds: 0x1122_3344,
        nanoseconds: 0x5566,
    };
    let ids = [
        root,
        overlay.id_by_handle(&handle(0xf8), 9, false),
        overlay.id_by_handle(&handle(0xf8), 9, true),
        fuse.id_by_birth(9, birth),
    ];
    assert_eq!(
        ids.map(|id| format!("{id:?}")),
        [
            "01d3b68a1165d9fd4d010200000000000000",
            "0216583a3dc004b72adfc28a69f10cc41ced17f82279a1cdd0",
            "0216583a3dc004b72a073b1bc96c052bb94ce523c557582826",
            "0392b5fce5b5a9704e0000000000000009000000001122334400005566"
        ]
    );
}

#[test]
fn zfs_counts_as_local_and_cluster_file_systems_do_not() {
    const LUSTRE: u32 = 0x0bd0_0bd0;
    assert!(
        [magic::EXT4, magic::OVERLAY, magic::ZFS]
            .into_iter()
            .all(is_local)
    );
    assert!(![magic::CEPH, magic::FUSE, LUSTRE].into_iter().any(is_local));
}

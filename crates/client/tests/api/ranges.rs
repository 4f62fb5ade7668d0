//! Allocating, deallocating and copying ranges of a file.

use flitfs_client::Version;

use crate::local_export::{errno, in_each_version};

#[tokio::test]
async fn ranges_are_allocated_and_deallocated_in_version_4_2_only() {
    in_each_version(async |served| {
        served.write("file", "contents");
        let file = served.open("file").await;
        let errors = [
            errno(file.allocate(4..12).await),
            errno(file.deallocate(1..3).await),
        ];
        if served.mount().version() < Version::V4_2 {
            assert_eq!(errors, [Some(libc::EOPNOTSUPP); 2]);
            assert_eq!(served.read("file"), b"contents");
        } else {
            assert_eq!(errors, [None; 2]);
            assert_eq!(served.read("file"), b"c\0\0tents\0\0\0\0");
        }
        assert_eq!(errno(file.allocate(5..5).await), Some(libc::EINVAL));
    })
    .await;
}

#[tokio::test]
async fn a_range_is_copied_to_another_offset_in_version_4_2_only() {
    in_each_version(async |served| {
        served.write("source", "0123456789");
        served.write("file", "abcdef");
        let (source, file) = (served.open("source").await, served.open("file").await);
        let copied = file.copy_range(&source, 6..9, 1).await.unwrap();
        file.commit().await.unwrap();
        let expected = match served.mount().version() {
            Version::V4_2 => (3, b"a678ef".to_vec()),
            _ => (0, b"abcdef".to_vec()),
        };
        assert_eq!((copied, served.read("file")), expected);
    })
    .await;
}

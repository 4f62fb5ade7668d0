use super::*;
use crate::digest::digest64;

fn key(number: u64) -> FileKey {
    FileKey(digest64(&[&number.to_be_bytes()]))
}

fn note(index: &Index, number: u64, name: &str, is_there: bool) {
    index.update(key(number), FileKey(1), Name::new(name).unwrap(), is_there);
}

fn names(index: &Index, number: u64) -> Vec<String> {
    let names = index.names(key(number)).into_iter();
    names
        .map(|it| String::from_utf8(it.name).unwrap())
        .collect()
}

#[test]
fn the_index_loses_no_name_by_growing_or_reopening() {
    let file = tempfile::tempfile().unwrap();
    let index = Index::new(file.try_clone().ok()).unwrap();
    let name = |number| format!("{number:0width$}", width = number as usize % 256);
    (0..3000).for_each(|number| note(&index, number, &name(number), true));
    index.flush();
    assert!(index.pending.lock().is_empty());
    assert!(file.metadata().unwrap().len() <= 2 << 20);

    let index = Index::new(Some(file)).unwrap();
    assert!((0..3000).all(|number| names(&index, number) == [name(number)]));
}

#[test]
fn queued_index_changes_override_written_ones() {
    let index = Index::new(None).unwrap();
    note(&index, 0, "old", true);
    index.flush();
    note(&index, 0, "old", false);
    note(&index, 0, "new", true);
    assert_eq!(names(&index, 0), ["new"]);
    index.flush();
    assert_eq!(names(&index, 0), ["new"]);
}

#[test]
fn the_index_keeps_only_the_latest_hard_links() {
    let index = Index::new(None).unwrap();
    for name in ["a", "b", "c", "d", "e", "f"] {
        note(&index, 0, name, true);
        index.flush();
    }
    assert_eq!(names(&index, 0), ["f", "e", "d", "c"]);
}

#[test]
fn a_full_index_drops_its_oldest_records() {
    let mut index = Index::new(None).unwrap();
    index.pages_max = 2;
    for number in 0..1000 {
        note(&index, number, "name", true);
        index.flush();
    }
    assert_eq!(index.file.metadata().unwrap().len(), 2 * PAGE_BYTES as u64);
    assert!(names(&index, 0).is_empty());
    assert!((900..1000).all(|number| names(&index, number) == ["name"]));
}

#[test]
fn lookups_wait_for_a_long_queue_unless_its_writer_is_stuck() {
    let index = Arc::new(Index::new(None).unwrap());
    // Removals of absent names change no page, and so are quick to write.
    (0..BACKLOG_MAX as u64).for_each(|number| note(&index, number, "name", false));
    note(&index, u64::MAX, "last", true);

    let stuck = index.flushing.lock();
    index.throttle();
    assert_eq!(index.backlog(), BACKLOG_MAX + 1);
    drop(stuck);
    assert!(index.writer.wait_until_idle(Duration::from_secs(60)));
    assert_eq!(index.backlog(), 0);
    assert_eq!(names(&index, u64::MAX), ["last"]);
}

//! Comparing a source's modification time with its copy's, where the destination may round times.
//!
//! Neither NFS nor Linux reliably tells how a file system rounds. So when two times differ as if by
//! rounding, a temporary file is given an odd time, to see what becomes of it. That is done once for
//! each file system.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::time::{Duration, SystemTime};

use tokio::sync::Mutex;

use super::side::{self, Destination, Inode, TempFile};
use crate::mount::{SetAttributes, SetTime};
use crate::{Metadata, Result};

/// The steps, in nanoseconds, in which the file systems of a destination keep time.
pub(super) struct Rounding {
    by_device: Mutex<HashMap<u64, u128>>,
    may_write: bool,
}

impl Rounding {
    pub(super) fn new(may_write: bool) -> Self {
        Self {
            by_device: Mutex::default(),
            may_write,
        }
    }

    /// How the modification time of `copy`, which is `dir` or lies in it, compares to `source`'s.
    pub(super) async fn compare(
        &self,
        dir: &impl Destination,
        copy: &Metadata,
        source: &Metadata,
    ) -> Result<Ordering> {
        let wanted = dir.nearest_time(source.modified);
        let difference = distance(copy.modified, wanted);
        let is_rounded = difference == 0
            || difference < widest_step(copy.modified) && difference < self.step(dir, copy).await?;
        Ok(if is_rounded {
            Ordering::Equal
        } else {
            copy.modified.cmp(&wanted)
        })
    }

    async fn step(&self, dir: &impl Destination, copy: &Metadata) -> Result<u128> {
        // Where nothing can be written, the ctime serves: the file system has chosen it itself.
        let assumed = widest_step(copy.changed);
        let device = dir.initial_metadata().device;
        let mut by_device = self.by_device.lock().await;
        if let Some(&step) = by_device.get(&device) {
            return Ok(step);
        }
        if !self.may_write {
            return Ok(assumed);
        }
        let step = match Box::pin(measure(dir)).await {
            Err(error) if error.cause().is_lasting() => return Err(error),
            Err(_) => return Ok(assumed),
            Ok(step) => step,
        };
        if by_device.len() == DEVICES_MAX {
            by_device.clear();
        }
        by_device.insert(device, step);
        Ok(step)
    }
}

async fn measure(dir: &impl Destination) -> Result<u128> {
    let odd_time = SystemTime::UNIX_EPOCH + Duration::new(1_000_000_001, 123_456_789);
    let odd_time = Some(SetTime::Client(odd_time));
    let (file, _) = dir
        .create_temp_file(OsStr::new(""), side::temporary_name(), None)
        .await?;
    let inode = file.inode();
    let kept = async {
        let times = SetAttributes {
            accessed: odd_time,
            modified: odd_time,
            ..SetAttributes::default()
        };
        inode.set(times).await?;
        inode.stat().await
    };
    let kept = kept.await;
    file.discard().await?;
    Ok(widest_step(kept?.modified))
}

/// The widest step to which `time` may have been rounded.
fn widest_step(time: SystemTime) -> u128 {
    let nanoseconds = distance(time, SystemTime::UNIX_EPOCH);
    let mut steps = STEPS.into_iter();
    steps
        .find(|&step| nanoseconds.is_multiple_of(step))
        .unwrap_or(1)
}

fn distance(one: SystemTime, other: SystemTime) -> u128 {
    let distance = one.duration_since(other);
    distance.unwrap_or_else(|it| it.duration()).as_nanos()
}

const SECOND: u128 = 1_000_000_000;
/// Those of FAT, of many older file systems, of exFAT, of object stores, of UFS, and of NTFS.
const STEPS: [u128; 6] = [2 * SECOND, SECOND, 10_000_000, 1_000_000, 1000, 100];
const DEVICES_MAX: usize = 1024;

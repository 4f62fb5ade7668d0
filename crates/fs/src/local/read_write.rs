//! Chooses the quickest path for each read and write. The rarer paths are boxed, to keep the
//! futures small.

use std::fs::File;

use bytes::Bytes;

use super::durability::{DirtySlot, Flush};
use super::job::{JobContext, Waits};
use super::node::LocalNode;
use super::pending_flush::SMALL_FILE_BYTES_MAX;
use super::{LocalFs, cached, data, retry};
use crate::{Context, Result, Stability};

impl LocalFs {
    pub(super) async fn read_range(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        len: usize,
    ) -> Result<Bytes> {
        let is_cold = match cached::reader(cx.caller, file) {
            Some(reader) => match cached::read(cx, file, &reader, offset, len) {
                Some(data) => return Ok(data),
                None => true,
            },
            None => false,
        };
        let job = Box::pin(async {
            let file = self.with_cached_access(cx, file);
            let pool = cx.pool().clone();
            let waits = Waits::seldom_if(file.allowed.read && !is_cold);
            self.read_job(cx, &file, waits, move |job, file| {
                job.read_data(file, offset, len, &pool)
            })
            .await
        });
        job.await
    }

    pub(super) async fn write_range(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        data: Bytes,
        stability: Stability,
    ) -> Result<usize> {
        let flush: Flush = match stability {
            Stability::Unstable => match self.core.durability.reserve_dirty_slot(&file.inode.id) {
                Some(slot) => {
                    return self
                        .write_deferring_flush(cx, file, offset, data, slot)
                        .await;
                }
                None => File::sync_data,
            },
            Stability::Data => File::sync_data,
            Stability::File => File::sync_all,
        };
        let end = offset.saturating_add(data.len() as u64);
        if end.max(file.attributes.size) <= SMALL_FILE_BYTES_MAX {
            return Box::pin(self.write_small_file(cx, file, offset, data, flush)).await;
        }
        let write =
            move |job: &JobContext, file: &LocalNode| job.write_stable(file, offset, &data, flush);
        Box::pin(self.change_job(cx, file, Waits::Often, write)).await
    }

    /// A stable write whose flush can be shared with other calls.
    async fn write_small_file(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        data: Bytes,
        flush: Flush,
    ) -> Result<usize> {
        let epoch = self.core.durability.epoch();
        let written = data.clone();
        let job = self.durable_job(cx, file, Waits::Seldom, move |job, file| {
            job.write_and_flush_later(file, offset, &written, flush)
        });
        let count = job.await?;
        if self.core.durability.epoch() == epoch {
            return Ok(count);
        }
        // Another call's flush may have taken the error that was meant for this write.
        self.change_job(cx, file, Waits::Often, move |job, file| {
            retry::finish(|| job.write_stable(file, offset, &data, flush))
        })
        .await
    }

    async fn write_deferring_flush(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        data: Bytes,
        slot: DirtySlot,
    ) -> Result<usize> {
        let switches = self.core.credentials.switches_for(cx.caller)
            && data::writer_matters(file, offset, data.len());
        if !switches && let Some(writer) = cached::writer(cx.caller, file) {
            // This job opens nothing, so it waits for no descriptors.
            cx.note_change();
            let core = self.core.clone();
            let inode = file.inode.clone();
            let job = file.inode.volume.disk.changes.workers.run_brief(move || {
                let count = data::write_most(&writer, offset, &data)?;
                core.durability.mark_dirty(&inode, &writer, slot);
                Ok(count)
            });
            return job.await;
        }
        let job = Box::pin(async {
            let file = self.with_cached_access(cx, file);
            let waits = Waits::seldom_if(file.allowed.write && !switches);
            self.change_job(cx, &file, waits, move |job, file| {
                job.write_unstable(file, offset, &data, slot)
            })
            .await
        });
        job.await
    }
}

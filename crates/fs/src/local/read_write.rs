//! The quickest way for each read and write. The rarer ways are boxed, to keep the futures small.

use std::fs::File;

use bytes::Bytes;

use super::blocking::{Blocking, Waits};
use super::durability::{Flush, Room};
use super::node::LocalNode;
use super::{LocalFs, cached, data};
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
            let (file, pool) = (self.with_answers(cx, file), cx.pool().clone());
            let waits = Waits::seldom_if(file.allowed.read && !is_cold);
            self.inspect(cx, &file, waits, move |job, file| {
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
            Stability::Unstable => match self.inner.durability.room_for(&file.inode.id) {
                Some(room) => return self.write_in_room(cx, file, offset, data, room).await,
                None => File::sync_data,
            },
            Stability::Data => File::sync_data,
            Stability::File => File::sync_all,
        };
        let write =
            move |job: &Blocking, file: &LocalNode| job.write_stable(file, offset, &data, flush);
        Box::pin(self.change(cx, file, Waits::Often, write)).await
    }

    async fn write_in_room(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        data: Bytes,
        room: Room,
    ) -> Result<usize> {
        let switches = self.inner.credentials.switches_for(cx.caller)
            && data::writer_matters(file, offset, data.len());
        if !switches && let Some(writer) = cached::writer(cx.caller, file) {
            // This job opens nothing, so it waits for no descriptors.
            cx.note_change();
            let (inner, inode) = (self.inner.clone(), file.inode.clone());
            let job = file.inode.volume.disk.changes.workers.run_brief(move || {
                let count = data::write_most(&writer, offset, &data)?;
                inner.durability.wrote(&inode, &writer, room);
                Ok(count)
            });
            return job.await;
        }
        let job = Box::pin(async {
            let file = self.with_answers(cx, file);
            let waits = Waits::seldom_if(file.allowed.write && !switches);
            self.change(cx, &file, waits, move |job, file| {
                job.write_unstable(file, offset, &data, room)
            })
            .await
        });
        job.await
    }
}

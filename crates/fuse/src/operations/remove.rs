//! Removing and renaming, and keeping a removed file alive while it is open.
//!
//! An NFSv3 server knows nothing of opens, and no server keeps a file without a name through a
//! restart. So an open file that loses its last name gets a *silly name* that begins with `.nfs`, as
//! with Linux's client. That name is removed when the file is closed.

use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use flitfs_client::mount::Node;
use fuser::INodeNo;
use rustix::io::Errno;
use tracing::warn;

use super::{Caller, FileSystem, is_errno, run_to_completion};
use crate::Result;
use crate::file::{File, SillyName};

impl FileSystem {
    pub(crate) async fn unlink(
        self: Arc<Self>,
        caller: Caller,
        dir: INodeNo,
        name: OsString,
    ) -> Result<()> {
        let node = self.find(&caller, dir, &name).await?.ok_or(Errno::NOENT)?;
        // NFSv4 would remove an empty directory that another client has put here.
        if node.metadata.is_dir() {
            return Err(Errno::ISDIR.into());
        }
        let handle = self.handle(dir)?;
        run_to_completion(async move {
            let file = self.files.get_or_insert(node.handle);
            let _open_lock = file.open_lock.lock().await;
            let ids = self.ids_changed_by(&[dir], &[node]);
            let Some(silly) = self
                .prepare_removal(&caller, &file, &node, dir, &name)
                .await?
            else {
                return self
                    .change(&ids, caller.mount.remove_file(handle, &name))
                    .await;
            };
            let rename = caller
                .mount
                .rename(node.handle, (handle, &name), (handle, &silly.name));
            self.change(&ids, rename).await?;
            self.keep_until_closed(&file, silly).await;
            Ok(())
        })
        .await
    }

    pub(crate) async fn rmdir(
        self: Arc<Self>,
        caller: Caller,
        dir: INodeNo,
        name: OsString,
    ) -> Result<()> {
        let node = self.find(&caller, dir, &name).await?.ok_or(Errno::NOENT)?;
        if !node.metadata.is_dir() {
            return Err(Errno::NOTDIR.into());
        }
        self.silly_removals.wait().await;
        let ids = self.ids_changed_by(&[dir], &[node]);
        self.change(&ids, caller.mount.remove_dir(self.handle(dir)?, &name))
            .await
    }

    pub(crate) async fn rename(
        self: Arc<Self>,
        caller: Caller,
        from: (INodeNo, OsString),
        to: (INodeNo, OsString),
    ) -> Result<()> {
        let (source, target) = tokio::try_join!(
            self.find(&caller, from.0, &from.1),
            self.find(&caller, to.0, &to.1),
        )?;
        let source = source.ok_or(Errno::NOENT)?;
        if let Some(file) = self.files.get(&source.handle) {
            check_not_silly(&file, from.0, &from.1)?;
        }
        self.prepare_new_name(&source.handle).await;
        self.silly_removals.wait().await;
        run_to_completion(async move {
            let nodes: Vec<_> = [source].into_iter().chain(target).collect();
            let ids = self.ids_changed_by(&[from.0, to.0], &nodes);
            let replace = self.replace(&caller, &source, target, (from.0, &from.1), (to.0, &to.1));
            self.change(&ids, replace).await?;
            let mut inodes = self.inodes.lock();
            if let Some(id) = inodes.find(&source) {
                inodes.locate(id, to.0, &to.1);
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn remove_silly_name(&self, silly: Option<SillyName>) {
        let Some(silly) = silly else { return };
        let removal = silly.mount.remove_file(silly.dir, &silly.name);
        if let Err(cause) = self.change(&[silly.dir_id], removal).await
            && !is_errno(&cause, Errno::NOENT)
            && !is_errno(&cause, Errno::STALE)
        {
            warn!(
                "a removed file is left as {}: {cause}",
                silly.name.display()
            );
        }
    }

    /// Renames `source`, where `target` is the file that has the new name now.
    async fn replace(
        &self,
        caller: &Caller,
        source: &Node,
        target: Option<Node>,
        from: (INodeNo, &OsStr),
        to: (INodeNo, &OsStr),
    ) -> Result<()> {
        let mount = &caller.mount;
        let dir = self.handle(to.0)?;
        let rename = mount.rename(source.handle, (self.handle(from.0)?, from.1), (dir, to.1));
        let Some(target) = target.filter(|target| target.handle != source.handle) else {
            return rename.await;
        };
        if target.metadata.is_dir() {
            // NFSv4 says "file exists" both for a directory that is not empty and for a mismatch.
            return match rename.await {
                Err(_) if !source.metadata.is_dir() => Err(Errno::ISDIR.into()),
                Err(cause) if is_errno(&cause, Errno::EXIST) => Err(Errno::NOTEMPTY.into()),
                renamed => renamed,
            };
        }
        let file = self.files.get_or_insert(target.handle);
        let _open_lock = file.open_lock.lock().await;
        let Some(silly) = self
            .prepare_removal(caller, &file, &target, to.0, to.1)
            .await?
        else {
            return rename.await;
        };
        // With a second link, the name is never missing for other clients.
        let is_linked = mount
            .hard_link(target.handle, dir, &silly.name)
            .await
            .is_ok();
        if !is_linked {
            mount
                .rename(target.handle, (dir, to.1), (dir, &silly.name))
                .await?;
        }
        let renamed = rename.await;
        match renamed {
            Ok(()) => self.keep_until_closed(&file, silly).await,
            Err(_) if is_linked => self.remove_silly_name(Some(silly)).await,
            Err(_) => {
                mount
                    .rename(target.handle, (dir, &silly.name), (dir, to.1))
                    .await?
            }
        }
        renamed
    }

    /// Gets `file` ready to lose `name`. Returns a silly name if it will need one.
    async fn prepare_removal(
        &self,
        caller: &Caller,
        file: &File,
        node: &Node,
        dir: INodeNo,
        name: &OsStr,
    ) -> Result<Option<SillyName>> {
        check_not_silly(file, dir, name)?;
        file.return_delegation().await;
        if file.state.lock().opens == 0 || node.metadata.links > 1 {
            return Ok(None);
        }
        let inode = node.metadata.inode;
        let random = RandomState::new().hash_one(inode);
        Ok(Some(SillyName {
            mount: caller.mount.clone(),
            dir: self.handle(dir)?,
            dir_id: dir,
            name: format!(".nfs{inode:016x}{random:016x}").into(),
        }))
    }

    async fn keep_until_closed(&self, file: &File, silly: SillyName) {
        let unneeded = {
            let mut state = file.state.lock();
            let is_closed = state.opens == 0;
            state.silly_name = Some(silly);
            state.silly_name.take_if(|_| is_closed)
        };
        self.remove_silly_name(unneeded).await;
    }

    /// The directories, and those of `nodes` that the kernel knows.
    fn ids_changed_by(&self, dirs: &[INodeNo], nodes: &[Node]) -> Vec<INodeNo> {
        let inodes = self.inodes.lock();
        let files = nodes.iter().filter_map(|node| inodes.find(node));
        dirs.iter().copied().chain(files).collect()
    }
}

fn check_not_silly(file: &File, dir: INodeNo, name: &OsStr) -> Result<()> {
    let silly = &file.state.lock().silly_name;
    if silly
        .as_ref()
        .is_some_and(|it| it.dir_id == dir && it.name == name)
    {
        return Err(Errno::BUSY.into());
    }
    Ok(())
}

//! Extended attributes (RFC 8276). Names here are as on the wire, without `user.`.

use std::io::ErrorKind;

use flitfs_nfs::v4::{self, SetXattrHow, Status};

use super::Mount;
use super::compound::{Compound, CompoundReply};
use crate::Cause;
use crate::model::{Handle, XATTR_BYTES_MAX, XattrMode};

impl Mount {
    pub(crate) async fn get_xattr(&self, file: Handle, name: &[u8]) -> Result<Vec<u8>, Cause> {
        let call = Compound::at(file).then(&v4::GetXattr(name));
        let answer = self.call_xattr(call.expecting(XATTR_BYTES_MAX)).await?;
        Ok(answer.results()?.take::<v4::GetXattr>()?.into())
    }

    pub(crate) async fn set_xattr(
        &self,
        file: Handle,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<(), Cause> {
        let how = match mode {
            XattrMode::Either => SetXattrHow::Either,
            XattrMode::Create => SetXattrHow::Create,
            XattrMode::Replace => SetXattrHow::Replace,
        };
        let call = Compound::at(file).then_once(&v4::SetXattr { how, name, value });
        self.call_xattr(call).await?.check()
    }

    pub(crate) async fn remove_xattr(&self, file: Handle, name: &[u8]) -> Result<(), Cause> {
        let call = Compound::at(file).then_once(&v4::RemoveXattr(name));
        let answer = self.call_xattr(call).await?;
        let outcome = answer.outcome(answer.check());
        if outcome.failed_as_second_run(ErrorKind::NotFound) {
            return Ok(());
        }
        outcome.result
    }

    pub(crate) async fn list_xattrs(&self, file: Handle) -> Result<Vec<Vec<u8>>, Cause> {
        let len = self.limits.list_bytes;
        let mut list = v4::ListXattrs {
            cookie: 0,
            maxcount: len as u32,
        };
        let mut names = Vec::new();
        let mut bytes = 0;
        loop {
            let call = Compound::at(file).then(&list).expecting(len);
            let answer = self.call_xattr(call).await?;
            let page = answer.results()?.take::<v4::ListXattrs>()?;
            bytes += page.names.iter().map(|name| name.len() + 1).sum::<usize>();
            if bytes > XATTR_BYTES_MAX {
                return Err(rustix::io::Errno::TOOBIG.into());
            }
            names.extend(page.names.iter().map(|name| name.to_vec()));
            if page.eof {
                return Ok(names);
            }
            if page.names.is_empty() {
                return Err(Cause::Protocol("a LISTXATTRS has neither names nor an end"));
            }
            list.cookie = page.cookie;
        }
    }

    async fn call_xattr(&self, call: Compound) -> Result<CompoundReply<'_>, Cause> {
        let answer = self.call(call).await?;
        match answer.status {
            // A server that predates RFC 8276 does not know the operations at all.
            Some(Status::NOTSUPP | Status::OP_ILLEGAL) => Err(Cause::NoXattrs),
            _ => Ok(answer),
        }
    }
}

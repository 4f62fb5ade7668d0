//! What a mount's daemon and its parent say to each other.
//!
//! The daemon sends a [`Report`]. The parent answers a request for a device with the device, and
//! otherwise says only one thing, by closing its end: that it no longer needs the mount.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::AsyncReadExt;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Report {
    /// The mount works.
    Mounted,
    /// The daemon may not mount, so the parent is to do that in a namespace.
    NeedsDevice,
}

pub(super) fn pair() -> io::Result<(ToDaemon, ToParent)> {
    let (parent, daemon) = UnixStream::pair()?;
    Ok((ToDaemon(parent), ToParent(daemon)))
}

/// The parent's end.
pub(super) struct ToDaemon(UnixStream);

impl ToDaemon {
    /// Returns `None` if the daemon has ended.
    pub(super) fn receive(&self) -> Option<Report> {
        let mut byte = [0];
        (&self.0).read_exact(&mut byte).ok()?;
        let mut reports = [Report::Mounted, Report::NeedsDevice].into_iter();
        reports.find(|&report| [report as u8] == byte)
    }

    pub(super) fn send_device(&self, device: BorrowedFd) -> io::Result<()> {
        let devices = [device];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&devices));
        sendmsg(
            &self.0,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::empty(),
        )?;
        Ok(())
    }

    pub(super) fn close(&self) {
        // This fails only if the daemon has ended already.
        _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

/// The daemon's end.
pub(super) struct ToParent(UnixStream);

impl ToParent {
    pub(super) fn send(&self, report: Report) -> io::Result<()> {
        (&self.0).write_all(&[report as u8])
    }

    /// Returns `None` if the parent has given up.
    pub(super) fn receive_device(&self) -> io::Result<Option<OwnedFd>> {
        // `Self::closed` may have made the socket non-blocking.
        self.0.set_nonblocking(false)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut byte = [0];
        let data = &mut [IoSliceMut::new(&mut byte)];
        recvmsg(&self.0, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        Ok(match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(mut devices)) => devices.next(),
            _ => None,
        })
    }

    /// Returns when the parent has closed its end, or has died.
    pub(super) async fn closed(&self) -> io::Result<()> {
        self.0.set_nonblocking(true)?;
        let mut stream = tokio::net::UnixStream::from_std(self.0.try_clone()?)?;
        _ = stream.read_u8().await;
        Ok(())
    }
}

impl AsFd for ToParent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

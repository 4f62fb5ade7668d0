//! Calls that are made to try the RDMA transport, not for their results. None changes anything.

use bytes::Bytes;
use flitfs_nfs::{Request, v3};
use flitfs_rpc::client::{Delivery, Layout, ReplySize};
use flitfs_rpc::rpcrdma::{Complaint, Header};
use flitfs_rpc::{self as rpc, Credential, Procedure};
use flitfs_xdr::Message;

use super::call::small_reply;
use super::narrow;
use crate::Cause;
use crate::link::Link;
use crate::model::{Handle, LIST_BYTES_MAX};

impl Link {
    /// Makes a short call.
    pub(crate) async fn ping(&self) -> Result<Option<Delivery>, Cause> {
        self.null(0, Layout::Plain).await
    }

    /// Sends a call that fills the inline threshold and the longest packet. Returns its length.
    pub(crate) async fn send_long(&self) -> Result<usize, Cause> {
        let inline_bytes = self.rpc.negotiated().map(|terms| terms.call_inline_bytes);
        let len = inline_bytes.unwrap_or_default().max(PACKET_BYTES_MAX);
        self.null(len - NULL_SEND_BYTES, Layout::Plain).await?;
        Ok(len)
    }

    /// Draws a reply that nearly fills the inline threshold. Returns its length, if the server obliges.
    pub(crate) async fn receive_long(&self) -> Result<Option<usize>, Cause> {
        match self.null(0, Layout::FullHeader).await {
            Err(Cause::Rpc(rpc::Error::Complaint(Complaint::Chunk))) => Ok(None),
            delivery => Ok(delivery?.map(|delivery| delivery.send_bytes)),
        }
    }

    /// Has full-size packets pass both ways.
    pub(crate) async fn exchange_long(&self) -> Result<(), Cause> {
        self.send_long().await?;
        self.receive_long().await.map(drop)
    }

    /// Calls NULL with `extra_bytes` behind it. A refusal, which has no delivery, is as good an
    /// answer as any: the call got there and back.
    async fn null(&self, extra_bytes: usize, layout: Layout) -> Result<Option<Delivery>, Cause> {
        let procedure = Procedure {
            program: v3::PROGRAM,
            version: v3::VERSION,
            number: v3::Null::NUMBER,
        };
        let mut extra = Message::new();
        extra.put_fixed(&vec![0; extra_bytes]);
        let size = ReplySize::new(0).with_layout(layout);
        match self
            .rpc
            .call(procedure, &Credential::None, &extra, size)
            .await
        {
            Ok(reply) => Ok(reply.delivery()),
            Err(rpc::Error::Refused(_)) => Ok(None),
            Err(error) => Err(Cause::Rpc(error)),
        }
    }

    /// A file's inode number, by a GETATTR in a position-zero Read chunk.
    pub(crate) async fn inode_by_position_zero(&self, file: Handle) -> Result<u64, Cause> {
        let size = small_reply().with_layout(Layout::PositionZero);
        let answer = self
            .exchange(
                &v3::GetAttr {
                    object: narrow(file),
                },
                size,
            )
            .await?;
        Ok(answer.results::<v3::GetAttr>()?.fileid)
    }

    /// The start of a file, and how much of it came in a Write chunk.
    pub(crate) async fn read_by_write_chunk(
        &self,
        file: Handle,
        len: usize,
    ) -> Result<(Bytes, usize), Cause> {
        let count = len as u32;
        let arguments = v3::Read {
            file: narrow(file),
            offset: 0,
            count,
        };
        let answer = self
            .exchange(&arguments, small_reply().with_bulk(len))
            .await?;
        let data = answer.results::<v3::Read>()?.data.into_bytes()?;
        Ok((
            data,
            answer
                .reply
                .delivery()
                .unwrap_or_default()
                .write_chunk_bytes,
        ))
    }

    /// Lists the start of a directory. Returns how much of the reply came in the Reply chunk.
    pub(crate) async fn list_by_reply_chunk(
        &self,
        dir: Handle,
        len: usize,
        layout: Layout,
    ) -> Result<usize, Cause> {
        let count = len as u32;
        let arguments = v3::ReadDirPlus {
            dir: narrow(dir),
            cookie: 0,
            verifier: [0; 8],
            dir_count: count,
            max_count: count,
        };
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX + LIST_BYTES_MAX);
        let answer = self.exchange(&arguments, size.with_layout(layout)).await?;
        answer.results::<v3::ReadDirPlus>()?;
        Ok(answer
            .reply
            .delivery()
            .unwrap_or_default()
            .reply_chunk_bytes)
    }
}

/// InfiniBand's largest MTU.
pub(crate) const PACKET_BYTES_MAX: usize = 4096;
/// The transport header, and the ten words of a call without credentials.
const NULL_SEND_BYTES: usize = Header::BYTES_MIN + 40;

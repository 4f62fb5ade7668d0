//! The NFSv4.1 and 4.2 front end (RFC 5661, 7862, 8276).
//!
//! `compound` runs the operations of a call, and `dispatch` finds each one's handler. A handler is
//! a method of [`Compound`] that asks the export, as in NFSv3, and returns its results.

mod acl;
mod attributes;
mod compound;
mod convert;
mod directory;
mod dispatch;
mod failure;
mod file;
mod filehandle;
mod listing;
mod metadata;
mod sparse;
mod state;
mod xattr;

use std::sync::Arc;

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::{self, Opcode};
use flitfs_rpc::Refusal;
use flitfs_rpc::server::{Call, Fault};
use flitfs_xdr::{self as xdr, Decoder, Message};

use self::compound::Compound;
use self::failure::{Failure, Reply};
pub(crate) use self::state::State;
use crate::export::Actor;

/// What NFSv4 remembers between calls.
pub(crate) struct V4<F: FileSystem> {
    pub(crate) state: Arc<State<F>>,
}

impl<F: FileSystem> V4<F> {
    pub(crate) fn new(state: Arc<State<F>>) -> Self {
        Self { state }
    }

    pub(crate) fn call(
        &self,
        actor: &Actor<F>,
        call: Call,
        out: &mut Message,
    ) -> Result<(), Fault> {
        if call.procedure.number != v4::COMPOUND {
            return Err(Refusal::ProcedureUnavailable.into());
        }
        Compound::serve(self, actor, &call, out)
    }
}

/// The first operation of a COMPOUND that does more than say where to act.
pub(crate) fn main_operation(mut arguments: Decoder) -> Result<Opcode, xdr::Error> {
    arguments.decode::<v4::Compound>()?;
    let mut opcode = arguments.decode()?;
    // Enough for SEQUENCE, PUTFH, SAVEFH and PUTFH.
    for _ in 0..4 {
        match opcode {
            Opcode::SEQUENCE => _ = arguments.decode::<v4::Sequence>()?,
            Opcode::PUTFH => _ = arguments.decode::<&[u8]>()?,
            Opcode::SAVEFH => {}
            _ => break,
        }
        opcode = arguments.decode()?;
    }
    Ok(opcode)
}

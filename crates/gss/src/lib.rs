//! Kerberos security contexts, through the GSSAPI (RFC 2743, RFC 4121).
//!
//! MIT's `libgssapi_krb5` is loaded on first use, so a program that uses no Kerberos does not need
//! it. The library finds the configuration and the user's tickets in its usual places, such as
//! `KRB5_CONFIG` and `KRB5CCNAME`.
//!
//! A client [initiates](Initiating) a [`Context`], and a server [accepts](Keytab::accept) it, in one
//! round trip. Both steps may block, on files or on the KDC. Using a context takes only CPU time.

#![allow(unsafe_code)]

mod context;
mod error;
mod establish;
mod handles;
mod library;

pub use context::Context;
pub use error::{Error, ErrorKind};
pub use establish::{Accepted, Initiating, Keytab};
pub use handles::Token;

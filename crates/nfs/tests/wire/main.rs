//! The wire types against literal words.

mod v3;
mod v4;

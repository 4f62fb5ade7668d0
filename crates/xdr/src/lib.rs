//! An XDR codec (RFC 4506) that borrows what it decodes and keeps bulk data out of line.
//!
//! | XDR | Rust |
//! |---|---|
//! | `int`, `unsigned int`, `hyper`, `unsigned hyper`, `bool`, `void` | `i32`, `u32`, `i64`, `u64`, `bool`, `()` |
//! | `opaque[N]` | `[u8; N]` |
//! | `opaque<>`, `string<>` | `&[u8]`, or [`Bulk`] where a transport may move it by itself |
//! | `T<>` | `Vec<T>` |
//! | `T *` | `Option<T>`, or [`List<T>`] where it chains |
//! | `struct` | a struct that derives [`Encode`] and [`Decode`] |
//! | `enum`, `union` | an enum that derives them, with a discriminant on every variant |
//!
//! ```
//! use flitfs_xdr::{Decode, Decoder, Encode};
//!
//! #[derive(Debug, Decode, Encode, PartialEq)]
//! #[repr(u32)]
//! enum Target<'a> {
//!     Root = 0,
//!     Entry { directory: u64, name: &'a [u8] } = 1,
//! }
//!
//! let target = Target::Entry { directory: 7, name: b"a" };
//! let bytes = target.to_message().into_bytes()?;
//! assert_eq!(bytes.len(), 20);
//! assert_eq!(Decoder::new(&bytes).decode(), Ok(target));
//! # Ok::<(), std::io::Error>(())
//! ```

mod bulk;
mod decode;
mod encode;
mod list;

pub use bulk::{Bulk, FileRange, Unplaced};
pub use decode::{Decode, Decoder, Error};
pub use encode::{Encode, Message, Part, Position};
pub use flitfs_xdr_derive::{Decode, Encode};
pub use list::List;

/// The zero bytes that round an item of `len` bytes up to a multiple of four.
pub fn padding(len: usize) -> &'static [u8] {
    &[0; 3][..len.wrapping_neg() % 4]
}

/// The length of an item of `len` bytes with its padding.
pub const fn padded(len: usize) -> usize {
    len.next_multiple_of(4)
}

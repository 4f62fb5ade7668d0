//! Decoding: the [`Decode`] trait, and the [`Decoder`] that it reads from.

use bytes::Bytes;

use crate::{Bulk, Unplaced, padding};

/// A value that can be read from XDR, possibly borrowing from the stream.
pub trait Decode<'a>: Sized {
    /// Reads the next value.
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error>;
}

/// A position in a received XDR stream. Cloning it is cheap and gives an independent position.
#[derive(Clone, Debug)]
pub struct Decoder<'a> {
    stream: &'a Bytes,
    rest: &'a [u8],
    placed: &'a [Bytes],
}

impl<'a> Decoder<'a> {
    /// Starts at the beginning of a whole stream.
    pub fn new(stream: &'a Bytes) -> Self {
        Self::with_placed(stream, &[])
    }

    /// Starts at the beginning of a stream whose first [`Bulk`] items were placed directly, as by
    /// RDMA.
    ///
    /// `placed` has the data of those items, in order. The stream has neither that data nor its
    /// padding, but it still has each length word, which decides how much of the data counts.
    pub fn with_placed(stream: &'a Bytes, placed: &'a [Bytes]) -> Self {
        Self {
            stream,
            rest: stream,
            placed,
        }
    }

    /// Reads the next value.
    #[inline]
    pub fn decode<T: Decode<'a>>(&mut self) -> Result<T, Error> {
        T::decode(self)
    }

    /// Reads `len` bytes that have no length word, and skips their padding.
    #[inline]
    pub fn fixed(&mut self, len: usize) -> Result<&'a [u8], Error> {
        let (bytes, rest) = self.rest.split_at_checked(len).ok_or(Error::Truncated)?;
        self.rest = rest.get(padding(len).len()..).ok_or(Error::Truncated)?;
        Ok(bytes)
    }

    /// Reads a length word that may be at most `max`.
    pub fn length(&mut self, max: usize) -> Result<usize, Error> {
        match self.decode::<u32>()? as usize {
            len if len > max => Err(Error::TooLong { len, max }),
            len => Ok(len),
        }
    }

    /// Reads an `opaque<max>` or `string<max>`.
    pub fn opaque(&mut self, max: usize) -> Result<&'a [u8], Error> {
        let len = self.length(max)?;
        self.fixed(len)
    }

    /// Reads an `opaque<max>` that holds XDR itself, and returns a decoder confined to it.
    pub fn nested(&mut self, max: usize) -> Result<Self, Error> {
        Ok(Self {
            stream: self.stream,
            rest: self.opaque(max)?,
            placed: &[],
        })
    }

    /// Skips the next directly placed item, for a result that turned out to have no bulk item. This
    /// is the counterpart of [`Message::skip_bulk`](crate::Message::skip_bulk).
    pub fn skip_placed(&mut self) {
        self.placed.split_off_first();
    }

    /// The bytes not yet read.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }
}

/// Why a stream could not be decoded.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The stream ends inside an item.
    #[error("the message ends too early")]
    Truncated,
    /// An item is longer than its type allows.
    #[error("an item has length {len}, over its limit of {max}")]
    TooLong {
        /// The length in the stream.
        len: usize,
        /// The limit.
        max: usize,
    },
    /// An enum, union or boolean has a value that its type does not define.
    #[error("{value} is not a valid {name}")]
    Discriminant {
        /// The name of the type.
        name: &'static str,
        /// The value in the stream.
        value: u32,
    },
}

impl<'a> Decode<'a> for Bulk {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error> {
        let len = decoder.decode::<u32>()? as usize;
        let bytes = match decoder.placed.split_off_first() {
            Some(placed) if placed.len() < len => return Err(Error::Truncated),
            Some(placed) => placed.slice(..len),
            None => decoder.stream.slice_ref(decoder.fixed(len)?),
        };
        Ok(bytes.into())
    }
}

impl<'a> Decode<'a> for Unplaced {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error> {
        Ok(Self(decoder.stream.slice_ref(decoder.decode()?).into()))
    }
}

macro_rules! decode_integers {
    ($($integer:ty),*) => {$(
        impl Decode<'_> for $integer {
            #[inline]
            fn decode(decoder: &mut Decoder<'_>) -> Result<Self, Error> {
                decoder.decode().map(Self::from_be_bytes)
            }
        }
    )*};
}

decode_integers!(u32, i32, u64, i64);

impl Decode<'_> for bool {
    #[inline]
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, Error> {
        match decoder.decode()? {
            0 => Ok(false),
            1 => Ok(true),
            value => Err(Error::Discriminant {
                name: "boolean",
                value,
            }),
        }
    }
}

impl Decode<'_> for () {
    fn decode(_: &mut Decoder<'_>) -> Result<Self, Error> {
        Ok(())
    }
}

impl<const N: usize> Decode<'_> for [u8; N] {
    #[inline]
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, Error> {
        decoder.fixed(N)?.try_into().map_err(|_| Error::Truncated)
    }
}

impl<'a> Decode<'a> for &'a [u8] {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error> {
        decoder.opaque(usize::MAX)
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Vec<T> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error> {
        // The peer chooses the count, so nothing is reserved for it. Each item takes at least a
        // word.
        let count = decoder.decode::<u32>()? as usize;
        if count > decoder.rest.len() / 4 {
            return Err(Error::Truncated);
        }
        (0..count).map(|_| decoder.decode()).collect()
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Option<T> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error> {
        decoder
            .decode::<bool>()?
            .then(|| decoder.decode())
            .transpose()
    }
}

//! Encoding: the [`Encode`] trait, and the [`Message`] that it appends to.

use std::io;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{Bulk, Unplaced, padded, padding};

/// A value that has an XDR form.
pub trait Encode {
    /// Appends the value to `message`.
    fn encode(&self, message: &mut Message);

    /// A message that holds just this value.
    fn to_message(&self) -> Message {
        let mut message = Message::new();
        self.encode(&mut message);
        message
    }
}

/// An XDR stream: encoded bytes, and the [`Bulk`] items that belong between them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    encoded: Vec<u8>,
    bulks: SmallVec<[BulkItem; 1]>,
}

#[derive(Clone, Debug, PartialEq)]
struct BulkItem {
    /// The offset in `encoded` just past its length word.
    at: usize,
    bulk: Bulk,
    /// Whether the item is eligible for direct data placement.
    is_eligible: bool,
}

impl Message {
    /// An empty message with room for a typical call or reply.
    pub fn new() -> Self {
        Self {
            encoded: Vec::with_capacity(256),
            bulks: SmallVec::new(),
        }
    }

    /// Appends a value.
    #[inline]
    pub fn put<T: Encode + ?Sized>(&mut self, value: &T) -> &mut Self {
        value.encode(self);
        self
    }

    /// Appends `bytes` and their padding, with no length word.
    #[inline]
    pub fn put_fixed(&mut self, bytes: &[u8]) -> &mut Self {
        self.encoded.extend_from_slice(bytes);
        self.encoded.extend_from_slice(padding(bytes.len()));
        self
    }

    /// Notes that a result which could have had a bulk item has none. This adds no bytes, but
    /// uses up the RDMA chunk that was meant for it (RFC 8267 §6.4.1).
    pub fn skip_bulk(&mut self) -> &mut Self {
        self.attach(Bytes::new().into(), true)
    }

    fn attach(&mut self, bulk: Bulk, is_eligible: bool) -> &mut Self {
        self.bulks.push(BulkItem {
            at: self.encoded.len(),
            bulk,
            is_eligible,
        });
        self
    }

    /// The present end of the message.
    pub fn position(&self) -> Position {
        Position {
            encoded: self.encoded.len(),
            bulks: self.bulks.len(),
        }
    }

    /// Overwrites the word that was appended next after `at`.
    pub fn patch(&mut self, at: Position, word: u32) {
        self.encoded[at.encoded..][..4].copy_from_slice(&word.to_be_bytes());
    }

    /// Drops all that was appended after `to`.
    pub fn truncate(&mut self, to: Position) {
        self.encoded.truncate(to.encoded);
        self.bulks.truncate(to.bulks);
    }

    /// A copy of all that was appended after `from`. It shares the bytes of bulk items.
    pub fn since(&self, from: Position) -> Self {
        let bulks = self.bulks[from.bulks..].iter().map(|item| BulkItem {
            at: item.at - from.encoded,
            ..item.clone()
        });
        Self {
            encoded: self.encoded[from.encoded..].to_vec(),
            bulks: bulks.collect(),
        }
    }

    /// The same message with a copy of each bulk item, so that it holds no file or larger buffer.
    pub fn into_owned(mut self) -> io::Result<Self> {
        for item in &mut self.bulks {
            item.bulk = Bytes::copy_from_slice(&item.bulk.clone().into_bytes()?).into();
        }
        Ok(self)
    }

    /// The length of the whole stream, with bulk items and their padding.
    pub fn len(&self) -> usize {
        self.encoded.len() + self.bulks().map(|bulk| padded(bulk.len())).sum::<usize>()
    }

    /// Whether nothing has been encoded.
    pub fn is_empty(&self) -> bool {
        self.encoded.is_empty()
    }

    /// The stream without the bytes and padding of its bulk items.
    pub fn reduced(&self) -> &[u8] {
        &self.encoded
    }

    /// The bulk items, in order.
    pub fn bulks(&self) -> impl Iterator<Item = &Bulk> {
        self.bulks.iter().map(|item| &item.bulk)
    }

    /// The stream in order. Whoever sends a bulk item must add its padding.
    pub fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let mut start = 0;
        // Runs of encoded bytes and bulk items alternate, with a run at each end.
        (0..=2 * self.bulks.len()).map(move |index| match self.bulks.get(index / 2) {
            None => Part::Encoded(&self.encoded[start..]),
            Some(item) if index.is_multiple_of(2) => {
                Part::Encoded(&self.encoded[std::mem::replace(&mut start, item.at)..item.at])
            }
            Some(item) if item.is_eligible => Part::Bulk(&item.bulk),
            Some(item) => Part::Unplaced(&item.bulk),
        })
    }

    /// The whole stream in one piece. This fails only if a bulk item cannot be read from its file.
    pub fn into_bytes(self) -> io::Result<Bytes> {
        if self.bulks.is_empty() {
            return Ok(self.encoded.into());
        }
        let mut flat = Self::default();
        flat.encoded.reserve(self.len());
        for part in self.parts() {
            match part {
                Part::Encoded(bytes) => flat.put_fixed(bytes),
                Part::Bulk(bulk) | Part::Unplaced(bulk) => {
                    flat.put_fixed(&bulk.clone().into_bytes()?)
                }
            };
        }
        Ok(flat.encoded.into())
    }
}

/// A position in a [`Message`], for patching or truncating it later.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    encoded: usize,
    bulks: usize,
}

/// A piece of a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part<'a> {
    /// Bytes that went through the encoder.
    Encoded(&'a [u8]),
    /// The bytes of a bulk item, without length word or padding.
    Bulk(&'a Bulk),
    /// The bytes of an [`Unplaced`] item, also without length word or padding.
    Unplaced(&'a Bulk),
}

/// Splices one message into another.
impl Encode for Message {
    fn encode(&self, message: &mut Message) {
        let base = message.encoded.len();
        message.encoded.extend_from_slice(&self.encoded);
        let bulks = self.bulks.iter().map(|item| BulkItem {
            at: base + item.at,
            ..item.clone()
        });
        message.bulks.extend(bulks);
    }
}

impl Encode for Bulk {
    fn encode(&self, message: &mut Message) {
        put_len(message, self.len());
        message.attach(self.clone(), true);
    }
}

impl Encode for Unplaced {
    fn encode(&self, message: &mut Message) {
        put_len(message, self.0.len());
        message.attach(self.0.clone(), false);
    }
}

macro_rules! encode_integers {
    ($($integer:ty),*) => {$(
        impl Encode for $integer {
            #[inline]
            fn encode(&self, message: &mut Message) {
                message.encoded.extend_from_slice(&self.to_be_bytes());
            }
        }
    )*};
}

encode_integers!(u32, i32, u64, i64);

impl Encode for bool {
    #[inline]
    fn encode(&self, message: &mut Message) {
        message.put(&u32::from(*self));
    }
}

impl Encode for () {
    fn encode(&self, _: &mut Message) {}
}

impl<const N: usize> Encode for [u8; N] {
    fn encode(&self, message: &mut Message) {
        message.put_fixed(self);
    }
}

impl Encode for [u8] {
    fn encode(&self, message: &mut Message) {
        put_len(message, self.len());
        message.put_fixed(self);
    }
}

impl<T: Encode> Encode for [T] {
    fn encode(&self, message: &mut Message) {
        put_len(message, self.len());
        self.iter().for_each(|item| item.encode(message));
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, message: &mut Message) {
        self.as_slice().encode(message);
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, message: &mut Message) {
        message.put(&self.is_some());
        if let Some(value) = self {
            value.encode(message);
        }
    }
}

impl<T: Encode + ?Sized> Encode for &T {
    fn encode(&self, message: &mut Message) {
        T::encode(self, message);
    }
}

fn put_len(message: &mut Message, len: usize) {
    message.put(&u32::try_from(len).expect("an XDR length fits 32 bits"));
}

//! XDR's linked lists.

use crate::{Decode, Decoder, Encode, Error, Message};

/// A linked list (RFC 4506 §4.19): each item follows a TRUE, and a FALSE ends them.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Encode> Encode for List<T> {
    fn encode(&self, message: &mut Message) {
        for item in &self.0 {
            message.put(&true).put(item);
        }
        message.put(&false);
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for List<T> {
    fn decode(decoder: &mut Decoder<'a>) -> Result<Self, Error> {
        std::iter::from_fn(|| decoder.decode::<Option<T>>().transpose())
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

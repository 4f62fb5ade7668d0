//! XDR in a form that suits a fuzzer: one byte for a likely word, a name, or a value that only the
//! server can make, such as a handle.

use bytes::{Buf, Bytes};
use flitfs_xdr::{Encode, Message};

#[derive(Default)]
pub(super) struct Shorthand {
    learned: Vec<Message>,
    pub(super) last_results: Bytes,
}

impl Shorthand {
    /// Assigns `value` the next free code, counting from 0x80.
    pub(super) fn learn(&mut self, value: &impl Encode) {
        self.learn_encoded(value.to_message());
    }

    pub(super) fn learn_encoded(&mut self, value: Message) {
        self.learned.push(value);
    }

    /// Expands `input` into `out`, up to the next code of 0xF0 or more.
    pub(super) fn expand(&self, input: &mut &[u8], out: &mut Message) {
        while let Ok(code @ ..0xF0) = input.try_get_u8() {
            let index = usize::from(code % 32);
            match code {
                0x00..0x20 => out.put(&u32::from(code)),
                0x20..0x40 => out.put(&[0u8; 8]),
                0x40..0x60 => out.put(&(1u32 << index)),
                0x60..0x80 => out.put(&(u32::MAX >> index)),
                0x80..0xA0 => out.put(&self.learned[index % self.learned.len()]),
                0xA0..0xB0 => out.put(NAMES[index % NAMES.len()]),
                0xB0..0xC0 => out.put(&EDGES[index % EDGES.len()]),
                0xC0..0xD0 => out.put(take(input, index)),
                0xD0..0xE0 => out.put_fixed(take(input, 4)),
                _ => {
                    let start = 4 * usize::from(input.try_get_u8().unwrap_or(0));
                    let quoted = self.last_results.get(start..start + 4 * (index + 1));
                    out.put_fixed(quoted.unwrap_or_default())
                }
            };
        }
    }
}

fn take<'a>(input: &mut &'a [u8], len: usize) -> &'a [u8] {
    input.split_off(..len.min(input.len())).unwrap_or_default()
}

#[rustfmt::skip]
const NAMES: [&[u8]; 12] = [
    b"a", b"b", b"c", b"d", b".", b"..", b"/", b"b/a", b"a\0", b"1000", &[b'n'; 255], &[b'n'; 5000],
];
#[rustfmt::skip]
const EDGES: [u64; 8] = [
    1, 4095, 1 << 20, 1 << 32, (1 << 63) - 4096, (1 << 63) - 1, 1 << 63, u64::MAX,
];

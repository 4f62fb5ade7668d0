//! Showing file names safely on a terminal.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;

/// Shows a name so that a terminal takes it as text, and so that no two names look the same.
///
/// A backslash is doubled. Each byte of a control character, or of what is not UTF-8, is `\xNN`.
pub fn escape(name: &(impl AsRef<OsStr> + ?Sized)) -> impl fmt::Display {
    let name = name.as_ref().as_bytes();
    fmt::from_fn(move |f| {
        for chunk in name.utf8_chunks() {
            for c in chunk.valid().chars() {
                match c {
                    '\\' => f.write_str(r"\\")?,
                    c if is_control(c) => hex(f, c.encode_utf8(&mut [0; 4]).as_bytes())?,
                    c => f.write_char(c)?,
                }
            }
            hex(f, chunk.invalid())?;
        }
        Ok(())
    })
}

/// Control characters, and those that reorder the text around them.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn hex(f: &mut fmt::Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    bytes.iter().try_for_each(|byte| write!(f, r"\x{byte:02x}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_names_hold_only_text() {
        let shown = |name: &[u8]| escape(OsStr::from_bytes(name)).to_string();
        assert_eq!(shown("naïve 100%".as_bytes()), "naïve 100%");
        assert_eq!(shown(b"\x1b[2J\n\xff"), r"\x1b[2J\x0a\xff");
        assert_eq!(shown("\u{9b}\u{202e}".as_bytes()), r"\xc2\x9b\xe2\x80\xae");
        assert_eq!(shown(br"\x0a"), r"\\x0a");
    }
}

//! Splits an exports file into entries, and those into words.

/// A word, without its quotes and escapes.
pub(super) struct Word {
    pub(super) bytes: Vec<u8>,
    pub(super) line: usize,
    /// Whether it opens a quote that its line does not close.
    pub(super) is_unclosed: bool,
    /// Whether its line starts with a space or a tab.
    pub(super) is_indented: bool,
}

/// Returns the words of each entry.
pub(super) fn split(text: &[u8]) -> Vec<Vec<Word>> {
    let mut entries = Vec::new();
    let mut entry = Vec::new();
    for (line, mut rest) in (1..).zip(lines(text)) {
        // Concatenated files can have a byte order mark at the start of each part.
        rest = rest.strip_prefix(BYTE_ORDER_MARK).unwrap_or(rest);
        let is_indented = rest.first().is_some_and(u8::is_ascii_whitespace);
        let is_continued = loop {
            rest = rest.trim_ascii();
            match rest {
                [] | [b'#', ..] => break false,
                [b'\\'] => break true,
                _ => entry.push(take_word(&mut rest, line, is_indented)),
            }
        };
        if !is_continued {
            entries.push(std::mem::take(&mut entry));
        }
    }
    entries.push(entry);
    entries.retain(|entry| !entry.is_empty());
    entries
}

/// Splits `text` into lines, which end with LF, CRLF or CR.
fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n').flat_map(|line| {
        let line = line.trim_ascii_end();
        line.split(|&byte| byte == b'\r')
    })
}

fn take_word(rest: &mut &[u8], line: usize, is_indented: bool) -> Word {
    let mut word = Vec::new();
    let mut is_quoted = false;
    loop {
        *rest = match **rest {
            [] | [b'\\'] => break,
            [byte, ..] if byte.is_ascii_whitespace() && !is_quoted => break,
            [b'"', ..] => {
                is_quoted = !is_quoted;
                &rest[1..]
            }
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                word.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                &rest[4..]
            }
            [byte, ..] => {
                word.push(byte);
                &rest[1..]
            }
        };
    }
    Word {
        bytes: word,
        line,
        is_unclosed: is_quoted,
        is_indented,
    }
}

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

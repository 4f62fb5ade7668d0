//! The patterns that leave files out of a copy, with rsync's meanings.
//!
//! Each is translated to a glob for the path below the top of the copy. The two languages differ:
//! to rsync, braces are ordinary characters, `**` may stand anywhere, and no class matches a slash.
//!
//! Patterns and paths are any bytes, but a glob is UTF-8. So in both glob and path, each byte but
//! the slash is [spelled](spell) as two letters. While a pattern is parsed, a `char` is one byte.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::iter;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::Chars;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::escape;

/// Patterns as for `rsync --exclude`. The default excludes nothing.
#[derive(Clone, Debug, Default)]
pub struct Excludes {
    globs: GlobSet,
    /// The rule of each glob.
    rules: Vec<Rule>,
}

/// A pattern that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("bad pattern \"{}\": {problem}", escape(.pattern))]
pub struct PatternError {
    pattern: OsString,
    problem: String,
}

#[derive(Clone, Copy, Debug)]
struct Rule {
    excludes: bool,
    is_for_directories: bool,
}

impl Excludes {
    /// The first of `patterns` that matches a file decides. As in rsync, one that starts with `+ `
    /// keeps what it matches, and `!` drops the patterns before it.
    pub fn new(patterns: &[impl AsRef<OsStr>]) -> Result<Self, PatternError> {
        let patterns = Vec::from_iter(patterns.iter().map(AsRef::as_ref));
        let in_force = patterns.rsplit(|&pattern| pattern == "!").next();
        let mut globs = GlobSetBuilder::new();
        let mut rules = Vec::new();
        let bad = |pattern: &OsStr, problem: String| PatternError {
            pattern: pattern.into(),
            problem,
        };
        for pattern in in_force.unwrap_or_default() {
            let bytes = String::from_iter(pattern.as_bytes().iter().copied().map(char::from));
            for (glob, rule) in translate(&bytes).map_err(|it| bad(pattern, it.into()))? {
                let mut glob = GlobBuilder::new(&glob);
                let glob = glob.literal_separator(true).build();
                globs.add(glob.map_err(|error| bad(pattern, error.kind().to_string()))?);
                rules.push(rule);
            }
        }
        let globs = globs.build();
        let globs = globs
            .map_err(|error| bad(&patterns.join(OsStr::new(" ")), error.kind().to_string()))?;
        Ok(Self { globs, rules })
    }

    /// Whether `name` is left out of the directory that has the path `dir` below the top.
    pub(super) fn matches(&self, dir: &Path, name: impl AsRef<Path>, is_dir: bool) -> bool {
        if self.rules.is_empty() {
            return false;
        }
        let path = dir.join(name).into_os_string();
        let mut path = String::from_iter(path.as_bytes().iter().flat_map(|&it| spell(it.into())));
        path += END;
        let mut rules = self.globs.matches(path).into_iter().map(|n| self.rules[n]);
        let first = rules.find(|rule| is_dir || !rule.is_for_directories);
        first.is_some_and(|rule| rule.excludes)
    }
}

/// The globs that together match what `pattern` does.
fn translate(pattern: &str) -> Result<Vec<(String, Rule)>, &'static str> {
    let (pattern, excludes) = match pattern.strip_prefix("+ ") {
        Some(rest) => (rest, false),
        None => (pattern.strip_prefix("- ").unwrap_or(pattern), true),
    };
    let has_wildcards = pattern.contains(['*', '?', '[']);
    let (pattern, is_for_directories) = match pattern.strip_suffix('/') {
        Some(rest) => (rest, true),
        None => (pattern, false),
    };
    let mut parts = vec![(pattern, is_for_directories)];
    parts.extend(pattern.strip_suffix("/***").map(|dir| (dir, true)));
    let mut globs = Vec::new();
    for (part, is_for_directories) in parts {
        let (start, rest) = match part.strip_prefix('/') {
            Some(anchored) => ("", anchored),
            None => ("**/", part.strip_prefix("**/").unwrap_or(part)),
        };
        let rule = Rule {
            excludes,
            is_for_directories,
        };
        globs.push(([start, &to_glob(rest, has_wildcards)?, END].concat(), rule));
    }
    Ok(globs)
}

fn to_glob(pattern: &str, has_wildcards: bool) -> Result<String, &'static str> {
    let mut glob = String::new();
    let mut rest = pattern.chars();
    while let Some(next) = rest.next() {
        match next {
            '*' if rest.as_str().starts_with('*') => {
                rest = rest.as_str().trim_start_matches('*').chars();
                glob += "{*,*/**/*}";
            }
            '*' => glob.push(next),
            '?' => glob += "??",
            '[' => glob += &class(&mut rest)?,
            '\\' if has_wildcards => {
                glob.extend(spell(rest.next().ok_or("it ends in a backslash")?));
            }
            _ => glob.extend(spell(next)),
        }
    }
    Ok(glob)
}

/// Translates the class whose `[` has just been read.
fn class(rest: &mut Chars<'_>) -> Result<String, &'static str> {
    const UNCLOSED: &str = "a [ is not closed; write \\[ for the character itself";
    let is_negated = skip(rest, "!") || skip(rest, "^");
    let mut members = BTreeSet::new();
    let member = |rest: &mut Chars| match rest.next() {
        Some('\\') => rest.next().ok_or(UNCLOSED),
        next => next.ok_or(UNCLOSED),
    };
    let mut is_first = true;
    while is_first || !skip(rest, "]") {
        is_first = false;
        let named = rest.as_str().strip_prefix("[:");
        if let Some((name, after)) = named.and_then(|it| it.split_once(":]")) {
            members.extend(('\0'..='\x7f').filter(named_class(name)?));
            *rest = after.chars();
            continue;
        }
        let first = member(rest)?;
        members.insert(first);
        if !rest.as_str().starts_with("-]") && skip(rest, "-") {
            let last = member(rest)?;
            members.extend(first..=last);
        }
    }
    let is_matched = |byte: &char| *byte != '/' && members.contains(byte) != is_negated;
    let matched = ('\x01'..='\u{ff}').filter(is_matched);
    // No name holds a NUL, which here keeps the list from being empty.
    let matched = iter::once('\0').chain(matched);
    let matched = Vec::from_iter(matched.map(|byte| String::from_iter(spell(byte))));
    Ok(format!("{{{}}}", matched.join(",")))
}

/// A slash as it is, or else a letter for each half of the byte. The two halves have letters of
/// their own, so that a wildcard cannot make the end of one byte pass for the start of another.
fn spell(byte: char) -> impl Iterator<Item = char> {
    let (high, low) = (byte as u8 >> 4, byte as u8 & 0xf);
    let letters = match byte {
        '/' => [Some(b'/'), None],
        _ => [Some(b'A' + high), Some(b'a' + low)],
    };
    letters.into_iter().flatten().map(char::from)
}

fn named_class(name: &str) -> Result<fn(&char) -> bool, &'static str> {
    Ok(match name {
        "alnum" => char::is_ascii_alphanumeric,
        "alpha" => char::is_ascii_alphabetic,
        "blank" => |it| matches!(it, ' ' | '\t'),
        "cntrl" => char::is_ascii_control,
        "digit" => char::is_ascii_digit,
        "graph" => char::is_ascii_graphic,
        "lower" => char::is_ascii_lowercase,
        "print" => |it| matches!(it, ' '..='~'),
        "punct" => char::is_ascii_punctuation,
        "space" => |it| matches!(it, ' ' | '\t'..='\r'),
        "upper" => char::is_ascii_uppercase,
        "xdigit" => char::is_ascii_hexdigit,
        _ => return Err("it names an unknown class of characters"),
    })
}

fn skip(rest: &mut Chars<'_>, prefix: &str) -> bool {
    let after = rest.as_str().strip_prefix(prefix);
    after.map(|after| *rest = after.chars()).is_some()
}

/// Ends every path and glob, so that an empty pattern matches nothing.
const END: &str = "$";

//! Host name patterns: `*`, `?` and `[a-z]` or `[^a-z]`, in either case. `*` also matches dots.

pub(super) fn matches(pattern: &str, name: &str) -> bool {
    let pattern = pattern.to_ascii_lowercase();
    let name = name.to_ascii_lowercase();
    let mut pattern = pattern.as_bytes();
    let mut name = name.as_bytes();
    // On a mismatch, only the latest `*` needs to consume one more byte, so the time is at most
    // quadratic. This holds the pattern after that `*`, and the part of the name to retry.
    let mut star: Option<(&[u8], &[u8])> = None;
    while let [first, rest @ ..] = name {
        if let [b'*', after @ ..] = pattern {
            pattern = after;
            star = Some((after, rest));
        } else if let Some(after) = match_one(pattern, *first) {
            pattern = after;
            name = rest;
        } else if let Some((after, unmatched)) = star {
            pattern = after;
            name = unmatched;
            star = unmatched.get(1..).map(|rest| (after, rest));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

/// If the first item of `pattern` matches `byte`, returns the rest of the pattern.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (&first, rest) = pattern.split_first()?;
    if first != b'[' {
        return (first == b'?' || first == byte).then_some(rest);
    }
    let (class, rest) = rest.split_at(rest.iter().position(|&byte| byte == b']')?);
    let negated = class.strip_prefix(b"^");
    (class_has(negated.unwrap_or(class), byte) != negated.is_some()).then_some(&rest[1..])
}

fn class_has(class: &[u8], byte: u8) -> bool {
    match class {
        [low, b'-', high, rest @ ..] => (*low..=*high).contains(&byte) || class_has(rest, byte),
        [only, rest @ ..] => *only == byte || class_has(rest, byte),
        [] => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names() {
        for (pattern, name, expected) in [
            ("*.lab.example", "a.b.LAB.example", true),
            ("*.lab.example", "lab.example", false),
            ("*.lab.example", "a.lab.example.net", false),
            ("*a*b", "aabab", true),
            ("*a*b", "aaba", false),
            ("node*", "node", true),
            ("node?", "node", false),
            ("node?", "node12", false),
            ("node[0-35]", "node2", true),
            ("node[0-35]", "node5", true),
            ("node[0-35]", "node4", false),
            ("node[^0-3]", "node4", true),
            ("node[^0-3]", "node3", false),
        ] {
            assert_eq!(matches(pattern, name), expected, "{pattern} {name}");
        }
    }
}

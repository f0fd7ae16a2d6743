//! Keys, counts and sizes as they appear in messages.

use std::fmt::{Display, Write};

/// How many offenders a message names before it says "and N more".
pub const SAMPLE_SIZE: usize = 5;

/// Stored bytes as one line of text that cannot drive a terminal.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        push_escaped(&mut text, chunk.valid(), &[]);
        write!(text, "{}", chunk.invalid().escape_ascii()).expect("strings grow");
    }
    text
}

/// Like [`printable`], for text that is meant to have lines and tabs.
pub fn printable_lines(lines: &str) -> String {
    let mut text = String::with_capacity(lines.len());
    push_escaped(&mut text, lines, &['\n', '\t']);
    text
}

fn push_escaped(out: &mut String, text: &str, allowed: &[char]) {
    for c in text.chars() {
        let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (c.is_control() || reorders_text) && !allowed.contains(&c) {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
}

/// `1234` as "1,234".
pub fn number(n: impl TryInto<u64>) -> String {
    indicatif::HumanCount(n.try_into().unwrap_or(0)).to_string()
}

/// "1 key", "1,234 keys".
pub fn count(n: impl TryInto<u64>, noun: &str) -> String {
    let n = n.try_into().unwrap_or(0);
    match (n, noun.strip_suffix("ry")) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{} {stem}ries", number(n)),
        _ => format!("{} {noun}s", number(n)),
    }
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// "a, b, c, d, e and 7 more".
pub fn sample<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let named = items.by_ref().take(SAMPLE_SIZE).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => named,
        more => format!("{named} and {} more", number(more)),
    }
}

/// A path as one word of a command that the operator may paste into a shell.
pub fn shell_word(path: &std::path::Path) -> String {
    let text = printable(path.as_os_str().as_encoded_bytes());
    shlex::try_quote(&text).expect("NUL was escaped").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_and_invalid_bytes_are_escaped() {
        assert_eq!(printable(b"/a\x1b[2J\n\xff\xc3\xa9"), "/a\\u{1b}[2J\\n\\xffé");
        assert_eq!(printable_lines("a\n\tb\r\u{9b}"), "a\n\tb\\r\\u{9b}");
    }

    #[test]
    fn counts_and_samples_read_as_english() {
        assert_eq!([count(1, "key"), count(1234, "key"), count(0, "entry")], ["1 key", "1,234 keys", "0 entries"]);
        assert_eq!(sample(1..=7), "1, 2, 3, 4, 5 and 2 more");
    }
}

//! Flags and `ETCD_` variables as a shell, an environment file or a systemd unit has them.

use std::ops::Range;

use super::edit::{self, Entry, Syntax};
use super::rules::Setting;
use super::{Route, Translation, flags};
use crate::error::{Error, Result};

pub fn translate(text: &str, route: &Route) -> Result<Translation<String>> {
    let found = entries(text, 0);
    if !found.iter().any(|entry| flags::is_known(&entry.setting.name)) {
        return Err(Error::usage("it holds no etcd settings").hint(
            "give etcd's flags, an environment file, a systemd unit, a YAML configuration file or a pod manifest",
        ));
    }
    edit::translate(text, found, route, |text| Ok(entries(text, 0)))
}

struct Word {
    /// Without quotes and escapes.
    text: String,
    span: Range<usize>,
}

/// The settings in `text`, which starts at `offset` of its file.
pub fn entries(text: &str, offset: usize) -> Vec<Entry> {
    let entry = |setting, span: Range<usize>| Entry {
        setting,
        span: offset + span.start..offset + span.end,
        syntax: Syntax::Word,
        in_flow: false,
    };
    let mut found = Vec::new();
    for command in commands(text) {
        let words: Vec<_> = command.iter().map(|word| word.text.as_str()).collect();
        let program = program_among(&words);
        for word in &command[..program.unwrap_or(command.len())] {
            let Some((name, value)) = word.text.split_once('=') else { continue };
            let raw = &text[word.span.clone()];
            let inside_quotes =
                raw.split_once('=').map_or("", |(_, value)| value.trim_start()).strip_prefix(['"', '\'']);
            match (inside_quotes.and_then(|rest| rest.strip_suffix(['"', '\''])), Setting::variable(name.trim(), value))
            {
                // Such as ETCD_OPTS="--name=a --debug".
                (Some(inner), _) if inner.trim_start().starts_with('-') && !name.starts_with('-') => {
                    found.extend(entries(inner, offset + word.span.end - 1 - inner.len()));
                }
                (_, Some(setting)) => found.push(entry(setting, word.span.clone())),
                _ => {}
            }
        }
        // Flags belong to another program unless etcd is named, or they stand alone.
        if program.is_some() || words[0].starts_with('-') {
            for (place, setting) in flags_among(&words) {
                found.push(entry(setting, command[place.start].span.start..command[place.end - 1].span.end));
            }
        }
    }
    found
}

/// Splits text into commands and those into words. A line that starts with a dash continues the command before it.
fn commands(text: &str) -> Vec<Vec<Word>> {
    let mut commands = vec![Vec::new()];
    let (mut at, mut line_ended) = (0, false);
    while let Some(c) = text[at..].chars().next() {
        let rest = &text[at..];
        let starts_line = || text[..at].trim_end_matches([' ', '\t']).bytes().next_back().is_none_or(|c| c == b'\n');
        if rest.starts_with("\\\n") {
            at += 2;
        } else if c == '#' || c == ';' && starts_line() {
            at += rest.find('\n').unwrap_or(rest.len());
        } else if matches!(c, ';' | '&' | '|') {
            commands.push(Vec::new());
            at += 1;
        } else if c.is_whitespace() {
            line_ended |= c == '\n';
            at += c.len_utf8();
        } else {
            if std::mem::take(&mut line_ended) && c != '-' {
                commands.push(Vec::new());
            }
            let (word, length) = word(rest);
            commands.last_mut().expect("one to start with").push(Word { text: word, span: at..at + length });
            at += length;
        }
    }
    commands.retain(|command| !command.is_empty());
    commands
}

/// The word at the start of `text`, and its length there.
fn word(text: &str) -> (String, usize) {
    const UNIT_KEY: &str = "Environment=";
    if text.starts_with(UNIT_KEY) {
        return (UNIT_KEY.into(), UNIT_KEY.len());
    }
    let (mut word, mut at) = (String::new(), 0);
    while let Some(c) = text[at..].chars().next() {
        let rest = &text[at + c.len_utf8()..];
        let closing = match c {
            '"' => rest.match_indices('"').map(|(end, _)| end).find(|&end| !rest[..end].ends_with('\\')),
            // In a unit's description, an apostrophe is no quote.
            '\'' => rest.find(['\'', '\n']).filter(|&end| rest[end..].starts_with('\'')),
            _ => None,
        };
        if let Some(end) = closing {
            word.push_str(&rest[..end]);
            at += end + 2;
        } else if c == '\\' && !rest.is_empty() && !rest.starts_with('\n') {
            let escaped = rest.chars().next().expect("not empty");
            word.push(escaped);
            at += 1 + escaped.len_utf8();
        } else if c == ' ' && word.starts_with("ETCD_") && !word.contains('=') && rest.starts_with('=') {
            // systemd allows `NAME = value`.
            word.push('=');
            at = text.len() - rest[1..].trim_start_matches(' ').len();
        } else if c.is_whitespace() || c == ';' || c == '\\' && rest.starts_with('\n') {
            break;
        } else {
            word.push(c);
            at += c.len_utf8();
        }
    }
    (word, at)
}

/// Where etcd is named as the program: `etcd`, `/usr/bin/etcd-3.5.21` or `ExecStart=/usr/bin/etcd`.
pub fn program_among(words: &[&str]) -> Option<usize> {
    let names_etcd = |word: &str| {
        let path = word.trim_prefix("ExecStart=");
        let suffix = path.rsplit('/').next().and_then(|file| file.strip_prefix("etcd"));
        let versioned = |suffix: &str| suffix.trim_start_matches(['-', ':', 'v']).starts_with(char::is_numeric);
        !path.contains('=') && suffix.is_some_and(|suffix| suffix.is_empty() || versioned(suffix))
    };
    let is_value = |i: usize| {
        i > 0 && flag_name(words[i - 1]).is_some_and(|name| flags::is_known(name) && !flags::is_switch(name))
    };
    (0..words.len()).find(|&i| names_etcd(words[i]) && !is_value(i))
}

fn flag_name(word: &str) -> Option<&str> {
    let name = word.strip_prefix("--").or_else(|| word.strip_prefix('-'))?;
    name.starts_with(|c: char| c.is_ascii_alphabetic()).then_some(name)
}

/// etcd's flags, as Go reads them, each with the one or two words that it takes up.
pub fn flags_among(words: &[&str]) -> Vec<(Range<usize>, Setting)> {
    let mut found = Vec::new();
    let mut at = program_among(words).map_or(0, |program| program + 1);
    while at < words.len() {
        let start = at;
        at += 1;
        let Some(flag) = flag_name(words[start]) else { continue };
        let (name, value) = match (flag.split_once('='), words.get(at)) {
            (Some(pair), _) => pair,
            (None, Some(&next)) if !flags::is_switch(flag) && (flags::is_known(flag) || !next.starts_with('-')) => {
                at += 1;
                (flag, next)
            }
            (None, _) => (flag, "true"),
        };
        found.push((start..at, Setting::flag(name, value)));
    }
    found
}

/// One word for a shell. shlex alone would quote every word that holds a `=`.
pub fn shell_quoted(word: &str) -> String {
    let plain = !word.is_empty() && word.bytes().all(|c| c.is_ascii_alphanumeric() || b"=,.-_/:".contains(&c));
    if plain { word.into() } else { shlex::try_quote(word).unwrap_or_default().into_owned() }
}

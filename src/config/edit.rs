//! Changes settings where they stand in a text.

use std::ops::Range;

use super::rules::{self, Setting};
use super::{Route, Translation};
use crate::error::{Error, Result};

/// What may stand before a setting on its line and belongs to it.
const LEADS: &[&str] = &["", "-", "export", "Environment=", "-e", "--env"];

/// A setting in a text.
pub struct Entry {
    pub setting: Setting,
    /// From its name to the end of its value.
    pub span: Range<usize>,
    pub syntax: Syntax,
    /// Whether commas separate it from its neighbours.
    pub in_flow: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    /// `--name=value` or `NAME=value` in a command, an environment file or a unit.
    Word,
    /// The same as an item of a YAML list.
    Item,
    /// `name: X` and `value: Y` in a container's `env`.
    EnvItem,
    /// `name: value` in a configuration file.
    Key,
}

/// Bytes to replace.
pub type Splice = (Range<usize>, String);

/// Translates `entries`, and proves the edit by finding the intended settings in the result with `reread`.
pub fn translate(
    text: &str,
    mut entries: Vec<Entry>,
    route: &Route,
    reread: impl Fn(&str) -> Result<Vec<Entry>>,
) -> Result<Translation<String>> {
    entries.sort_by_key(|entry| entry.span.start);
    let settings: Vec<_> = entries.iter().map(|entry| entry.setting.clone()).collect();
    let Translation { output: replacements, changes } = rules::translate(&settings, route)?;
    let (mut output, mut copied) = (String::new(), 0);
    for (entry, new) in entries.iter().zip(&replacements) {
        output.push_str(&text[copied.min(entry.span.start)..entry.span.start]);
        copied = entry.span.end;
        if new.is_empty() {
            copied += remove(&mut output, &text[copied..], entry.in_flow);
            continue;
        }
        let separator = separator(&output, &text[copied..], entry);
        let column = last_line(&output).len();
        let spelled: Vec<_> = new.iter().map(|new| spell(text, entry, new, column)).collect();
        output.push_str(&spelled.join(&separator));
    }
    output.push_str(&text[copied..]);

    let mut found = reread(&output).unwrap_or_default();
    found.sort_by_key(|entry| entry.span.start);
    if !found.iter().map(|entry| &entry.setting).eq(replacements.iter().flatten()) {
        let error = Error::refused("its layout is one that migrate cannot edit safely");
        return Err(changes.iter().fold(error, Error::note).hint("make these changes yourself"));
    }
    Ok(Translation { output, changes })
}

pub fn splice(text: &str, mut splices: Vec<Splice>) -> String {
    let mut text = text.to_owned();
    splices.sort_by_key(|(span, _)| std::cmp::Reverse(span.start));
    for (span, new) in splices {
        text.replace_range(span, &new);
    }
    text
}

/// A string for YAML or JSON.
pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn last_line(text: &str) -> &str {
    text.rsplit('\n').next().unwrap_or_default()
}

fn first_line(text: &str) -> &str {
    text.split('\n').next().unwrap_or_default()
}

/// Tidies up around a setting that was left out. Returns how much of the text `after` it goes too.
fn remove(before: &mut String, after: &str, in_flow: bool) -> usize {
    let blanks = |text: &str| text.len() - text.trim_start_matches([' ', '\t']).len();
    let mut skipped = 0;
    if in_flow {
        if let Some(rest) = after.trim_start().strip_prefix(',') {
            skipped = after.len() - rest.len() + blanks(rest);
        } else if let Some(kept) = before.trim_end().strip_suffix(',') {
            before.truncate(kept.len());
            return 0;
        }
    }
    let after = &after[skipped..];
    let (lead, rest) = (last_line(before), first_line(after));
    let line_start = before.len() - lead.len();
    let whole_line = (rest.len() + 1).min(after.len());
    if !LEADS.contains(&lead.trim()) {
        if !in_flow {
            let kept = before.trim_end_matches([' ', '\t']);
            let kept = [" -e", " --env", " export"].iter().find_map(|lead| kept.strip_suffix(lead)).unwrap_or(kept);
            let starts_quote = kept.len() == before.len();
            before.truncate(kept.len());
            return if starts_quote { blanks(after) } else { 0 };
        }
        return skipped;
    }
    let continued =
        before[..line_start].strip_suffix("\\\n").map(|command| command.trim_end_matches([' ', '\t']).len());
    match (rest.trim(), continued) {
        ("\\", _) | ("", None) => {
            before.truncate(line_start);
            skipped + whole_line
        }
        // The command's last word: the line before must not run on into whatever follows.
        (rest, Some(end)) if rest.is_empty() || rest.starts_with('#') => {
            before.truncate(end);
            skipped
        }
        (rest, _) => {
            if rest.starts_with('#') {
                before.truncate(line_start + blanks(lead));
            }
            skipped + blanks(after)
        }
    }
}

/// What goes between two settings that take the place of one.
fn separator(before: &str, after: &str, entry: &Entry) -> String {
    let lead = last_line(before);
    let rest = first_line(after).trim();
    let starts_line = LEADS.contains(&lead.trim());
    let continued = rest == "\\" || before[..before.len() - lead.len()].ends_with("\\\n");
    match (entry.in_flow, starts_line) {
        (true, true) => format!(",\n{lead}"),
        (true, false) => ", ".into(),
        (false, true) if continued => format!(" \\\n{lead}"),
        (false, true) if rest.is_empty() || rest.starts_with('#') => format!("\n{lead}"),
        _ => match lead.split_whitespace().last() {
            Some(option @ ("-e" | "--env")) => format!(" {option} "),
            _ => " ".into(),
        },
    }
}

fn spell(text: &str, entry: &Entry, new: &Setting, column: usize) -> String {
    let (old, raw) = (&entry.setting, &text[entry.span.clone()]);
    let name = |setting: &Setting| match entry.syntax {
        Syntax::Key => super::config_file::key_of(&setting.name).to_owned(),
        _ if setting.is_variable => setting.variable_name(),
        _ => setting.name.clone(),
    };
    if new == old {
        return raw.into();
    }
    // Only the name changes, so that the value keeps its quoting and any variables in it.
    if new.value == old.value && !(entry.syntax == Syntax::Key && old.name.starts_with("log-output")) {
        return raw.replacen(&name(old), &name(new), 1);
    }
    let name = name(new);
    let quote = |c: char| c == '"' || c == '\'';
    match entry.syntax {
        Syntax::Word => {
            let value = super::shell_quoted(&new.value);
            let word = format!("{}{name}={value}", if new.is_variable { "" } else { "--" });
            if value == new.value && raw.starts_with(quote) { format!("{0}{word}{0}", &raw[..1]) } else { word }
        }
        Syntax::Item if entry.in_flow || raw.starts_with(quote) => quoted(&new.as_flag()),
        Syntax::Item => new.as_flag(),
        Syntax::EnvItem if raw.starts_with('{') => {
            format!("{{\"name\": {}, \"value\": {}}}", quoted(&name), quoted(&new.value))
        }
        Syntax::EnvItem => format!("name: {name}\n{:column$}value: {}", "", quoted(&new.value)),
        Syntax::Key => {
            let key = if raw.starts_with('"') { quoted(&name) } else { name };
            format!("{key}: {}", super::config_file::typed(new))
        }
    }
}

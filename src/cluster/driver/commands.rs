//! Runs the operator's own commands.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};
use std::process::Stdio;
use std::time::Duration;

use crate::cluster::file::{ClusterFile, Commands, MemberEntry};
use crate::cluster::roll::Binary;
use crate::error::{Error, IoContext, Result};
use crate::text::printable;
use crate::version::Minor;

const SHOWN_OUTPUT: i64 = 1_000;
const PULL_IMAGE: [&str; 3] = ["crictl", "pull", "{image}"];

type Values = BTreeMap<String, String>;

pub struct Hooks<'a> {
    pub file: &'a ClusterFile,
    pub member: &'a MemberEntry,
    pub timeout: Duration,
}

impl Hooks<'_> {
    fn values(&self, from: Binary, to: Binary) -> Values {
        let member = self.member;
        let uri = member.endpoint.parse::<hyper::Uri>().ok();
        let known = [
            ("name", Some(member.name.clone())),
            ("endpoint", Some(member.endpoint.clone())),
            ("host", uri.and_then(|uri| Some(uri.host()?.trim_matches(['[', ']']).to_owned()))),
            ("data_dir", member.data_dir.as_ref().map(|dir| dir.display().to_string())),
            ("from", Some(from.to_string())),
            ("version", Some(to.to_string())),
            ("minor", Some(to.minor.to_string())),
        ];
        let known = known.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
        known.chain(member.vars.clone()).collect()
    }

    pub fn validate(&self) -> Result<()> {
        let any = Binary { minor: Minor::NEWEST, patch: 0 };
        let values = self.values(any, any);
        let Commands { stop, repair, switch, start, .. } = &self.file.commands;
        [stop, repair, switch, start].into_iter().flatten().try_for_each(|word| fill(word, &values).map(drop))
    }

    pub async fn run(&self, command: &[String], from: Binary, to: Binary) -> Result<()> {
        self.run_with(command, &self.values(from, to)).await
    }

    /// Has the image fetched now, rather than while the member is down.
    pub async fn check_image(&self, image: &str, from: Binary, to: Binary) -> Result<()> {
        let mut values = self.values(from, to);
        values.insert("image".into(), image.into());
        if !self.file.commands.check.is_empty() {
            return self.run_with(&self.file.commands.check, &values).await;
        }
        let pulled = self.run_with(&PULL_IMAGE.map(String::from), &values).await;
        pulled.map_err(|error| error.hint("set `commands.check` to a command that succeeds if {image} is on this host"))
    }

    async fn run_with(&self, command: &[String], values: &Values) -> Result<()> {
        let words = command.iter().map(|word| fill(word, values)).collect::<Result<Vec<_>>>()?;
        let program = printable(&words[0]);
        // A file, because a daemon that the command leaves running would hold a pipe open for ever.
        let temporary = std::env::temp_dir();
        let mut output = tempfile::tempfile().cannot("create a file in", &temporary)?;
        let sink = || output.try_clone().cannot("use a file in", &temporary);
        let mut child = tokio::process::Command::new(&words[0]);
        child.args(&words[1..]).current_dir(&self.file.folder).kill_on_drop(true);
        child.stdin(Stdio::null()).stdout(sink()?).stderr(sink()?);
        let failure = match tokio::time::timeout(self.timeout, child.status()).await {
            Ok(Ok(status)) if status.success() => return Ok(()),
            Ok(Ok(status)) => format!("{program} ended with {status}"),
            Ok(Err(cause)) => format!("cannot run {program}: {cause}"),
            Err(_) => format!("{program} did not end within {}", humantime::format_duration(self.timeout)),
        };
        let mut tail = Vec::new();
        let rewound = output.seek(SeekFrom::End(-SHOWN_OUTPUT)).or_else(|_| output.seek(SeekFrom::Start(0)));
        rewound.and_then(|_| output.read_to_end(&mut tail)).cannot("read a file in", &temporary)?;
        Err(String::from_utf8_lossy(&tail).lines().fold(Error::failed(failure), Error::note))
    }
}

/// Replaces `{name}`, and `{name:shell}` with the value quoted for a shell. Other braces, as in `${HOME}`, stay.
fn fill(word: &str, values: &Values) -> Result<String> {
    let mut pieces = word.split('{');
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    let mut after_dollar = filled.ends_with('$');
    for piece in pieces {
        let (inside, rest) = piece.split_once('}').unwrap_or_default();
        let name = inside.trim_suffix(":shell");
        let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'));
        if is_name && !after_dollar {
            let value = values.get(name).ok_or_else(|| {
                let known: Vec<_> = values.keys().map(String::as_str).collect();
                Error::usage(format!("a command uses {{{name}}}, which has no value"))
                    .hint(format!("use one of {}, or add it to the member's `vars`", known.join(", ")))
            })?;
            let quote = || shlex::try_quote(value).map_err(|cause| Error::usage(format!("{{{inside}}}: {cause}")));
            filled += &if name == inside { value.into() } else { quote()? };
            filled += rest;
        } else {
            filled.extend(["{", piece]);
        }
        after_dollar = piece.ends_with('$');
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_filled_once_and_other_braces_stay() {
        let values = Values::from([("name".into(), "a {version}; b".into()), ("version".into(), "3.6.4".into())]);
        let filled = |word| fill(word, &values).map_err(|error| error.message);
        assert_eq!(filled("etcd-{version}/{name}").unwrap(), "etcd-3.6.4/a {version}; b");
        assert_eq!(filled("echo {name:shell}").unwrap(), "echo 'a {version}; b'");
        assert_eq!(filled("${HOME} {} {{.Id}} {\"a\": 1} {").unwrap(), "${HOME} {} {{.Id}} {\"a\": 1} {");
        assert_eq!(filled("{verison}").unwrap_err(), "a command uses {verison}, which has no value");
    }
}

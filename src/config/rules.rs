//! What becomes of each setting. Knows nothing of files.

use super::flags::{self, GATES, Release};
use super::{Action, Change, Route, Translation};
use crate::error::{Error, Result};
use crate::version::{Feature, Minor};

const FEATURE_GATES: &str = "feature-gates";
/// From here on a trusted CA alone makes etcd demand client certificates, and a variable beside its flag is fatal.
const STRICT_SINCE: Minor = Minor(3, 4);

/// Dropping one of these would let in clients or peers that are kept out now, or change what the process is.
const ESSENTIAL: &[&str] = &[
    "addr",
    "auto-tls",
    "bind-addr",
    "client-cert-allowed-hostname",
    "client-crl-file",
    "client-transport-security.allowed-cn",
    "client-transport-security.allowed-hostname",
    "config-file",
    "host-whitelist",
    "peer-addr",
    "peer-auto-tls",
    "peer-bind-addr",
    "peer-cert-allowed-cn",
    "peer-cert-allowed-hostname",
    "peer-crl-file",
    "peer-transport-security.allowed-cn",
    "peer-transport-security.allowed-hostname",
    "proxy",
];

/// Values that ask for what an etcd without the flag does anyway.
const IDLE_VALUES: &[(&str, &str)] = &[
    ("auth-token", "simple"),
    ("auto-compaction-mode", "periodic"),
    ("auto-compaction-retention", "0"),
    ("host-whitelist", "*"),
    ("log-format", "json"),
    ("log-level", "info"),
    ("log-output", "default"),
    ("log-outputs", "default"),
    ("logger", "capnslog"),
    ("max-learners", "1"),
    ("metrics", "basic"),
    ("proxy", "off"),
    ("v2-deprecation", "not-yet"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// As a flag, without dashes.
    pub name: String,
    pub value: String,
    pub is_variable: bool,
}

impl Setting {
    pub fn flag(name: &str, value: &str) -> Self {
        Self { name: name.into(), value: value.into(), is_variable: false }
    }

    /// `None` unless the variable is one of etcd's.
    pub fn variable(variable: &str, value: &str) -> Option<Self> {
        let name = variable.strip_prefix("ETCD_")?;
        let well_formed = name.bytes().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == b'_');
        well_formed.then(|| Self { is_variable: true, ..Self::flag(&name.to_lowercase().replace('_', "-"), value) })
    }

    pub fn variable_name(&self) -> String {
        format!("ETCD_{}", self.name.to_uppercase().replace('-', "_"))
    }

    pub fn as_flag(&self) -> String {
        format!("--{}={}", self.name, self.value)
    }

    /// Another setting, to stand where this one does.
    fn sibling(&self, name: &str, value: &str) -> Self {
        Self { is_variable: self.is_variable, ..Self::flag(name, value) }
    }

    fn is_on(&self) -> Result<bool> {
        parse_bool(&self.value).ok_or_else(|| self.not_literal("true or false"))
    }

    fn not_literal(&self, expected: &str) -> Error {
        Error::usage(format!("the value of {} is not {expected}", self.name))
            .hint("if it comes from a variable or a template, write the value itself")
    }

    /// Whether `release`, which lacks the setting, behaves as it asks.
    fn is_idle(&self, release: Release) -> bool {
        let always_on = match self.name.as_str() {
            "enable-v2" => release.minor.has(Feature::V2ApiByDefault),
            name => matches!(name, "enable-grpc-gateway" | "initial-election-tick-advance"),
        };
        self.value.is_empty()
            || IDLE_VALUES.contains(&(&self.name, &self.value))
            || flags::is_switch(&self.name) && parse_bool(&self.value) == Some(always_on)
            // They tune the proxy, which is a setting of its own.
            || self.name.starts_with("proxy-")
            || self.name == "next-cluster-version-compatible"
    }
}

/// Go's spellings, and those that YAML 1.1 adds in a configuration file.
fn parse_bool(text: &str) -> Option<bool> {
    match text.trim().to_lowercase().as_str() {
        "1" | "t" | "true" | "yes" | "on" => Some(true),
        "0" | "f" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// For each setting, the ones that take its place.
pub fn translate(settings: &[Setting], route: &Route) -> Result<Translation<Vec<Vec<Setting>>>> {
    route.to.minor.supported()?;
    if let Some(from) = route.from {
        from.minor.supported()?;
    }
    let mut pass = Pass { settings, route, to: route.to, changes: Vec::new() };
    let mut output = settings.iter().map(|setting| pass.replace(setting)).collect::<Result<Vec<_>>>()?;
    merge_gates(settings, &mut output);
    pass.drop_clashes(&mut output)?;
    pass.keep_defaults(&mut output);
    pass.drop_repeats(&mut output);
    Ok(Translation { output, changes: pass.changes })
}

struct Pass<'a> {
    settings: &'a [Setting],
    route: &'a Route,
    to: Release,
    changes: Vec<Change>,
}

impl Pass<'_> {
    fn report(&mut self, name: &str, action: Action, detail: impl std::fmt::Display) {
        self.changes.push(Change::new(name, action, detail));
    }

    /// The value in force: the last flag, or else the last variable.
    fn value_of(&self, name: &str) -> Option<&str> {
        let given = self.settings.iter().filter(|setting| setting.name == name && !setting.value.is_empty());
        given.max_by_key(|setting| !setting.is_variable).map(|setting| setting.value.as_str())
    }

    fn replace(&mut self, old: &Setting) -> Result<Vec<Setting>> {
        let (name, to) = (old.name.as_str(), self.to);
        if !flags::is_known(name) {
            // Deployments keep variables of their own under ETCD_.
            if !old.is_variable || name.starts_with("experimental-") {
                self.report(name, Action::Kept, "no etcd has this setting");
            }
            return Ok(vec![old.clone()]);
        }
        if name == "config-file" && !old.value.is_empty() {
            self.report(name, Action::Kept, "etcd reads its settings from that file alone, so translate it too");
        }
        if name == "force-new-cluster" && !old.value.is_empty() && parse_bool(&old.value) != Some(false) {
            self.report(name, Action::Kept, "at each start it drops every other member, so remove it");
        }
        if name == FEATURE_GATES {
            return self.replace_gates(old);
        }
        let new = if old.value.is_empty() { to.takes(name).then(|| old.clone()) } else { self.equivalent(old)? };
        match &new {
            Some(new) if new == old => {}
            Some(new) if new.name == name => {
                self.report(name, Action::Replaced, format!("a value that etcd {to} takes"))
            }
            Some(new) => self.report(name, Action::Replaced, format!("now {}", new.name)),
            None if old.is_idle(to) => self.report(name, Action::Removed, format!("etcd {to} does not need it")),
            None if ESSENTIAL.contains(&name) => {
                return Err(Error::refused(format!("etcd {to} has no equivalent of {name}"))
                    .note("Without it, etcd would admit other clients or peers, or play another role.")
                    .hint("replace or remove that setting yourself, then run the same command again"));
            }
            None => self.report(name, Action::Lost, format!("etcd {to} has no equivalent")),
        }
        Ok(Vec::from_iter(new))
    }

    fn equivalent(&mut self, old: &Setting) -> Result<Option<Setting>> {
        let (name, value, to) = (old.name.as_str(), old.value.as_str(), self.to);
        let given = |name: &str, value: &str| to.takes(name).then(|| old.sibling(name, value));
        if let Some((gate, ..)) = GATES.iter().find(|(.., flag)| *flag == Some(name))
            && to.takes(FEATURE_GATES)
        {
            return Ok(given(FEATURE_GATES, &format!("{gate}={}", old.is_on()?)));
        }
        let bare = name.trim_start_matches("experimental-");
        Ok(match (name, value) {
            ("ca-file" | "peer-ca-file", _) if !to.takes(name) => given(&name.replace("ca-", "trusted-ca-"), value),
            ("trusted-ca-file" | "peer-trusted-ca-file", _) => given(&self.authority_flag(name)?, value),
            ("debug", _) if !to.takes(name) => {
                old.is_on()?.then(|| old.sibling("log-level", "debug")).filter(|_| to.takes("log-level"))
            }
            ("log-level", "debug") if !to.takes(name) => given("debug", "true"),
            ("log-level", "warn") if !to.takes(name) => given("log-package-levels", "*=WARNING"),
            ("log-level", "error") if !to.takes(name) => given("log-package-levels", "*=ERROR"),
            ("log-package-levels", "*=DEBUG") if !to.takes(name) => given("log-level", "debug"),
            ("log-package-levels", "*=WARNING") if !to.takes(name) => given("log-level", "warn"),
            ("log-package-levels", "*=ERROR") if !to.takes(name) => given("log-level", "error"),
            ("log-output" | "log-outputs", _) => {
                given("log-outputs", value).or_else(|| given("log-output", value).filter(|_| is_stream(value)))
            }
            ("logger", "capnslog") if !to.takes("debug") => given(name, "zap"),
            ("discovery-fallback", "proxy") if !to.takes("proxy") => given(name, "exit"),
            ("v2-deprecation", "not-yet") if !to.minor.has(Feature::V2Data) => None,
            ("v2-deprecation", "write-only-skip-check") if !to.reaches(&[(3, 5, 32), (3, 6, 13)]) => None,
            _ => {
                let new = given(bare, value).or_else(|| given(&format!("experimental-{bare}"), value));
                match new {
                    Some(new) if bare == "auto-compaction-retention" && !to.takes("auto-compaction-mode") => {
                        self.in_whole_hours(new)?
                    }
                    new => new,
                }
            }
        })
    }

    /// Before 3.4 a trusted CA demands client certificates only under its older name, or with `client-cert-auth`.
    fn authority_flag(&mut self, name: &str) -> Result<String> {
        let switch = name.replace("trusted-ca-file", "client-cert-auth");
        let older_name = name.replace("trusted-", "");
        let demanded =
            self.value_of(&switch).and_then(parse_bool) == Some(true) || self.value_of(&older_name).is_some();
        match (self.route.from.map(|from| from.minor >= STRICT_SINCE), self.to.minor >= STRICT_SINCE) {
            _ if demanded => {}
            (Some(true), false) => return Ok(older_name),
            (Some(false), true) => {
                self.report(name, Action::Kept, "from etcd 3.4 on, it makes a certificate mandatory for every caller");
            }
            (None, false) => {
                return Err(Error::usage(format!("what {name} means without {switch} changed in etcd 3.4"))
                    .hint("say with --from-version which etcd this configuration is for"));
            }
            _ => {}
        }
        Ok(name.into())
    }

    /// Before 3.3 the retention is a number of hours.
    fn in_whole_hours(&mut self, new: Setting) -> Result<Option<Setting>> {
        if self.value_of("auto-compaction-mode") == Some("revision") {
            return Ok(None);
        }
        if new.value.parse::<u64>().is_ok() {
            return Ok(Some(new));
        }
        let seconds = humantime::parse_duration(&new.value).map_err(|_| new.not_literal("a duration"))?.as_secs();
        if !seconds.is_multiple_of(3600) {
            self.report(&new.name, Action::Lost, format!("etcd {} counts whole hours, so it is rounded up", self.to));
        }
        Ok(Some(new.sibling(&new.name, &seconds.div_ceil(3600).to_string())))
    }

    fn replace_gates(&mut self, old: &Setting) -> Result<Vec<Setting>> {
        let to = self.to;
        let (mut kept, mut new, mut dropped) = (Vec::new(), Vec::new(), false);
        for pair in old.value.split(',').filter(|pair| !pair.trim().is_empty()) {
            let parsed = pair.split_once('=').and_then(|(gate, value)| Some((gate.trim(), parse_bool(value)?)));
            let (gate, on) = parsed.ok_or_else(|| old.not_literal("a list of NAME=true or NAME=false"))?;
            let known = GATES.iter().find(|(name, ..)| *name == gate);
            if to.takes(FEATURE_GATES) && known.is_none_or(|(_, since, _)| *since <= to.minor) {
                kept.push(pair);
                continue;
            }
            dropped = true;
            let label = format!("{FEATURE_GATES} {gate}");
            match known.and_then(|(.., flag)| *flag).filter(|flag| to.takes(flag)) {
                Some(flag) => {
                    self.report(&label, Action::Replaced, format!("now {flag}"));
                    new.push(old.sibling(flag, &on.to_string()));
                }
                None if on => self.report(&label, Action::Lost, format!("etcd {to} has no equivalent")),
                None => self.report(&label, Action::Removed, format!("etcd {to} does not need it")),
            }
        }
        if !dropped && to.takes(FEATURE_GATES) {
            new.push(old.clone());
        } else if !kept.is_empty() {
            new.push(old.sibling(FEATURE_GATES, &kept.join(",")));
        }
        Ok(new)
    }

    /// Where a translated setting meets one that already had its name, the latter stays.
    fn drop_clashes(&mut self, output: &mut [Vec<Setting>]) -> Result<()> {
        for (old, new) in self.settings.iter().zip(output.iter_mut()) {
            let mut kept = Vec::new();
            for new in new.drain(..) {
                let rival = self.value_of(&new.name).filter(|_| new.name != old.name && new.name != FEATURE_GATES);
                match rival {
                    None => kept.push(new),
                    Some(value) if value != new.value && new.name.ends_with("ca-file") => {
                        return Err(Error::refused(format!("{} and {} name different files", old.name, new.name))
                            .hint(format!("etcd {} takes one: put both authorities into it", self.to)));
                    }
                    Some(_) => self.report(&old.name, Action::Removed, format!("{} is set already", new.name)),
                }
            }
            *new = kept;
        }
        if self.to.minor >= STRICT_SINCE {
            let flags: Vec<_> = output.iter().flatten().filter(|s| !s.is_variable).map(|s| s.name.clone()).collect();
            for new in output {
                for shadowed in new.extract_if(.., |new| new.is_variable && flags.contains(&new.name)) {
                    self.report(&shadowed.variable_name(), Action::Removed, "etcd refuses a variable beside its flag");
                }
            }
        }
        Ok(())
    }

    /// An empty line of the same name further down would undo a new setting, and YAML allows a key only once.
    fn drop_repeats(&mut self, output: &mut [Vec<Setting>]) {
        let mut made = Vec::new();
        for (old, new) in self.settings.iter().zip(output.iter_mut()) {
            new.retain(|new| new.name == old.name || !made.contains(&new.name));
            made.extend(new.iter().filter(|new| new.name != old.name).map(|new| new.name.clone()));
        }
        for new in output {
            for empty in new.extract_if(.., |new| new.value.is_empty() && made.contains(&new.name)) {
                self.report(&empty.name, Action::Removed, "it was empty, and now has a value elsewhere");
            }
        }
    }

    fn keep_defaults(&mut self, output: &mut [Vec<Setting>]) {
        let to = self.to;
        // A line that may be a section of its own is no place for a new setting.
        let top_level = |s: &Setting| flags::is_known(&s.name) && !s.name.contains(['.']) && !is_tls(&s.name);
        let Some(anchor) = self.settings.iter().rposition(top_level) else { return };
        let mut add = |pass: &mut Self, name: &str, value: &str, why: &str| {
            if to.takes(name) && pass.value_of(name).is_none() && pass.value_of("config-file").is_none() {
                output[anchor].push(pass.settings[anchor].sibling(name, value));
                pass.report(name, Action::Added, why);
            }
        };
        let serves_v2 = |release: Release| release.minor.has(Feature::V2ApiByDefault);
        match self.route.from.map(serves_v2) {
            Some(true) if !serves_v2(to) => add(self, "enable-v2", "true", "the v2 API was on by default"),
            Some(false) if serves_v2(to) => add(self, "enable-v2", "false", "the v2 API was off by default"),
            _ => {}
        }
        if to.takes("debug") && self.value_of("log-outputs").is_some_and(|outputs| !is_stream(outputs)) {
            add(self, "logger", "zap", "the default logger of this version cannot write to files");
        }
    }
}

/// In a configuration file these stand in a `*-transport-security` section.
pub fn is_tls(name: &str) -> bool {
    let name = name.trim_start_matches("peer-");
    [
        "auto-tls",
        "ca-file",
        "cert-file",
        "client-cert-auth",
        "client-cert-file",
        "client-key-file",
        "key-file",
        "trusted-ca-file",
    ]
    .contains(&name)
}

fn is_stream(log_output: &str) -> bool {
    matches!(log_output, "default" | "stdout" | "stderr")
}

/// Gathers the gates made from flags into one setting: the user's own if there is one, whose choices win.
fn merge_gates(settings: &[Setting], output: &mut [Vec<Setting>]) {
    let holders: Vec<_> = (0..output.len()).filter(|&i| output[i].iter().any(|s| s.name == FEATURE_GATES)).collect();
    let (own, made): (Vec<_>, Vec<_>) = holders.into_iter().partition(|&i| settings[i].name == FEATURE_GATES);
    let Some(&first_made) = made.first() else { return };
    let keeper = own.iter().copied().max_by_key(|&i| !settings[i].is_variable).unwrap_or(first_made);
    let mut pairs: Vec<String> = Vec::new();
    let gate = |pair: &str| pair.split('=').next().map(|gate| gate.trim().to_owned());
    let own_value = own.contains(&keeper).then(|| output[keeper][0].value.clone());
    // Like etcd: the last flag wins, and any flag beats a variable.
    let mut by_rank = made.clone();
    by_rank.sort_by_key(|&i| !settings[i].is_variable);
    let values = by_rank.iter().map(|&i| output[i][0].value.as_str()).chain(own_value.as_deref());
    for pair in values.flat_map(|value| value.split(',')).filter(|pair| !pair.trim().is_empty()) {
        pairs.retain(|earlier| gate(earlier) != gate(pair));
        pairs.push(pair.trim().into());
    }
    made.iter().for_each(|&i| output[i].clear());
    output[keeper] = vec![settings[keeper].sibling(FEATURE_GATES, &pairs.join(","))];
}

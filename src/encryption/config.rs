//! The API server's EncryptionConfiguration file, held to the rules by which the API server accepts it.
//!
//! The file is walked by hand because serde's errors quote the offending value, which here may be a key.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, PAD};
use serde_json::Value;
use zeroize::{Zeroize, Zeroizing};

use crate::error::{Error, Result};
use crate::kubernetes::resource::Resource;
use crate::plugin::provider::{Address, Api, Secret, Settings};
use crate::text::printable;

/// As Go's, which ignores the spare bits of the last character.
const BASE64: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));
/// The units of time that Go knows.
const TIME_UNITS: [&str; 7] = ["ns", "us", "µs", "ms", "s", "m", "h"];

/// A name in a `resources` list. Either part may be `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub plural: String,
    pub group: String,
}

/// One way to read or write values: identity, one key of a provider, or one KMS.
#[derive(Clone, PartialEq)]
pub enum Source {
    Identity,
    Plugin { provider: String, settings: Settings },
}

/// Each name with its sources, in the order in which they are tried. The first writes.
pub type Rules = Vec<(Name, Vec<Source>)>;

impl Name {
    pub fn is_wildcard(&self) -> bool {
        self.plural == "*"
    }

    /// A resource of unknown group is covered if it could be.
    pub fn covers(&self, resource: Resource) -> bool {
        // The core group's name is empty, and `==` on two empty strings takes a slow path in glibc's `memcmp`.
        (self.is_wildcard() || self.plural == resource.plural)
            && (self.group == "*" || resource.group.is_none_or(|group| group.bytes().eq(self.group.bytes())))
    }

    fn covers_name(&self, other: &Self) -> bool {
        self.covers(Resource { plural: &other.plural, group: Some(&other.group) })
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dot = if self.group.is_empty() && !self.is_wildcard() { "" } else { "." };
        write!(f, "{}{dot}{}", printable(&self.plural), printable(&self.group))
    }
}

/// `site_providers` are the names that may stand beside Kubernetes' own.
pub fn read(path: &Path, site_providers: &[&str]) -> Result<Rules> {
    let mut document: Value = crate::yaml::read(path)?;
    let rules = parse(&document, site_providers).map_err(|error| error.within(path.display()));
    wipe(&mut document);
    rules
}

fn wipe(value: &mut Value) {
    match value {
        Value::String(text) => text.zeroize(),
        Value::Array(items) => items.iter_mut().for_each(wipe),
        Value::Object(fields) => fields.values_mut().for_each(wipe),
        _ => {}
    }
}

fn parse(document: &Value, site_providers: &[&str]) -> Result<Rules> {
    let root = Node { value: document, path: String::new() };
    let kind = (document["apiVersion"].as_str(), document["kind"].as_str());
    if !matches!(
        kind,
        (Some("apiserver.config.k8s.io/v1"), Some("EncryptionConfiguration")) | (Some("v1"), Some("EncryptionConfig"))
    ) {
        return Err(Error::usage("this is not an encryption configuration")
            .note("It must have `apiVersion: apiserver.config.k8s.io/v1` and `kind: EncryptionConfiguration`.")
            .hint("pass the file that the API server's --encryption-provider-config names"));
    }
    root.only(&["apiVersion", "kind", "resources"])?;
    let mut rules = Rules::new();
    let mut kms_names = Vec::new();
    for entry in root.field("resources").list()? {
        entry.only(&["resources", "providers"])?;
        let mut sources = Vec::new();
        for provider in entry.field("providers").list()? {
            sources.extend(provider_sources(&provider, site_providers, &mut kms_names)?);
        }
        let mut names: Vec<Name> = Vec::new();
        for node in entry.field("resources").list()? {
            let name = resource_name(&node)?;
            if let Some(other) = names.iter().find(|other| other.covers_name(&name) || name.covers_name(other)) {
                return Err(node.wrong(format!("({name}) overlaps {other} in the same list")));
            }
            if let Some((mask, _)) = rules.iter().find(|(mask, _)| mask.is_wildcard() && mask.covers_name(&name)) {
                return Err(node
                    .wrong(format!("({name}) is masked by the earlier {mask}"))
                    .hint("move it before that"));
            }
            names.push(name);
        }
        for name in names {
            match rules.iter_mut().find(|(known, _)| *known == name) {
                Some((_, earlier)) => earlier.extend(sources.iter().cloned()),
                None => rules.push((name, sources.clone())),
            }
        }
    }
    Ok(rules)
}

fn resource_name(node: &Node) -> Result<Name> {
    let text = node.text()?;
    let (plural, group) = text.split_once('.').unwrap_or((text, ""));
    let fault = match (plural, group) {
        _ if text.chars().any(char::is_uppercase) => "has capital letters",
        _ if text == "*" => "is a bare `*`: write `*.` for the core group or `*.*` for everything",
        (_, "*") if plural != "*" => "names one resource in all groups, which the API server does not support",
        (_, "extensions") => "is in the group `extensions`, which no longer exists",
        (_, "events.k8s.io") => "is in the group `events.k8s.io`, whose objects are stored as `events`",
        ("apiserveripinfo" | "serviceipallocations" | "servicenodeportallocations", "") => "cannot be encrypted",
        _ => return Ok(Name { plural: plural.into(), group: group.into() }),
    };
    Err(node.wrong(fault))
}

fn provider_sources(item: &Node, site_providers: &[&str], kms_names: &mut Vec<(String, Api)>) -> Result<Vec<Source>> {
    let known = [&["identity", "aesgcm", "aescbc", "secretbox", "kms"], site_providers].concat();
    item.only(&known).map_err(|error| error.hint("a site's own provider needs --provider NAME=FILE.wasm"))?;
    let mut given = item.value.as_object().into_iter().flatten().filter(|(_, body)| !body.is_null());
    let (Some((provider, _)), None) = (given.next(), given.next()) else {
        return Err(item.wrong("must name exactly one provider").hint("identity is written `identity: {}`"));
    };
    let body = item.field(provider);
    let source = |provider: &str, settings| Source::Plugin { provider: provider.into(), settings };
    let of_keys =
        |lengths: &[usize]| keys(&body, lengths).map(|keys| keys.into_iter().map(|key| source(provider, key)));
    Ok(match provider.as_str() {
        "identity" => body.only(&[]).map(|()| vec![Source::Identity])?,
        "aesgcm" | "aescbc" => body.only(&["keys"]).and_then(|()| of_keys(&[16, 24, 32]))?.collect(),
        "secretbox" => body.only(&["keys"]).and_then(|()| of_keys(&[32]))?.collect(),
        "kms" => {
            body.only(&["apiVersion", "name", "endpoint", "timeout", "cachesize"])?;
            let (settings, api) = kms(&body)?;
            if kms_names.iter().any(|(name, other)| *name == settings.name && [api, *other].contains(&Api::V2)) {
                return Err(body.field("name").wrong("is already the name of another KMS provider"));
            }
            kms_names.push((settings.name.clone(), api));
            vec![source(if api == Api::V1 { "kms-v1" } else { "kms-v2" }, settings)]
        }
        _ if body.value.get("endpoint").is_some() => {
            body.only(&["apiVersion", "name", "endpoint", "timeout", "options"])?;
            vec![source(provider, kms(&body)?.0)]
        }
        _ => body.only(&["keys", "options"]).and_then(|()| of_keys(&[]))?.collect(),
    })
}

fn settings(name: &str, body: &Node) -> Settings {
    let options = body.value.get("options").map_or_else(|| "{}".to_owned(), Value::to_string);
    Settings { name: name.into(), key: None, kms: None, options }
}

/// With no `lengths`, any length will do.
fn keys(body: &Node, lengths: &[usize]) -> Result<Vec<Settings>> {
    let key = |key: Node| {
        key.only(&["name", "secret"])?;
        let secret = key.field("secret");
        let encoded = Zeroizing::new(secret.text()?.replace(['\r', '\n'], ""));
        let bytes = BASE64.decode(&*encoded).map_err(|_| secret.wrong("is not padded standard base64"))?;
        let bytes = Secret::new(bytes);
        let length = bytes.expose().len();
        if !lengths.is_empty() && !lengths.contains(&length) {
            let allowed = lengths.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ");
            let error = secret.wrong(format!("holds {length} bytes, where this provider takes {allowed}"));
            return Err(error.hint("`head -c 32 /dev/urandom | base64` makes a key"));
        }
        Ok(Settings { key: Some(bytes), ..settings(key.field("name").text()?, body) })
    };
    body.field("keys").list()?.into_iter().map(key).collect()
}

fn kms(body: &Node) -> Result<(Settings, Api)> {
    let [version, name, endpoint, timeout, cache] =
        ["apiVersion", "name", "endpoint", "timeout", "cachesize"].map(|field| body.field(field));
    let api = match version.value.as_str() {
        _ if version.value.is_null() => Api::V1,
        Some("v1" | "") => Api::V1,
        Some("v2") => Api::V2,
        _ => return Err(version.wrong("must be v1 or v2")),
    };
    if api == Api::V2 && name.text()?.contains(':') {
        return Err(name.wrong("must not contain `:`"));
    }
    if !cache.value.is_null() && (api == Api::V2 || cache.value.as_i64().is_none_or(|size| size == 0)) {
        return Err(cache.wrong("is for v1 only, and must be a number other than 0"));
    }
    let timeout = if timeout.value.is_null() {
        Duration::from_secs(3)
    } else {
        let is_gos = |text: &&str| {
            text.split(|c: char| c.is_ascii_digit() || c == '.')
                .all(|unit| unit.is_empty() || TIME_UNITS.contains(&unit))
        };
        let parsed = timeout.value.as_str().filter(is_gos).and_then(|text| humantime::parse_duration(text).ok());
        parsed.filter(|time| !time.is_zero()).ok_or_else(|| timeout.wrong("must be a positive time, such as 3s"))?
    };
    let socket = socket(endpoint.text()?).ok_or_else(|| endpoint.wrong("must be unix:///PATH or unix:///@NAME"))?;
    let address = Address { api, endpoint: endpoint.text()?.into(), socket, timeout };
    Ok((Settings { kms: Some(address), ..settings(name.text()?, body) }, api))
}

fn socket(endpoint: &str) -> Option<PathBuf> {
    let path = url::Url::parse(endpoint).ok().filter(|url| url.scheme() == "unix")?.to_file_path().ok()?;
    Some(path.to_str()?.strip_prefix("/@").map_or_else(|| path.clone(), |name| format!("\0{name}").into()))
}

/// A value with its place in the file.
struct Node<'a> {
    value: &'a Value,
    path: String,
}

impl<'a> Node<'a> {
    fn wrong(&self, what: impl Display) -> Error {
        Error::usage(format!("{} {what}", self.path.strip_prefix('.').unwrap_or("the file")))
    }

    fn field(&self, name: &str) -> Self {
        Self { value: &self.value[name], path: format!("{}.{name}", self.path) }
    }

    fn only(&self, allowed: &[&str]) -> Result<()> {
        /// Shorter than the shortest key in base64, which a missing space can turn into the name of a field.
        const QUOTABLE: usize = 20;
        let fields = self.value.as_object().ok_or_else(|| self.wrong("must be a mapping"))?;
        let Some(unknown) = fields.keys().find(|field| !allowed.contains(&field.as_str())) else { return Ok(()) };
        let quoted = if unknown.len() <= QUOTABLE { format!(" `{}`", printable(unknown)) } else { String::new() };
        let known = if allowed.is_empty() { "none".to_owned() } else { allowed.join(", ") };
        Err(self.wrong(format!("has an unknown field{quoted} (known: {known})")))
    }

    fn list(&self) -> Result<Vec<Self>> {
        let items = self.value.as_array().filter(|items| !items.is_empty());
        let items = items.ok_or_else(|| self.wrong("must be a list with at least one item"))?;
        Ok(items.iter().enumerate().map(|(n, value)| Self { value, path: format!("{}[{n}]", self.path) }).collect())
    }

    fn text(&self) -> Result<&'a str> {
        match self.value {
            Value::String(text) if !text.is_empty() => Ok(text),
            Value::String(_) | Value::Null => Err(self.wrong("is missing or empty")),
            _ => Err(self.wrong("must be a string").hint("put it in quotes")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "QEFCQ0RFRkdISUpLTE1OTw==";

    fn read_text(text: &str) -> Result<Rules> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text.replace("SECRET", SECRET)).unwrap();
        read(file.path(), &[])
    }

    fn with_entries(entries: &str) -> Result<Rules> {
        read_text(&format!(
            "apiVersion: apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration\nresources: [{entries}]"
        ))
    }

    #[track_caller]
    fn assert_refused(outcome: Result<Rules>, cause: &str) {
        let text = outcome.err().unwrap_or_else(|| panic!("accepted despite: {cause}")).to_string();
        assert!(text.contains(cause) && !text.contains(&SECRET[..12]), "{text}");
    }

    #[test]
    fn a_name_in_several_entries_gets_all_their_providers_in_order() {
        let rules = with_entries(
            "{resources: [secrets], providers: [aescbc: {keys: [{name: a, secret: SECRET}]}]},
             {resources: [secrets, '*.apps'], providers: [identity: {}]}",
        );
        let rules = rules.unwrap();
        assert!(matches!(rules[0].1[..], [Source::Plugin { .. }, Source::Identity]));
        assert_eq!(rules.iter().map(|(name, _)| name.to_string()).collect::<Vec<_>>(), ["secrets", "*.apps"]);
    }

    #[test]
    fn the_older_kind_is_read_as_windows_saves_it() {
        let text = "\u{feff}kind: EncryptionConfig\napiVersion: v1\nresources:\n- resources: [secrets]\n  providers:\n  \
                    - aesgcm:\n      keys:\n      - name: a\n        secret: |\n          SECRET\n";
        assert!(read_text(&text.replace('\n', "\r\n")).unwrap() == read_text(&text[3..]).unwrap());
    }

    #[test]
    fn names_that_the_api_server_refuses_are_refused() {
        for (names, cause) in [
            ("Secrets", "capital"),
            ("'*'", "bare"),
            ("'secrets.*'", "all groups"),
            ("ingresses.extensions", "no longer exists"),
            ("events.events.k8s.io", "stored as"),
            ("serviceipallocations", "cannot be encrypted"),
            ("secrets, secrets", "overlaps secrets"),
            ("secrets, '*.'", "overlaps secrets"),
            ("'*.*', '*.apps'", "overlaps *.*"),
            ("jobs.batch", "masked by the earlier *.batch"),
            ("'*.batch'", "masked"),
            ("", "at least one"),
        ] {
            let entry = |names| format!("{{resources: [{names}], providers: [identity: {{}}]}}");
            assert_refused(with_entries(&format!("{}, {}", entry("'*.batch'"), entry(names))), cause);
        }
    }

    #[test]
    fn faulty_providers_are_refused_without_quoting_a_key() {
        for (provider, cause) in [
            ("identity: null", "exactly one"),
            ("{identity: {}, aesgcm: {keys: []}}", "exactly one"),
            ("rot13: {}", "--provider"),
            ("aesgcm: SECRET", "must be a mapping"),
            ("aesgcm: {keys: [SECRET]}", "keys[0] must be a mapping"),
            ("aesgcm: {keys: [{name: a, secret:SECRET}]}", "unknown field"),
            ("aesgcm: {keys: [{name: a, secret: SECRET=}]}", "base64"),
            ("aesgcm: {keys: [{secret: SECRET}]}", "name is missing"),
            ("secretbox: {keys: [{name: a, secret: SECRET}]}", "holds 16 bytes"),
            ("kms: {name: a, endpoint: 'unix://a.sock'}", "unix:///PATH"),
            ("kms: {name: a, endpoint: 'file:///a'}", "unix:///PATH"),
            ("kms: {name: a, endpoint: 'unix:///a', timeout: 0s}", "positive"),
            ("kms: {name: a, endpoint: 'unix:///a', timeout: 3sec}", "such as 3s"),
            ("kms: {name: a, endpoint: 'unix:///a', cachesize: 0}", "other than 0"),
            ("kms: {name: 'a:b', endpoint: 'unix:///a', apiVersion: v2}", "must not contain"),
            ("kms: {name: a, endpoint: 'unix:///a'}, kms: {name: a, endpoint: 'unix:///b', apiVersion: v2}", "already"),
        ] {
            assert_refused(with_entries(&format!("{{resources: [secrets], providers: [{provider}]}}")), cause);
        }
        assert_refused(read_text("SECRET"), "not an encryption configuration");
    }

    #[test]
    fn a_typed_key_with_spare_bits_set_is_read_as_go_reads_it() {
        let with_last = |last| {
            let key = format!("{{name: a, secret: {}{last}=}}", "a".repeat(42));
            with_entries(&format!("{{resources: [secrets], providers: [aescbc: {{keys: [{key}]}}]}}")).unwrap()
        };
        assert!(with_last('a') == with_last('Y'));
    }

    #[test]
    fn endpoints_name_files_or_abstract_sockets() {
        assert_eq!(socket("unix:///run/a%20b.sock"), Some("/run/a b.sock".into()));
        assert_eq!(socket("unix:///@kms"), Some("\0kms".into()));
    }
}

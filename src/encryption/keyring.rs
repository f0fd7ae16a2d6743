//! Which provider serves which etcd key, and the opening and sealing of values by those rules.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::config::{self, Name, Source};
use super::label::{Label, MARKER, is_encrypted};
use super::plaintext;
use crate::error::{Error, Result};
use crate::kubernetes::resource::{DataPrefix, Resource};
use crate::plugin::provider::{Catalog, Fault, Freshness, Opened, Provider};
use crate::text::printable;

/// An etcd key and its value.
pub type Pair<'a> = (&'a [u8], &'a [u8]);

/// Names one way to read and write: identity, one key of a provider, or one KMS.
pub(super) type SlotId = usize;
pub(super) const IDENTITY: SlotId = 0;

pub(super) struct Slot {
    source: Source,
    provider: Option<Provider>,
    /// `aesgcm:key1`, made unique.
    pub name: String,
    pub prefix: Vec<u8>,
}

pub(super) struct Rule {
    pub name: Name,
    /// The first writes; all read.
    pub slots: Vec<SlotId>,
}

/// One configuration file.
struct Rules(Vec<Rule>);

impl Rules {
    /// The API server takes the exact name, else the group's wildcard, else `*.*`. A file in which an earlier name
    /// masks a later one is refused, so that is also the first to match.
    fn rule(&self, resource: Resource) -> Option<&Rule> {
        resource.group.and_then(|_| self.0.iter().find(|rule| rule.name.covers(resource)))
    }

    /// While a resource's group is unknown, every rule that might turn out to be its own.
    fn readers(&self, resource: Resource) -> impl Iterator<Item = SlotId> {
        let rules = self.0.iter().filter(move |rule| rule.name.covers(resource));
        rules.take(if resource.group.is_some() { 1 } else { usize::MAX }).flat_map(|rule| rule.slots.iter().copied())
    }

    fn slots(&self, resource: Option<Resource>) -> &[SlotId] {
        resource.and_then(|resource| self.rule(resource)).map_or(&[IDENTITY], |rule| &rule.slots)
    }
}

/// A value that was opened.
pub(super) struct Reading<'a> {
    pub plaintext: Cow<'a, [u8]>,
    pub slot: SlotId,
    pub freshness: Freshness,
    pub rule: Option<&'a Rule>,
    /// Whether an API server with only an old configuration could read it.
    pub old_config_reads: bool,
}

impl Reading<'_> {
    pub fn writer(&self) -> SlotId {
        self.rule.map_or(IDENTITY, |rule| rule.slots[0])
    }

    /// Whether an API server with the configuration could read it.
    pub fn config_reads(&self) -> bool {
        self.rule.map_or(self.slot == IDENTITY, |rule| rule.slots.contains(&self.slot))
    }

    /// Whether it is as an API server with the configuration would write it.
    pub fn is_current(&self) -> bool {
        self.slot == self.writer() && self.freshness != Freshness::Stale
    }
}

/// Why a value was not opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Problem {
    /// No provider for its resource has its prefix.
    NoKey,
    Rejected(SlotId, Fault),
    /// It is plain, and its resource has no identity provider.
    NoIdentity,
}

struct Inner {
    prefix: DataPrefix,
    slots: Vec<Slot>,
    rules: Rules,
    old: Vec<Rules>,
}

/// An encryption configuration with its providers loaded. Cheap to clone; its calls block while a KMS answers.
#[derive(Clone)]
pub struct Keyring(Arc<Inner>);

impl Keyring {
    /// `old` configurations only read. `providers` adds or replaces providers by name.
    pub fn load(config: &Path, old: &[PathBuf], providers: &[(String, PathBuf)], prefix: &DataPrefix) -> Result<Self> {
        let site_names: Vec<_> = providers.iter().map(|(name, _)| name.as_str()).collect();
        let mut catalog = Catalog::new(providers)?;
        let identity = Slot { source: Source::Identity, provider: None, name: "identity".into(), prefix: Vec::new() };
        let mut slots = vec![identity];
        let mut load = |path: &Path| {
            let rule = |(name, sources): (Name, Vec<Source>)| {
                let slots = sources.into_iter().map(|source| find_or_add(&mut slots, source, &mut catalog));
                Ok(Rule { name, slots: slots.collect::<Result<_>>()? })
            };
            config::read(path, &site_names)?.into_iter().map(rule).collect::<Result<_>>().map(Rules)
        };
        let rules = load(config)?;
        let old = old.iter().map(|path| load(path)).collect::<Result<_>>()?;
        let unused = |name: &&&str| {
            !slots.iter().any(|slot| matches!(&slot.source, Source::Plugin { provider, .. } if provider == **name))
        };
        if let Some(name) = site_names.iter().find(unused) {
            return Err(Error::usage(format!("--provider {name} is not used by the encryption configuration"))
                .hint("the bundled providers are aesgcm, aescbc, secretbox, kms-v1 and kms-v2"));
        }
        Ok(Self(Arc::new(Inner { prefix: prefix.clone(), slots, rules, old })))
    }

    pub fn prefix(&self) -> &DataPrefix {
        &self.0.prefix
    }

    /// The plaintext of a stored value. A plain one passes through.
    pub fn open(&self, key: &[u8], stored: &[u8]) -> Result<Vec<u8>> {
        Ok(self.open_all(&[(key, stored)])?.remove(0))
    }

    pub fn open_all(&self, values: &[Pair]) -> Result<Vec<Vec<u8>>> {
        let plaintext = |(reading, value): (Result<Reading, Problem>, &Pair)| match reading {
            Ok(reading) => Ok(reading.plaintext.into_owned()),
            Err(Problem::NoIdentity) => Ok(value.1.to_vec()),
            Err(problem) => Err(self.unreadable(*value, problem)),
        };
        self.read_all(values)?.into_iter().zip(values).map(plaintext).collect()
    }

    /// Each plaintext as the API server would store it at that key, which is plain where the rules say so.
    pub fn seal_all(&self, values: &[Pair]) -> Result<Vec<Vec<u8>>> {
        let writer = |&(key, plaintext): &Pair| self.0.rules.slots(self.resource(key, plaintext))[0];
        self.write_all(&values.iter().map(|value| (writer(value), *value)).collect::<Vec<_>>())
    }

    /// Makes a round trip to each KMS that the configuration writes with.
    pub fn probe_writers(&self) -> Result<()> {
        self.rules()
            .iter()
            .filter_map(|rule| self.slots()[rule.slots[0]].provider.as_ref())
            .try_for_each(Provider::probe)
    }

    pub(super) fn slots(&self) -> &[Slot] {
        &self.0.slots
    }

    pub(super) fn rules(&self) -> &[Rule] {
        &self.0.rules.0
    }

    /// Whether new values of the resource are encrypted, or may be if its group is unknown.
    pub(super) fn encrypts(&self, resource: Resource) -> bool {
        self.0.rules.readers(resource).next().is_some_and(|writer| writer != IDENTITY)
    }

    /// The key's resource. Where the key omits a group that we do not know, the plaintext supplies it.
    pub(super) fn resource<'a>(&self, key: &'a [u8], plaintext: &'a [u8]) -> Option<Resource<'a>> {
        let resource = self.0.prefix.resource(key)?;
        Some(Resource { group: resource.group.or_else(|| plaintext::group(plaintext)), ..resource })
    }

    /// The slots to try on a value, in order.
    fn candidates(&self, (key, stored): Pair) -> impl Iterator<Item = SlotId> {
        let files = || std::iter::once(&self.0.rules).chain(&self.0.old);
        let slots = self.0.prefix.resource(key).map(|resource| files().flat_map(move |rules| rules.readers(resource)));
        slots.into_iter().flatten().filter(|slot| *slot != IDENTITY && stored.starts_with(&self.slots()[*slot].prefix))
    }

    fn reading<'a>(&'a self, key: &[u8], plaintext: Cow<'a, [u8]>, slot: SlotId, freshness: Freshness) -> Reading<'a> {
        let resource = self.resource(key, &plaintext);
        let rule = resource.and_then(|resource| self.0.rules.rule(resource));
        let old_config_reads = self.0.old.iter().any(|old| old.slots(resource).contains(&slot));
        Reading { plaintext, slot, freshness, rule, old_config_reads }
    }

    /// The outer error is a failure of a plugin or a KMS, which says nothing about the values.
    pub(super) fn read_all<'a>(&'a self, values: &[Pair<'a>]) -> Result<Vec<Result<Reading<'a>, Problem>>> {
        let read_plain = |&(key, stored): &Pair<'a>| {
            if is_encrypted(stored) {
                return Err(Problem::NoKey);
            }
            let reading = self.reading(key, stored.into(), IDENTITY, Freshness::Current);
            // Encrypting a plain object needs no key to read it. Other bytes may be a ciphertext with a damaged prefix.
            let trusted = reading.config_reads() || reading.old_config_reads || plaintext::is_object(stored);
            if trusted { Ok(reading) } else { Err(Problem::NoIdentity) }
        };
        let mut readings: Vec<_> = values.iter().map(read_plain).collect();
        for attempt in 0.. {
            let unread = (0..values.len()).filter(|n| readings[*n].is_err());
            let groups = by_slot(unread.filter_map(|n| Some((self.candidates(values[n]).nth(attempt)?, n))));
            if groups.is_empty() {
                break;
            }
            for (slot, members) in groups {
                let batch: Vec<_> = members.iter().map(|n| values[*n]).collect();
                for (n, opened) in members.into_iter().zip(self.open_with(slot, &batch)?) {
                    readings[n] = opened
                        .map(|Opened { plaintext, freshness, .. }| {
                            self.reading(values[n].0, plaintext.into(), slot, freshness)
                        })
                        .map_err(|fault| Problem::Rejected(slot, fault));
                }
            }
        }
        Ok(readings)
    }

    /// Every value must start with the slot's prefix.
    fn open_with(&self, slot: SlotId, values: &[Pair]) -> Result<Vec<Result<Opened, Fault>>> {
        let Slot { provider, prefix, .. } = &self.slots()[slot];
        let bodies: Vec<_> = values.iter().map(|(key, stored)| (*key, &stored[prefix.len()..])).collect();
        let answers = provider.as_ref().expect("not identity").open(&bodies)?.into_iter().map(|opened| {
            // A wrong AES-CBC key passes the padding check once in 256 values.
            let opened = opened?;
            let trusted = opened.authenticated || plaintext::is_object(&opened.plaintext);
            if trusted { Ok(opened) } else { Err(Fault::WrongKey) }
        });
        Ok(answers.collect())
    }

    /// Seals each plaintext under its slot, then opens the result and compares.
    pub(super) fn write_all(&self, values: &[(SlotId, Pair)]) -> Result<Vec<Vec<u8>>> {
        let mut stored = vec![Vec::new(); values.len()];
        for (slot, members) in by_slot(values.iter().enumerate().map(|(n, (slot, _))| (*slot, n))) {
            let batch: Vec<_> = members.iter().map(|n| values[*n].1).collect();
            let sealed = match &self.slots()[slot].provider {
                Some(provider) => self.verified(slot, &batch, provider.seal(&batch)?)?,
                None => batch.iter().map(|(_, plaintext)| plaintext.to_vec()).collect(),
            };
            members.into_iter().zip(sealed).for_each(|(n, value)| stored[n] = value);
        }
        Ok(stored)
    }

    fn verified(&self, slot: SlotId, plain: &[Pair], sealed: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let Slot { name, prefix, .. } = &self.slots()[slot];
        if !sealed.iter().all(|value| value.starts_with(prefix)) {
            return Err(Error::failed(format!("provider {name} wrote a value without its own prefix")));
        }
        let again: Vec<_> = plain.iter().zip(&sealed).map(|((key, _), value)| (*key, value.as_slice())).collect();
        for ((key, plaintext), opened) in plain.iter().zip(self.open_with(slot, &again)?) {
            if !opened.is_ok_and(|opened| opened.plaintext == *plaintext) {
                let error = Error::failed(format!("{} does not read back after sealing with {name}", printable(key)));
                return Err(if plaintext::is_object(plaintext) {
                    error.hint("check the provider and its KMS, then run the same command again")
                } else {
                    error
                        .note("It is no Kubernetes object, so under AES-CBC nothing would tell it from a wrong key's output.")
                        .hint("delete the key, or use an authenticated provider such as aesgcm")
                });
            }
        }
        Ok(sealed)
    }

    /// The value's label, with its key's name as the configuration spells it.
    pub(super) fn label<'a>(&self, stored: &'a [u8]) -> Label<'a> {
        let lengths = self.slots()[1..].iter().filter(|slot| stored.starts_with(&slot.prefix));
        Label::with_prefix(stored, lengths.map(|slot| slot.prefix.len()).max())
    }

    pub(super) fn explain(&self, key: &[u8], problem: Problem) -> String {
        let Some(resource) = self.0.prefix.resource(key) else {
            return format!("it is not an API object under {}", self.0.prefix);
        };
        let resource = printable(resource.to_string());
        match problem {
            Problem::NoKey => format!("the configuration has no such key for {resource}"),
            Problem::NoIdentity => format!("it is not encrypted, and the configuration has no identity for {resource}"),
            Problem::Rejected(_, Fault::Malformed) => "the value is damaged".into(),
            Problem::Rejected(_, Fault::WrongKey) => "the key of that name is wrong, or the value was altered".into(),
            Problem::Rejected(_, Fault::Unsupported) => "the provider cannot use its key or settings".into(),
            Problem::Rejected(slot, Fault::Declined) => {
                let said = self.slots()[slot].provider.as_ref().and_then(Provider::last_refusal);
                format!("the KMS declined to unwrap its data key: {}", said.unwrap_or_default())
            }
        }
    }

    pub(super) fn unreadable(&self, (key, stored): Pair, problem: Problem) -> Error {
        let (label, why) = (self.label(stored), self.explain(key, problem));
        Error::failed(format!("cannot read {}, which needs {label}: {why}", printable(key)))
            .hint("`migrate encryption status` lists every such value; --old-encryption-config adds keys for reading")
    }
}

fn by_slot(members: impl Iterator<Item = (SlotId, usize)>) -> BTreeMap<SlotId, Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    members.for_each(|(slot, n)| groups.entry(slot).or_default().push(n));
    groups
}

/// A key that stands in several rules or files is one slot, so that its uses are counted together.
fn find_or_add(slots: &mut Vec<Slot>, source: Source, catalog: &mut Catalog) -> Result<SlotId> {
    if let Some(known) = slots.iter().position(|slot| slot.source == source) {
        return Ok(known);
    }
    let Source::Plugin { provider: name, settings } = &source else { return Ok(IDENTITY) };
    let provider = catalog.provider(name, settings.clone())?;
    let prefix = provider.prefix()?.into_bytes();
    let well_formed = prefix.ends_with(b":") && prefix.iter().filter(|byte| **byte == b':').count() >= 5;
    if !prefix.starts_with(MARKER) || !well_formed {
        return Err(Error::usage(format!("provider {name} has a prefix other than k8s:enc:PROVIDER:VERSION:NAME:")));
    }
    let label = Label::with_prefix(&prefix, Some(prefix.len()));
    let name = match slots.iter().filter(|slot| slot.prefix == prefix).count() {
        0 => label.to_string(),
        namesakes => format!("{label} (#{} of that name)", namesakes + 1),
    };
    slots.push(Slot { source, provider: Some(provider), name, prefix });
    Ok(slots.len() - 1)
}

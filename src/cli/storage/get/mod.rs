//! `migrate get`.

mod show;

use std::ffi::OsString;
use std::io::IsTerminal;

use show::{Item, Printer, Shape};

use crate::cli::output::{Output, Verdict};
use crate::encryption::{self, Keyring};
use crate::error::{Error, Result};
use crate::kubernetes::object::Object;
use crate::kubernetes::resource::DataPrefix;
use crate::text::{printable, sample};
use crate::tool::Source;
use crate::tool::get::{Entry, Query, Versions, get};
use crate::version::Storage;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// The key; with --prefix, the beginning of the keys
    #[arg(required_unless_present = "prefix")]
    key: Option<OsString>,
    /// Read every key that begins with KEY
    #[arg(long)]
    prefix: bool,
    /// Read as of this revision
    #[arg(long, visible_alias = "rev")]
    revision: Option<i64>,
    /// Show every revision that has not been compacted, deletions included
    #[arg(long, conflicts_with = "deleted")]
    history: bool,
    /// Show the keys that have been deleted, each with its last value
    #[arg(long)]
    deleted: bool,
    /// Leave out the values
    #[arg(long)]
    keys_only: bool,
    /// Write one value's bytes and nothing else
    #[arg(long, conflicts_with_all = ["prefix", "history", "keys_only"])]
    raw: bool,
    /// Show Kubernetes objects as any other value
    #[arg(long)]
    no_decode: bool,
    /// Keep an object's managedFields, as kubectl's flag does
    #[arg(long)]
    show_managed_fields: bool,
    /// Which store to read [default: the one that holds data; etcd3 if both do]
    #[arg(long, value_enum)]
    storage: Option<Storage>,
    /// The API server's --etcd-prefix, for decryption
    #[arg(long, env = "ETCD_DATA_PREFIX", default_value = "/registry", value_name = "PREFIX")]
    etcd_data_prefix: DataPrefix,
    #[command(flatten)]
    encryption: encryption::Flags,
}

pub fn run(args: &Args, output: &Output) -> Result<Verdict> {
    let query = Query {
        key: args.key.clone().unwrap_or_default().into_encoded_bytes(),
        prefix: args.prefix,
        revision: args.revision,
        versions: match (args.history, args.deleted) {
            (true, _) => Versions::All,
            (_, true) => Versions::Deleted,
            _ => Versions::Current,
        },
        keys_only: args.keys_only,
        storage: args.storage,
    };
    let decodes = !(args.no_decode || args.raw || args.keys_only);
    let shape = match (args.history, args.prefix) {
        (false, false) => Shape::One,
        (false, true) if decodes => Shape::List,
        _ => Shape::Records,
    };
    let keyring = args.encryption.load(&args.etcd_data_prefix)?;
    let mut printer =
        Printer { format: output.format, shape, history: args.history, keys_only: args.keys_only, printed: 0 };
    let mut encrypted = 0;
    let verdict = super::stream(output, |print| {
        get(&args.source, &query, |mut entries| {
            entries.retain(|entry| shape != Shape::List || !entry.directory);
            match &keyring {
                Some(keyring) => entries.chunks_mut(1024).try_for_each(|entries| decrypt(keyring, entries))?,
                None => encrypted += entries.iter().filter(|entry| is_encrypted(entry)).count(),
            }
            entries.into_iter().try_for_each(|entry| {
                if args.raw {
                    printer.printed += 1;
                    return print(&raw_value(entry)?);
                }
                let object = if decodes { decode(&entry, args.show_managed_fields) } else { None };
                print(printer.item(Item { entry, object })?.as_bytes())
            })
        })?;
        if printer.printed == 0 && !args.prefix {
            return Err(not_found(&query));
        }
        print(printer.end().as_bytes())
    })?;
    if encrypted > 0 && decodes {
        tracing::warn!(
            "{} encrypted; --encryption-config decrypts",
            if encrypted == 1 { "a value is" } else { "values are" }
        );
    }
    Ok(verdict)
}

fn is_encrypted(entry: &Entry) -> bool {
    entry.value.as_deref().is_some_and(encryption::is_encrypted)
}

fn decrypt(keyring: &Keyring, entries: &mut [Entry]) -> Result<()> {
    let sealed: Vec<_> = entries.iter_mut().filter(|entry| is_encrypted(entry)).collect();
    let pairs: Vec<_> =
        sealed.iter().map(|entry| (&entry.key[..], entry.value.as_deref().unwrap_or_default())).collect();
    let opened = keyring.open_all(&pairs)?;
    sealed.into_iter().zip(opened).for_each(|(entry, plain)| entry.value = Some(plain));
    Ok(())
}

/// One object that cannot be decoded must not hide the others, so it is shown as it is stored.
fn decode(entry: &Entry, show_managed_fields: bool) -> Option<serde_json::Value> {
    let key = || printable(&entry.key);
    let decoded = Object::decode(entry.value.as_deref()?, entry.mod_revision as u64);
    let mut object = decoded.inspect_err(|error| tracing::warn!("{} is shown as stored: {error}", key())).ok()??;
    if !object.unknown_fields.is_empty() {
        tracing::warn!(
            "{} is shown without {}, which this migrate does not know",
            key(),
            sample(&object.unknown_fields)
        );
    }
    if !show_managed_fields {
        object.hide_managed_fields();
    }
    Some(object.json)
}

fn raw_value(entry: Entry) -> Result<Vec<u8>> {
    let why = if entry.directory { "is a directory" } else { "was deleted, and its last value has been compacted" };
    let value = entry.value.ok_or_else(|| Error::failed(format!("{} {why}", printable(&entry.key))))?;
    Ok(if std::io::stdout().is_terminal() { show::value_text(&value).into() } else { value })
}

fn not_found(query: &Query) -> Error {
    let key = printable(&query.key);
    match query.versions {
        Versions::Current => Error::failed(format!("there is no key {key}"))
            .hint("--prefix reads the keys that begin with it, and --deleted finds one that was deleted"),
        Versions::Deleted => Error::failed(format!("{key} is not among the deleted keys"))
            .hint("it still exists, never did, or its deletion has been compacted; try an earlier snapshot"),
        Versions::All => Error::failed(format!("the history holds no revision of {key}")),
    }
}

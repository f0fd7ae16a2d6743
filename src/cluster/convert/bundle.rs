//! `cluster export` and `adopt`: a conversion that travels as one file.
//!
//! The file is a snapshot, a db with its SHA-256, with one more bucket for what a db does not hold.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::receipt::most_advanced;
use super::{Conversion, Converted, Mark, Receipt, Stopped, converted_already};
use crate::error::{Error, Kind, Result};
use crate::format::v2;
use crate::member::disk::Disk;
use crate::member::{Layout, Member, VersionFile};
use crate::text::sample;
use crate::tool::snapshot;
use crate::version::{Feature, Storage};

pub(super) const NEXT: &str =
    "`migrate cluster adopt` finishes that, and `migrate cluster fence --release` abandons it";

const BUCKET: &[u8] = b"migrate-export";
const MANIFEST: &[u8] = b"manifest";
const V2_STORE: &[u8] = b"v2";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    source: Receipt,
    mark: Mark,
    version: semver::Version,
    storage: Storage,
}

/// Fences the directories and writes the conversion to `file`. They and the `others` must be all the members, or with
/// `allow_missing` a quorum.
pub fn export(
    layouts: &[Layout],
    others: &[Receipt],
    allow_missing: bool,
    conversion: &Conversion,
    file: &Path,
) -> Result<Converted> {
    let mut members = Stopped::open_all(layouts, &conversion.disk)?;
    let mut receipts: Vec<_> = members.iter().map(|stopped| stopped.receipt.clone()).collect();
    // Handing over every host's receipt, this one's too, is the natural thing to do.
    let others: Vec<_> = others.iter().filter(|other| !receipts.contains(other)).cloned().collect();
    receipts.extend(others);
    let best = most_advanced(&receipts)?;
    let Some(source) = members.get(best) else {
        return Err(Error::refused(format!("the log to convert is that of {}", receipts[best]))
            .hint("run this command on that member's host"));
    };
    if let Some(mark) = source.mark()? {
        return match read(file) {
            Ok((manifest, member)) if manifest.mark == mark && manifest.version == conversion.goal.version => {
                Ok(Converted { file: Some(file.into()), ..manifest.summary(&member) })
            }
            _ => Err(converted_already()),
        };
    }

    let mut made = conversion.make(source, &receipts)?;
    if !made.left_out.is_empty() && !allow_missing {
        return Err(Error::refused(format!("there is no receipt from {}", sample(&made.left_out)))
            .note(
                "Only with every receipt is it certain that no other host exports too, and two results would diverge.",
            )
            .hint("add the receipts; for a member that is lost, and exports nothing, pass --allow-missing-members"));
    }
    made.mark.exported = true;
    let VersionFile { version, storage } = made.report.target.clone();
    let manifest = Manifest { format: FORMAT, source: receipts[best].clone(), mark: made.mark, version, storage };
    let v2 = made.member.v2.to_json(&v2::Node::dir(0)).map_err(|path| {
        Error::refused(format!("the v2 node {} is not UTF-8", crate::text::printable(path.to_string())))
            .hint("convert to --target-storage etcd3, which keeps the bytes")
    })?;
    let bucket = made.member.v3.foreign.entry(BUCKET.into()).or_default();
    bucket.insert(MANIFEST.into(), serde_json::to_vec(&manifest).expect("plain data"));
    bucket.insert(V2_STORE.into(), v2);

    // The file can be adopted as soon as it has its name, so the fences come first.
    let was_held = members.iter().map(Stopped::is_held).collect::<Result<Vec<_>>>()?;
    members.iter_mut().try_for_each(|own| own.hold(NEXT, None))?;
    if let Err(error) = snapshot::write(&made.member, made.report.target.minor().max(Feature::Db.since()), file) {
        let ours = members.iter_mut().zip(was_held).filter(|(_, was_held)| !was_held && error.kind == Kind::Refused);
        return ours.into_iter().try_for_each(|(own, _)| own.dir.release()).and(Err(error));
    }
    members[best].hold(NEXT, Some(made.mark))?;
    Ok(Converted { file: Some(file.into()), left_out: Vec::new(), ..made.summary(&receipts[best]) })
}

/// Gives an exported conversion to one stopped member, and lets it start.
pub fn adopt(file: &Path, layout: &Layout) -> Result<Converted> {
    let (manifest, converted) = read(file)?;
    let mut own = Stopped::open(layout, &Disk::default())?;
    let (root, Manifest { source, mark, .. }) = (layout.root.display(), &manifest);
    if own.receipt.cluster_id != source.cluster_id {
        let (theirs, ours) = (&source.cluster_id, &own.receipt.cluster_id);
        return Err(Error::refused(format!("{} is of cluster {theirs}, and {root} of cluster {ours}", file.display())));
    }
    if own.receipt.last >= mark.position && own.receipt.last.index >= mark.position.index {
        // A fence with another mark, or none, may stand for a later conversion.
        if own.mark()? == Some(*mark) {
            own.dir.release()?;
        }
        return Ok(manifest.summary(&converted));
    }
    if own.receipt.last > source.last {
        return Err(Error::refused(format!("{root} has a newer log than the one that was converted"))
            .note(format!("It ends at {}; the file was made from {source}.", own.receipt.last))
            .hint("if no member has adopted the file, export again with this member's receipt")
            .hint("otherwise keep a copy of this directory, then remove the member from the cluster and add it anew"));
    }
    if own.mark()?.is_some_and(|theirs| theirs != *mark) {
        return Err(Error::refused(format!(
            "{root} is waiting for another conversion than the one in {}",
            file.display()
        )));
    }
    if !converted.membership.members.contains_key(&own.member.id) {
        return Err(Error::refused(format!("{root} is of member {}, which has been removed", own.member.id)));
    }
    let converted = Member { cluster_id: own.member.cluster_id, ..converted };
    let finished = own.hold(NEXT, Some(*mark)).and_then(|()| own.install(&converted, &manifest.version_file(), *mark));
    finished
        .map_err(|error| Error { kind: Kind::Failed, ..error }.note("The directory is fenced until it is adopted."))?;
    own.dir.release()?;
    Ok(Converted {
        data_dirs: vec![layout.root.clone()],
        originals_kept: !mark.rekeyed,
        ..manifest.summary(&converted)
    })
}

impl Manifest {
    fn version_file(&self) -> VersionFile {
        VersionFile { version: self.version.clone(), storage: self.storage }
    }

    fn summary(&self, member: &Member) -> Converted {
        Converted {
            version: self.version_file().to_string(),
            revision: member.v3.history.revision,
            ..Converted::default()
        }
    }
}

fn read(file: &Path) -> Result<(Manifest, Member)> {
    snapshot::check_trailer(file)?;
    let mut member = Member::load_snapshot(file)?;
    let foreign =
        || Error::refused(format!("{} was not made by this release's `migrate cluster export`", file.display()));
    let bucket = member.v3.foreign.remove(BUCKET).ok_or_else(foreign)?;
    let part = |key: &[u8]| bucket.get(key).ok_or_else(foreign);
    let manifest: Manifest = serde_json::from_slice(part(MANIFEST)?).map_err(|_| foreign())?;
    if manifest.format != FORMAT {
        return Err(foreign());
    }
    member.v2 = serde_json::from_slice(part(V2_STORE)?).map_err(|_| foreign())?;
    member.v2.root.remove(&[v2::CLUSTER]);
    member.raft = manifest.mark.raft();
    Ok((manifest, member))
}

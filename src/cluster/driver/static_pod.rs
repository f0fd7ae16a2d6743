//! A member that a kubelet runs from a manifest, as kubeadm sets it up.
//!
//! The kubelet runs whatever lies in the manifests' folder, so a stray copy there would be a second etcd. To stop
//! the member its manifest is renamed into the folder above, where it is edited, and renamed back to start it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Changes, check_restartable, release};
use crate::cluster::roll::Binary;
use crate::config::{Route, Translation, image_release, manifest_image, replace_file, translate_text};
use crate::error::{Error, IoContext, Result};

pub struct StaticPod<'a> {
    pub manifest: &'a Path,
    /// With `{version}`. Without one, the manifest's own image is retagged.
    pub image: Option<&'a str>,
}

impl StaticPod<'_> {
    /// `/etc/kubernetes/etcd.yaml.SUFFIX` for `/etc/kubernetes/manifests/etcd.yaml`.
    fn beside_folder(&self, suffix: &str) -> Result<PathBuf> {
        let manifest = std::path::absolute(self.manifest).cannot("resolve", self.manifest)?;
        let (Some(folder), Some(name)) = (manifest.parent(), manifest.file_name()) else {
            return Err(Error::usage(format!("{} is not a file", manifest.display())));
        };
        let folder = folder.canonicalize().cannot("resolve", folder)?;
        let above = folder.parent().ok_or_else(|| Error::usage("the manifests' folder cannot be the root"))?;
        Ok(above.join(name).with_added_extension(suffix))
    }

    fn translate(&self, text: &str, to: Binary) -> Result<Translation<String>> {
        let image = self.image.map(|template| template.replace("{version}", &to.to_string()));
        translate_text(text, &Route { from: None, to: release(to) }, image.as_deref())
    }

    /// The image for each version of `path`, and what its translations change.
    pub fn check(&self, runs: Option<Binary>, path: &[Binary]) -> Result<(Vec<String>, Changes)> {
        let mut text = fs::read_to_string(self.manifest).cannot("read", self.manifest)?;
        let above = self.beside_folder("stopped")?.with_file_name("");
        let device = |path: &Path| fs::symlink_metadata(path).map(|metadata| metadata.dev()).cannot("read", path);
        if device(&above)? != device(self.manifest)? || self.manifest.is_symlink() {
            return Err(Error::refused(format!(
                "{} cannot be renamed into {}",
                self.manifest.display(),
                above.display()
            ))
            .hint("it must be a plain file, on the same file system as the folder above its own"));
        }
        if self.image.is_some_and(|template| !template.contains("{version}")) {
            return Err(Error::usage("the image has no {version} in it"));
        }
        let image = manifest_image(&text)?;
        if let Some(runs) = runs.filter(|runs| image_release(&image).is_some_and(|tagged| tagged != release(*runs))) {
            return Err(Error::refused(format!(
                "{} names {image}, but its member runs {runs}",
                self.manifest.display()
            ))
            .hint("check that this is the manifest from which the kubelet runs that member"));
        }
        let (mut images, mut changes) = (Vec::new(), Vec::new());
        for &version in path {
            let translation = self.translate(&text, version)?;
            text = translation.output;
            images.push(manifest_image(&text)?);
            changes.extend(translation.changes);
        }
        check_restartable(&changes).map(|()| (images, changes))
    }

    pub fn stop(&self) -> Result<()> {
        let parked = self.beside_folder("stopped")?;
        if parked.exists() && !self.manifest.exists() { Ok(()) } else { rename(self.manifest, &parked) }
    }

    pub fn switch(&self, to: Binary) -> Result<Changes> {
        let (parked, previous) = (self.beside_folder("stopped")?, self.beside_folder("previous")?);
        if self.manifest.exists() {
            return Err(Error::refused(format!("{} is in use; stop the member first", self.manifest.display())));
        }
        let text = fs::read_to_string(&parked).cannot("read", &parked)?;
        let version = |text: &str| image_release(&manifest_image(text).ok()?);
        if version(&text) == Some(release(to)) {
            return Ok(Vec::new());
        }
        // Translation drops settings, so going back restores the old text, unless someone has edited the new one.
        if let Ok(old) = fs::read_to_string(&previous)
            && version(&old) == Some(release(to))
            && let Some(current) = version(&text)
            && let Ok(again) = translate_text(&old, &Route { from: None, to: current }, Some(&manifest_image(&text)?))
            && again.output == text
        {
            return replace_file(&parked, &old).map(|()| Vec::new());
        }
        let translation = self.translate(&text, to)?;
        fs::copy(&parked, &previous).and_then(|_| File::open(&previous)?.sync_all()).cannot("write", &previous)?;
        replace_file(&parked, &translation.output)?;
        Ok(translation.changes)
    }

    pub fn start(&self) -> Result<()> {
        if self.manifest.exists() { Ok(()) } else { rename(&self.beside_folder("stopped")?, self.manifest) }
    }
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).cannot("move", from)?;
    [from, to].into_iter().try_for_each(crate::cluster::state::sync_folder_of)
}

//! Machine code of large components, kept between runs.
//!
//! Whoever can write an entry can run code as this user, so a folder or file that anyone else could write is ignored.
//! The cache only saves time: if anything is wrong with it, the component is compiled.

use std::fs::{self, DirBuilder, File, Metadata};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use wasmtime::Engine;
use wasmtime::component::Component;

use super::Wasm;
use crate::error::Result;

/// Smaller components compile in a few tens of milliseconds.
const MIN_BYTES: usize = 32 << 10;
const MAX_ENTRIES: usize = 32;

pub fn get_or_compile(engine: &Engine, wasm: &Wasm, compile: impl FnOnce() -> Result<Component>) -> Result<Component> {
    if wasm.bytes().len() < MIN_BYTES {
        return compile();
    }
    let folder = match folder() {
        Ok(folder) => folder,
        Err(cause) => {
            tracing::debug!("compiling a plugin without the cache: {cause}");
            return compile();
        }
    };
    let settings = BuildHasherDefault::<DefaultHasher>::new().hash_one(engine.precompile_compatibility_hash());
    let path = folder.join(format!("{}-{settings:016x}", wasm.sha256()));
    match load(engine, &path) {
        Ok(component) => return Ok(component),
        Err(cause) => tracing::debug!("compiling a plugin that is not in the cache: {cause}"),
    }
    let component = compile()?;
    if let Err(cause) = store(&component, &folder, &path).and_then(|()| prune(&folder)) {
        tracing::debug!("cannot write to {}: {cause}", folder.display());
    }
    Ok(component)
}

fn require_private(metadata: &Metadata) -> io::Result<()> {
    if metadata.uid() == nix::unistd::geteuid().as_raw() && metadata.mode() & 0o022 == 0 {
        return Ok(());
    }
    Err(io::Error::other("another user could write it"))
}

fn folder() -> io::Result<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let folder = base.ok_or_else(|| io::Error::other("HOME is not set"))?.join("etcd-migrate/compiled");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    require_private(&fs::symlink_metadata(&folder)?)?;
    Ok(folder)
}

/// Covers the entry's name too, so that one plugin's code cannot pass for another's.
fn checksum(path: &Path, code: &[u8]) -> [u8; 4] {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    crc32c::crc32c_append(crc32c::crc32c(name), code).to_le_bytes()
}

fn load(engine: &Engine, path: &Path) -> io::Result<Component> {
    let mut file =
        File::options().read(true).custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits()).open(path)?;
    require_private(&file.metadata()?)?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let intact = bytes.split_last_chunk().filter(|(code, sum)| **sum == checksum(path, code));
    let (code, _) = intact.ok_or_else(|| io::Error::other("its entry is damaged"))?;
    // SAFETY: these must be bytes that `Component::serialize` gave. Only this user can have written the file that was
    // opened, and the checksum shows that it is whole.
    #[allow(unsafe_code)]
    unsafe { Component::deserialize(engine, code) }.map_err(io::Error::other)
}

fn store(component: &Component, folder: &Path, path: &Path) -> io::Result<()> {
    let code = component.serialize().map_err(io::Error::other)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&code)?;
    file.write_all(&checksum(path, &code))?;
    file.persist(path)?;
    Ok(())
}

/// Every build of a plugin under development leaves an entry; the oldest go.
fn prune(folder: &Path) -> io::Result<()> {
    let dated = |entry: io::Result<fs::DirEntry>| entry.and_then(|e| Ok((e.metadata()?.modified()?, e.path())));
    let mut entries = fs::read_dir(folder)?.map(dated).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().rev().skip(MAX_ENTRIES).try_for_each(|(_, path)| fs::remove_file(path))
}

//! `migrate plugin new`.

use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, IoContext, Result};
use crate::text::shell_word;

/// The SDK's files are links into `plugins/`, which as a workspace of its own is not part of this package.
const FILES: &[(&str, &str)] = &[
    ("Cargo.toml", include_str!("template/manifest.toml")),
    (".cargo/config.toml", include_str!("template/cargo-config.toml")),
    (".gitignore", "/target\n"),
    ("README.md", include_str!("template/README.md")),
    ("steps.yaml", include_str!("template/steps.yaml")),
    ("src/lib.rs", include_str!("template/lib.rs.in")),
    ("sdk/Cargo.toml", include_str!("template/sdk/manifest.toml")),
    ("sdk/wit/step.wit", include_str!("../../../wit/step.wit")),
    ("sdk/src/lib.rs", include_str!("template/sdk/lib.rs.in")),
    ("sdk/src/kubernetes/mod.rs", include_str!("template/sdk/kubernetes-mod.rs.in")),
    ("sdk/src/kubernetes/json.rs", include_str!("template/sdk/kubernetes-json.rs.in")),
    ("sdk/src/kubernetes/protobuf.rs", include_str!("template/sdk/kubernetes-protobuf.rs.in")),
    ("sdk/src/kubernetes/tests.rs", include_str!("template/sdk/kubernetes-tests.rs.in")),
];

#[derive(clap::Args)]
pub struct Args {
    /// A folder that is empty or does not exist
    folder: PathBuf,
    /// The plugin's name [default: the folder's]
    #[arg(long)]
    name: Option<String>,
}

#[derive(serde::Serialize)]
pub struct Created {
    name: String,
    folder: PathBuf,
}

impl Display for Created {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Created the plugin {}. Edit src/lib.rs, then build and test it:", self.name)?;
        writeln!(f, "  cd {}", shell_word(&self.folder))?;
        writeln!(f, "  rustup target add wasm32-unknown-unknown")?;
        writeln!(f, "  cargo build --release")?;
        writeln!(f, "  migrate plugin test --steps steps.yaml --data-dir DATA-DIR")
    }
}

pub fn run(Args { folder, name }: Args) -> Result<Created> {
    let absolute = std::path::absolute(&folder).cannot("find", &folder)?;
    let name = name.unwrap_or_else(|| absolute.file_name().unwrap_or_default().to_string_lossy().into());
    let library = name.replace('-', "_");
    let well_formed = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && library.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !well_formed || library == "migrate_step" {
        return Err(Error::usage(format!("{name:?} cannot be a plugin's name"))
            .hint("pass --name with letters, digits, - and _, beginning with a letter"));
    }
    fs::create_dir_all(&folder).cannot("create", &folder)?;
    if fs::read_dir(&folder).cannot("read", &folder)?.any(|entry| !entry.is_ok_and(|e| e.file_name() == ".git")) {
        return Err(Error::refused(format!("{} is not empty", folder.display())).hint("name a new folder"));
    }
    let wasm = format!("target/wasm32-unknown-unknown/release/{library}.wasm");
    for (file, template) in FILES {
        write(&folder.join(file), &template.replace("@NAME@", &name).replace("@WASM@", &wasm))?;
    }
    Ok(Created { name, folder })
}

fn write(path: &Path, text: &str) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, text)).cannot("write", path)
}

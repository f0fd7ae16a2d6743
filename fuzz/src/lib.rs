//! The readers, compiled without the rest of the product: instrumenting wasmtime would take longer than the fuzzing.

#[path = "../../src/error.rs"]
pub mod error;
#[path = "../../src/format/mod.rs"]
pub mod format;
#[path = "../../src/member/mod.rs"]
pub mod member;
#[path = "../../src/parallel.rs"]
pub mod parallel;
#[path = "../../src/progress.rs"]
pub mod progress;
#[path = "../../src/text.rs"]
pub mod text;
#[path = "../../src/version.rs"]
pub mod version;

use std::path::PathBuf;
use std::sync::LazyLock;

/// Writes `bytes` to this process's own file of that name.
pub fn file(name: &str, bytes: &[u8]) -> PathBuf {
    static DIR: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
    let path = DIR.path().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, bytes).unwrap();
    path
}

//! Writing a node's state.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Replaces a file whole or not at all, readable by its owner alone, and returns its path.
pub fn write_private(path: PathBuf, content: impl AsRef<[u8]>) -> Result<PathBuf> {
    let write = || {
        let folder = path.parent().unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(content.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(&path).map_err(|failed| failed.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

//! Recognizes a newer Farside's formats by file name, in which a part such as `v2` is the version.

use std::path::Path;

use anyhow::{Result, ensure};

/// Whether `found` is `known`, such as `backup.v1.json`, with a higher version.
pub fn is_newer_format(found: &str, known: &str) -> bool {
    let version = |part: &str| part.strip_prefix('v')?.parse::<u64>().ok();
    let [found, known] = [found, known].map(|name| Vec::from_iter(name.split('.')));
    let is_later = |(found, known): (&&str, &&str)| {
        found == known
            || version(found).zip(version(known)).is_some_and(|(found, known)| found > known)
    };
    found != known && found.len() == known.len() && found.iter().zip(&known).all(is_later)
}

/// Fails if a store's folder holds a later format. It would otherwise look like an empty store.
pub fn check_store_format(folder: &Path) -> Result<()> {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        ensure!(
            !is_newer_format(&entry.file_name().to_string_lossy(), "v1"),
            "a later Farside wrote {}; run that one",
            entry.path().display()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_higher_version_of_the_same_name_is_later() {
        for (found, known, is_later) in [
            ("v2", "v1", true),
            ("backup.v10.json", "backup.v2.json", true),
            ("backup.v1.json", "backup.v1.json", false),
            ("backup.v1.json", "backup.v2.json", false),
            ("package.v2.json", "backup.v1.json", false),
            ("v2.old", "v1", false),
            ("images", "v1", false),
            ("release.yml", "release.yaml", false),
        ] {
            assert_eq!(is_newer_format(found, known), is_later, "{found}");
        }
    }
}

//! Placeholders such as `@APP_NAME@`, which a package's build should have filled in.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

use super::METADATA;

pub(super) fn reject_placeholders(path: &str, content: &[u8]) -> Result<()> {
    static PLACEHOLDER: LazyLock<Result<Regex, regex::Error>> =
        LazyLock::new(|| Regex::new("@[A-Z]+_[A-Z_]+@|[A-Z_]*REPLACE_[A-Z_]+"));
    // Values may hold a REPLACE_ME that is the user's to override.
    const FILLED_BY_BUILDS: [&str; 7] =
        ["VERSION", "APP", "REPO", "TAG", "DIST", "CODENAME", "IMAGE"];
    let pattern = PLACEHOLDER.as_ref().map_err(Clone::clone)?;
    let text = String::from_utf8_lossy(content);
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| line.contains('_')) {
        let is_comment = line.trim_start().starts_with('#');
        let code = if is_comment { "" } else { line.split(" #").next().unwrap_or(line) };
        let mut found = pattern.find_iter(code).map(|found| found.as_str());
        let is_for_build = |word: &&str| FILLED_BY_BUILDS.iter().any(|part| word.contains(part));
        if let Some(word) = found.find(|word| path == METADATA || is_for_build(word)) {
            bail!(
                "line {number} holds the placeholder {word}; fill it in, as the package's build does"
            );
        }
    }
    Ok(())
}

//! Leaving files out of a source, by patterns as a .gitignore has them.

use farside_api::{Error, Result};
use farside_manifest::Tree;
use gix_glob::pattern::Case::Sensitive;
use gix_glob::{Pattern, wildmatch};

const GIT_FILES: &str = ".git/ .gitignore .gitmodules .gitattributes";
/// Flux leaves these out too, unless the source has patterns of its own.
const DEFAULT_PATTERNS: &str = "*.jpg *.jpeg *.gif *.png *.wmv *.flv *.tar.gz *.zip .github/ .circleci/ \
    .travis.yml .gitlab-ci.yml appveyor.yml .drone.yml cloudbuild.yaml codeship-services.yml \
    codeship-steps.yml .goreleaser.yml .sops.yaml .flux.yaml";

/// Each with the folder that it is relative to. The last that matches decides.
#[derive(Default)]
pub struct IgnorePatterns(Vec<(String, Pattern)>);

impl IgnorePatterns {
    /// `folder` is empty, or ends with a slash.
    pub fn add(&mut self, folder: &str, text: &str) {
        let lines = text.lines().map(str::trim_end).filter(|line| !line.starts_with('#'));
        self.0.extend(lines.filter_map(gix_glob::parse).map(|pattern| (folder.into(), pattern)));
    }

    pub fn is_ignored(&self, path: &str) -> bool {
        let matches = |(folder, pattern): &&(String, Pattern)| {
            let Some(path) = path.strip_prefix(folder) else { return false };
            let folders = path.match_indices('/').map(|(end, _)| (&path[..end], true));
            folders.chain([(path, false)]).any(|(part, is_folder)| {
                let basename = part.rfind('/').map(|at| at + 1);
                let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
                let is_dir = Some(is_folder);
                pattern.matches_repo_relative_path(part.into(), basename, is_dir, Sensitive, mode)
            })
        };
        self.0.iter().rev().find(matches).is_some_and(|(_, pattern)| !pattern.is_negative())
    }
}

/// A source's artifact: its files, less those that `.sourceignore` files and `spec.ignore` name.
pub fn pack(mut files: Tree, ignore: Option<&str>) -> Result<Vec<u8>> {
    let mut patterns = IgnorePatterns::default();
    patterns.add("", &GIT_FILES.replace(' ', "\n"));
    let standard = patterns.0.len();
    let mut lists: Vec<_> = (files.under(""))
        .filter_map(|(path, text)| Some((path.strip_suffix(".sourceignore")?, text)))
        .filter(|(folder, _)| folder.is_empty() || folder.ends_with('/'))
        .collect();
    lists.sort_by_key(|(folder, _)| folder.len());
    for (folder, text) in lists {
        patterns.add(folder, &String::from_utf8_lossy(text));
    }
    patterns.add("", ignore.unwrap_or_default());
    if patterns.0.len() == standard {
        patterns.add("", &DEFAULT_PATTERNS.replace(' ', "\n"));
    }
    files.retain(|path| !patterns.is_ignored(path));
    files.pack().map_err(Error::permanent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_pattern_that_matches_decides() {
        for (sourceignore, ignore, expected) in [
            ("", None, "a.md app/a.yaml app/deep/b.md"),
            ("", Some("*.md"), ".sops.yaml app/a.yaml app/logo.png"),
            ("", Some("/*\n!/app/deep/"), "app/deep/b.md"),
            ("# no\ndeep/\n", None, ".sops.yaml a.md app/a.yaml app/logo.png"),
            ("*.md\r\n*.png", Some("!b.md"), ".sops.yaml a.md app/a.yaml app/deep/b.md"),
        ] {
            let mut files = Tree::default();
            for path in
                ".gitignore .sops.yaml a.md app/a.yaml app/logo.png app/deep/b.md".split(' ')
            {
                files.insert(path, "").unwrap();
            }
            files.insert("app/.sourceignore", sourceignore).unwrap();
            let kept = Tree::unpack(&pack(files, ignore).unwrap()).unwrap();
            let kept =
                kept.under("").map(|(path, _)| path).filter(|path| *path != "app/.sourceignore");
            assert_eq!(kept.collect::<Vec<_>>().join(" "), expected, "{sourceignore} {ignore:?}");
        }
    }
}

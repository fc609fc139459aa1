//! Leaving files out of a source, by patterns as a .gitignore has them.

use farside_manifest::Tree;
use gix_glob::pattern::Case;
use gix_glob::{Pattern, wildmatch};

const OF_GIT: &str = ".git/ .gitignore .gitmodules .gitattributes";
/// Flux leaves these out too, unless the source has patterns of its own.
const BY_DEFAULT: &str = "*.jpg *.jpeg *.gif *.png *.wmv *.flv *.tar.gz *.zip .github/ .circleci/ \
    .travis.yml .gitlab-ci.yml appveyor.yml .drone.yml cloudbuild.yaml codeship-services.yml \
    codeship-steps.yml .goreleaser.yml .sops.yaml .flux.yaml";

/// Each with the folder that it is relative to. The last that matches decides.
#[derive(Default)]
pub(crate) struct Patterns(Vec<(String, Pattern)>);

impl Patterns {
    /// `folder` is empty, or ends with a slash.
    pub fn add(&mut self, folder: &str, text: &str) {
        let lines = text.lines().map(str::trim_end).filter(|line| !line.starts_with('#'));
        self.0.extend(lines.filter_map(gix_glob::parse).map(|pattern| (folder.into(), pattern)));
    }

    pub fn leave_out(&self, path: &str) -> bool {
        let matches = |(folder, pattern): &&(String, Pattern)| {
            let Some(path) = path.strip_prefix(folder) else { return false };
            let folders = path.match_indices('/').map(|(end, _)| (&path[..end], true));
            folders.chain([(path, false)]).any(|(part, is_folder)| {
                let (name_start, mode) =
                    (part.rfind('/').map(|at| at + 1), wildmatch::Mode::NO_MATCH_SLASH_LITERAL);
                pattern.matches_repo_relative_path(
                    part.into(),
                    name_start,
                    Some(is_folder),
                    Case::Sensitive,
                    mode,
                )
            })
        };
        self.0.iter().rev().find(matches).is_some_and(|(_, pattern)| !pattern.is_negative())
    }
}

/// A source's artifact: its files, less those that `.sourceignore` files and `spec.ignore` name.
pub(super) fn pack(mut files: Tree, ignore: Option<&str>) -> Result<Vec<u8>, String> {
    let mut patterns = Patterns::default();
    patterns.add("", &OF_GIT.replace(' ', "\n"));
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
        patterns.add("", &BY_DEFAULT.replace(' ', "\n"));
    }
    files.retain(|path| !patterns.leave_out(path));
    files.pack().map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_pattern_that_matches_decides() {
        for (own, ignore, expected) in [
            ("", None, "a.md app/a.yaml app/deep/b.md"),
            ("", Some("*.md"), ".sops.yaml app/a.yaml app/logo.png"),
            ("", Some("/*\n!/app/deep/"), "app/deep/b.md"),
            ("# no\ndeep/\n", None, ".sops.yaml a.md app/a.yaml app/logo.png"),
            ("*.md\r\n*.png", Some("!b.md"), ".sops.yaml a.md app/a.yaml app/deep/b.md"),
        ] {
            let mut files = Tree::default();
            for path in
                [".gitignore", ".sops.yaml", "a.md", "app/a.yaml", "app/logo.png", "app/deep/b.md"]
            {
                files.insert(path, "").unwrap();
            }
            files.insert("app/.sourceignore", own).unwrap();
            let kept = Tree::unpack(&pack(files, ignore).unwrap()).unwrap();
            let kept =
                kept.under("").map(|(path, _)| path).filter(|path| *path != "app/.sourceignore");
            assert_eq!(kept.collect::<Vec<_>>().join(" "), expected, "{own} {ignore:?}");
        }
    }
}

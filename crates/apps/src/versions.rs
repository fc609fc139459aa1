//! What a package's metadata says of versions.

use std::cmp::Ordering;

pub use farside_api::app::versions::{compare, numbers};
use farside_api::app::{AppDependency, Rules};
use regex::{Regex, RegexBuilder};

/// It must match a whole version.
pub(crate) fn pattern(text: &str) -> Option<Regex> {
    RegexBuilder::new(&format!("^(?:{text})$")).size_limit(1 << 20).build().ok()
}

pub(crate) fn satisfies(need: &AppDependency, application: &str, version: &str) -> bool {
    need.name == application
        && pattern(&need.version).is_some_and(|pattern| pattern.is_match(version))
}

pub fn allows_upgrade_from(rules: &Rules, old: &str) -> bool {
    rules.from_versions.is_empty() || rules.from_versions.iter().any(|origin| origin == old)
}

/// A bound counts only as far as it is written, so a maximum of 1.30 admits 1.30.6.
pub(crate) fn supports(rules: &Rules, kubernetes: &str) -> bool {
    let compare_to = |bound: &Option<String>| {
        let bound = numbers(bound.as_deref()?);
        let actual = numbers(kubernetes);
        Some(actual.iter().take(bound.len().min(3)).cmp(bound.iter().take(3)))
    };
    compare_to(&rules.minimum_kubernetes) != Some(Ordering::Less)
        && compare_to(&rules.maximum_kubernetes) != Some(Ordering::Greater)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_ordered_by_their_numbers() {
        let ordered = ["1.0-9", "1.0-44", "1.1-0", "1.10-0", "25.09-1", "25.09-1.1"];
        assert!(ordered.is_sorted_by(|a, b| compare(a, b) == Ordering::Less));
    }

    #[test]
    fn bounds_count_as_far_as_they_are_written() {
        for (minimum, maximum, actual, is_supported) in [
            (Some("1.24.4"), None, "v1.24.4", true),
            (Some("v1.24.4"), None, "v1.24.3+k3s9", false),
            (None, Some("1.30"), "v1.30.6", true),
            (None, Some("1.30"), "v1.31.0", false),
            (Some("1.9"), Some("1.30.2"), "v1.30.2-eks-5", true),
        ] {
            let rules = Rules {
                minimum_kubernetes: minimum.map(String::from),
                maximum_kubernetes: maximum.map(String::from),
                ..Rules::default()
            };
            assert_eq!(supports(&rules, actual), is_supported, "{actual}");
        }
    }
}

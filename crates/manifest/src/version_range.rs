//! Version ranges as Helm and Flux read them. The `semver` crate reads Cargo's, where `1.2.3`
//! means `^1.2.3` and there is no `||`.

use semver::{Prerelease, Version};

/// Each of its tests is put to every version on offer, and a registry may have very many.
const MAX_BYTES: usize = 1024;

/// Alternatives, each a list of tests that must all hold.
#[derive(Debug)]
pub struct VersionRange(Vec<Vec<Test>>);

#[derive(Debug)]
struct Test {
    operator: Operator,
    floor: Version,
    /// How many of major, minor and patch were written as numbers.
    given: usize,
}

#[derive(Debug, Clone, Copy)]
enum Operator {
    Equal,
    NotEqual,
    Above,
    AtLeast,
    Below,
    AtMost,
    Tilde,
    Caret,
}

const OPERATORS: [(&str, Operator); 12] = [
    (">=", Operator::AtLeast),
    ("=>", Operator::AtLeast),
    ("<=", Operator::AtMost),
    ("=<", Operator::AtMost),
    ("!=", Operator::NotEqual),
    ("~>", Operator::Tilde),
    ("~", Operator::Tilde),
    ("^", Operator::Caret),
    (">", Operator::Above),
    ("<", Operator::Below),
    ("=", Operator::Equal),
    ("", Operator::Equal),
];

/// A version that may start with `v` and stop short, and how many numbers it gives.
fn partial(text: &str) -> Option<(Version, usize)> {
    let text = text.strip_prefix('v').unwrap_or(text).split('+').next()?;
    let (core, pre) = text.split_once('-').unwrap_or((text, ""));
    let parts: Vec<_> = core.split('.').collect();
    let given = parts.iter().take_while(|part| !matches!(**part, "x" | "X" | "*")).count();
    let number = |index: usize| if index < given { parts[index].parse().ok() } else { Some(0) };
    let mut version = Version::new(number(0)?, number(1)?, number(2)?);
    version.pre = Prerelease::new(pre).ok()?;
    (parts.len() <= 3).then_some((version, given))
}

#[derive(Debug, thiserror::Error)]
pub enum VersionRangeError {
    #[error("a version range may have 1,024 characters; shorten it")]
    TooLong,
    #[error("{0:?} is not a version range; write it like 1.2.3, 1.x or >=1.0.0 <2.0.0")]
    Invalid(String),
}

impl VersionRange {
    pub fn parse(text: &str) -> Result<Self, VersionRangeError> {
        if text.len() > MAX_BYTES {
            return Err(VersionRangeError::TooLong);
        }
        let alternatives: Option<_> = text.split("||").map(tests).collect();
        alternatives.map(Self).ok_or_else(|| VersionRangeError::Invalid(text.into()))
    }

    /// The item with the highest version in the range.
    pub fn highest<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        version: impl Fn(&T) -> &str,
    ) -> Option<T> {
        let fitting = items.into_iter().filter_map(|item| {
            let (version, given) = partial(version(&item))?;
            (given > 0 && self.admits(&version)).then_some((version, item))
        });
        fitting.max_by(|a, b| a.0.cmp(&b.0)).map(|(_, item)| item)
    }

    /// The same, of the tags or charts that a repository offers. As in Flux, a name with fewer than
    /// three numbers, such as `v2` or a short commit hash, is no version.
    pub fn highest_semver<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        version: impl Fn(&T) -> &str,
    ) -> Option<T> {
        let is_whole = |item: &T| partial(version(item)).is_some_and(|(_, given)| given == 3);
        self.highest(items.into_iter().filter(is_whole), &version)
    }

    fn admits(&self, version: &Version) -> bool {
        self.0.iter().any(|tests| {
            let takes_prereleases = tests.iter().any(|test| !test.floor.pre.is_empty());
            (version.pre.is_empty() || takes_prereleases)
                && tests.iter().all(|test| test.holds(version))
        })
    }
}

fn tests(text: &str) -> Option<Vec<Test>> {
    let test = |operator, text| partial(text).map(|(floor, given)| Test { operator, floor, given });
    if let Some((low, high)) = text.split_once(" - ") {
        let low = test(Operator::AtLeast, low.trim())?;
        return Some(vec![low, test(Operator::AtMost, high.trim())?]);
    }
    let mut words = text.split([' ', ',']).filter(|word| !word.is_empty());
    let mut tests = Vec::new();
    while let Some(word) = words.next() {
        let (rest, operator) =
            OPERATORS.iter().find_map(|(sign, op)| Some((word.strip_prefix(sign)?, *op)))?;
        tests.push(test(operator, if rest.is_empty() { words.next()? } else { rest })?);
    }
    (!tests.is_empty()).then_some(tests)
}

impl Test {
    fn holds(&self, version: &Version) -> bool {
        let numbers = |version: &Version| [version.major, version.minor, version.patch];
        let shares = |count: usize| numbers(version)[..count] == numbers(&self.floor)[..count];
        let at_least = *version >= self.floor;
        let within =
            if self.given == 3 { *version == self.floor } else { at_least && shares(self.given) };
        match self.operator {
            Operator::Equal => within,
            Operator::NotEqual => !within,
            Operator::Above => at_least && !within,
            Operator::AtLeast => at_least,
            Operator::Below => !at_least,
            Operator::AtMost => !at_least || within,
            Operator::Tilde => at_least && shares(self.given.min(2)),
            Operator::Caret => {
                let first_nonzero = numbers(&self.floor).iter().position(|number| *number > 0);
                at_least && shares(first_nonzero.map_or(3, |index| index + 1).min(self.given))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_form_picks_its_highest() {
        let versions = [
            "0.0.3",
            "0.0.4",
            "0.2.3",
            "0.3.0",
            "v1.2.3",
            "1.2.10",
            "1.9",
            "2.0.0",
            "3.0.0-rc.1",
            "latest",
            "x",
        ];
        for (range, expected) in [
            ("*", Some("2.0.0")),
            ("1.2.3", Some("v1.2.3")),
            ("1.2", Some("1.2.10")),
            ("1.x", Some("1.9")),
            ("~1.2.3", Some("1.2.10")),
            ("^1.2.3", Some("1.9")),
            ("^0.2.1", Some("0.2.3")),
            ("^0.0.3", Some("0.0.3")),
            (">= 1.0, < 1.9", Some("1.2.10")),
            ("<=1.2", Some("1.2.10")),
            (">1 <2", None),
            ("0.1 - 0.2", Some("0.2.3")),
            ("0.2.x || 1.2.x", Some("1.2.10")),
            ("!=2.x", Some("1.9")),
            (">=1.0.0-0", Some("3.0.0-rc.1")),
        ] {
            let highest = VersionRange::parse(range).unwrap().highest(versions, |v| v);
            assert_eq!(highest, expected, "{range}");
        }
        for bad in ["", "latest", ">=", "1.2.3.4", "1 ||"] {
            assert!(VersionRange::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_tag_with_fewer_than_three_numbers_is_no_version() {
        let tags = ["8123456", "v2", "1.9", "20270102-1.2.3", "1.x.x", "v1.2.3", "1.2.0"];
        let range = VersionRange::parse(">=1.0.0-0").unwrap();
        assert_eq!(range.highest_semver(tags, |tag| tag), Some("v1.2.3"));
    }

    #[test]
    fn a_range_has_a_greatest_length() {
        let range = |length| VersionRange::parse(&format!("{:<length$}", "1.x"));
        assert!(range(MAX_BYTES).is_ok());
        assert!(range(MAX_BYTES + 1).unwrap_err().to_string().contains("1,024 characters"));
    }

    proptest! {
        #[test]
        fn every_release_is_below_within_or_above(bound in r"[0-2](\.[0-2]){0,2}", version in r"[0-2](\.[0-2]){2}") {
            let admits = |sign: &&str| VersionRange::parse(&format!("{sign}{bound}")).unwrap().highest([&*version], |v| v).is_some();
            prop_assert_eq!(["<", "=", ">"].into_iter().filter(admits).count(), 1);
        }
    }
}

//! Many sites' troubles, told in a few lines.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::rollout::Cause;

const MAX_MESSAGE_BYTES: usize = 500;

/// What is left of a message without what differs from site to site.
pub fn gist(site: &str, message: &str) -> String {
    let is_word = |c: char| c.is_ascii_alphanumeric() || "-./:".contains(c);
    let word = |piece: &str| {
        let word = piece.trim_end_matches(|c: char| !is_word(c));
        let is_object = word.starts_with(char::is_uppercase) && word.contains('/');
        let is_time = word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('T');
        match word.split_once('/') {
            Some((kind, _)) if is_object => kind.into(),
            _ if is_time || word.trim_end_matches([':', '.']) == site => String::new(),
            _ => piece.to_owned(),
        }
    };
    message.split_inclusive(|c: char| !is_word(c)).map(word).collect()
}

/// The commonest causes first, each in the words of its first site.
pub fn group_causes<'a, M: AsRef<str>>(
    troubles: impl IntoIterator<Item = (&'a str, M)>,
    most_causes: usize,
    most_sites: usize,
) -> Vec<Cause> {
    let (mut causes, mut by_gist) = (Vec::<Cause>::new(), BTreeMap::new());
    for (site, message) in troubles {
        let message = message.as_ref();
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        // Neighbours mostly say the very same, which is cheaper to see.
        let at = causes.iter().take(8).position(|cause| cause.message == message);
        let at = at.unwrap_or_else(|| *by_gist.entry(gist(site, message)).or_insert(causes.len()));
        if at == causes.len() {
            causes.push(Cause { message: message.into(), count: 0, sites: Vec::new() });
        }
        let Cause { count, sites, .. } = &mut causes[at];
        *count += 1;
        if sites.len() < most_sites && sites.last().is_none_or(|last| last != site) {
            sites.push(site.into());
        }
    }
    causes.sort_by_key(|cause| Reverse(cause.count));
    causes.truncate(most_causes);
    causes
}

/// `a, b and 3 more`.
pub fn some_of(names: &[impl AsRef<str>], count: usize) -> String {
    let shown: Vec<_> = names.iter().take(5).map(AsRef::as_ref).collect();
    match count.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", some_of(&self.sites, self.count as usize), self.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn causes_that_differ_only_by_place_are_one() {
        let pull = |site: &str, pod: &str, image: &str| {
            format!(
                "HelmRelease/default/{site}-web-1: Pod/web/{pod}: cannot pull the image {image}"
            )
        };
        let troubles = [
            ("d", "no tunnel; nothing is known since 2026-01-01T10:00:00Z".into()),
            ("a", pull("a", "web-x1", "r.test/web:2")),
            ("b", pull("b", "web-y2", "r.test/web:2")),
            ("c", pull("c", "web-z3", "r.test/web:3")),
            ("e", "no tunnel; nothing is known since 2026-01-02T11:00:00Z".into()),
            ("f", pull("f", "web-q4", "r.test/web:2")),
        ];
        let causes = group_causes(troubles, 2, 2);
        assert_eq!(
            causes[0].to_string(),
            format!("a, b and 1 more: {}", pull("a", "web-x1", "r.test/web:2"))
        );
        assert_eq!((causes.len(), &causes[1].sites[..]), (2, &["d".to_owned(), "e".into()][..]));
    }
}

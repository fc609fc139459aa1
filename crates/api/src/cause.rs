//! Why an object is not ready, and how many sites have the same cause.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_MESSAGE_BYTES: usize = 500;
const AFFECTS: &str = "; affects ";

/// Why an object is not ready.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    /// The root cause.
    pub message: String,
    /// The object that has the root cause, as Kind/namespace/name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub object: String,
    /// The objects that it affects, from the nearest to the one that was delivered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chain: Vec<String>,
    /// A command to run next.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
    /// Equal for equal causes, whatever the site and the pod.
    pub key: String,
}

impl Cause {
    pub fn new(message: &str, object: impl ToString, chain: Vec<String>) -> Self {
        let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
        Self { message, object: object.to_string(), chain, ..Self::default() }.at_site("")
    }

    /// Leaves the name of its site out of its key.
    pub fn at_site(self, site: &str) -> Self {
        Self { key: crate::fingerprint(&normalize_message(site, &self.message).into()), ..self }
    }

    /// The cause that `text` starts with, as `Display` wrote it, and the rest of the text. A
    /// condition of Flux has room only for text, and the pods are gone after a rollback.
    pub fn parse(text: &str) -> Option<(Self, &str)> {
        text.match_indices(" (").find_map(|(start, _)| {
            let (objects, rest) = text[start + 2..].split_once(')')?;
            let mut objects = objects.split(AFFECTS).map(String::from);
            let object = objects.next().filter(|object| is_object_name(object))?;
            let cause = Self::new(&text[..start], object, objects.collect());
            cause.chain.iter().all(|name| is_object_name(name)).then_some((cause, rest))
        })
    }

    /// Like `parse`, but any other message is a cause too.
    pub fn from_message(text: &str) -> Self {
        Self::parse(text).map_or_else(|| Self::new(text, "", Vec::new()), |(cause, _)| cause)
    }
}

/// One line: the root cause, its object, and the delivered object that it affects.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { message, object, .. } = self;
        match self.chain.last() {
            _ if object.is_empty() => f.write_str(message),
            Some(affected) => write!(f, "{message} ({object}{AFFECTS}{affected})"),
            None => write!(f, "{message} ({object})"),
        }
    }
}

/// Adds what was being done to a message. A root cause stays at its start.
pub fn with_context(message: &str, context: impl fmt::Display) -> String {
    match Cause::parse(message) {
        Some(_) => format!("{message}; {context}"),
        None => format!("{context}: {message}"),
    }
}

/// A `farside` command for an object of `namespace`, which works whatever the reader's context.
pub fn command_in(namespace: &str, arguments: impl fmt::Display) -> String {
    format!("farside {arguments} -n {namespace}")
}

fn is_object_name(word: &str) -> bool {
    word.starts_with(char::is_uppercase) && word.contains('/') && !word.contains(' ')
}

/// What is left of a message without what differs from site to site.
pub fn normalize_message(site: &str, message: &str) -> String {
    let is_word = |c: char| c.is_ascii_alphanumeric() || "-./:".contains(c);
    let word = |piece: &str| {
        let word = piece.trim_end_matches(|c: char| !is_word(c));

        let is_time = word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('T');
        match word.split_once('/') {
            Some((kind, _)) if is_object_name(word) => kind.into(),
            _ if is_time || word.trim_end_matches([':', '.']) == site => String::new(),
            _ => piece.to_owned(),
        }
    };
    message.split_inclusive(|c: char| !is_word(c)).map(word).collect()
}

/// A cause that several sites share.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CauseGroup {
    /// The root cause and its object, as the first site has them.
    pub message: String,
    /// Equal for equal causes, whatever the site and the pod.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// How many sites have it.
    pub count: u32,
    /// The first of them.
    pub sites: Vec<String>,
}

/// Groups the messages of sites by the key of their cause, the commonest first.
pub fn group_causes<'a, M: AsRef<str>>(
    messages: impl IntoIterator<Item = (&'a str, M)>,
    max_causes: usize,
    max_sites: usize,
) -> Vec<CauseGroup> {
    let mut causes = Vec::<CauseGroup>::new();
    let mut index_by_text = BTreeMap::new();
    for (site, message) in messages {
        let message = message.as_ref();
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        // Most sites have the very same message, which is cheaper to see.
        let index = causes.iter().take(8).position(|cause| cause.message == message);
        let index = index.unwrap_or_else(|| {
            let parsed = Cause::parse(message).map(|(cause, _)| cause);
            let text =
                normalize_message(site, parsed.as_ref().map_or(message, |cause| &cause.message));
            *index_by_text.entry(text).or_insert_with(|| {
                let key = Cause::from_message(message).at_site(site).key;
                let message = parsed.map_or(message.into(), |cause| cause.to_string());
                causes.push(CauseGroup { message, key, count: 0, sites: Vec::new() });
                causes.len() - 1
            })
        });
        let CauseGroup { count, sites, .. } = &mut causes[index];
        *count += 1;
        if sites.len() < max_sites && sites.last().is_none_or(|last| last != site) {
            sites.push(site.into());
        }
    }
    causes.sort_by_key(|cause| Reverse(cause.count));
    causes.truncate(max_causes);
    causes
}

/// `a, b and 3 more`.
pub fn abbreviated_list(names: &[impl AsRef<str>], count: usize) -> String {
    let shown: Vec<_> = names.iter().take(5).map(AsRef::as_ref).collect();
    match count.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

impl CauseGroup {
    pub fn site_list(&self) -> String {
        abbreviated_list(&self.sites, self.count as usize)
    }

    /// The cause in a message about its sites, such as "a canary failed".
    pub fn after(&self, summary: &str) -> String {
        match Cause::parse(&self.message) {
            Some(_) => format!("{}; at {}; {summary}", self.message, self.site_list()),
            None => format!("{summary}; {self}"),
        }
    }
}

impl fmt::Display for CauseGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.site_list(), self.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_cause_is_read_back_from_its_line(
            message in r"[a-z]{1,9}( \([a-zA-Z 0-9]{0,9}\))?( [a-z:/;]{1,9}){0,4}",
            chain in proptest::collection::vec("HelmRelease/a/[a-z]{1,3}", 0..2),
            rest in "(; [ -~]{0,20})?",
        ) {
            let cause = Cause::new(&message, "Pod/a/web-x1", chain);
            let text = format!("{cause}{rest}");
            proptest::prop_assert_eq!(Cause::parse(&text), Some((cause, rest.as_str())));
        }
    }

    #[test]
    fn a_key_outlasts_the_pod_and_the_site_but_not_the_cause() {
        let key = |message, pod, site| Cause::new(message, pod, Vec::new()).at_site(site).key;
        let first = key("no route from a to r.test", "Pod/web/x1", "a");
        assert_eq!(first, key("no route from b to r.test", "Pod/web/y2", "b"));
        assert_ne!(first, key("no route from a to s.test", "Pod/web/x1", "a"));
    }

    #[test]
    fn context_goes_after_a_root_cause_and_does_not_split_its_group() {
        let line = |pod| Cause::new("it crashes", pod, vec!["HelmRelease/a/b".into()]).to_string();
        let rolled_back = with_context(&line("Pod/web/x1"), "1.0 is back");
        assert_eq!(rolled_back, "it crashes (Pod/web/x1; affects HelmRelease/a/b); 1.0 is back");
        assert_eq!(with_context("no such chart", "installing"), "installing: no such chart");
        let [group] = &group_causes([("a", &rolled_back), ("b", &line("Pod/web/y2"))], 9, 9)[..]
        else {
            panic!()
        };
        assert_eq!(group.key, Cause::from_message(&rolled_back).key);
        assert_eq!(group.after("2 failed"), format!("{}; at a, b; 2 failed", line("Pod/web/x1")));
    }

    #[test]
    fn causes_that_differ_only_by_place_are_one() {
        let pull = |site: &str, pod: &str, image: &str| {
            format!(
                "HelmRelease/default/{site}-web-1: Pod/web/{pod}: cannot pull the image {image}"
            )
        };
        let messages = [
            ("d", "no tunnel; nothing is known since 2026-01-01T10:00:00Z".into()),
            ("a", pull("a", "web-x1", "r.test/web:2")),
            ("b", pull("b", "web-y2", "r.test/web:2")),
            ("c", pull("c", "web-z3", "r.test/web:3")),
            ("e", "no tunnel; nothing is known since 2026-01-02T11:00:00Z".into()),
            ("f", pull("f", "web-q4", "r.test/web:2")),
        ];
        let causes = group_causes(messages, 2, 2);
        let first = pull("a", "web-x1", "r.test/web:2");
        assert_eq!(causes[0].to_string(), format!("a, b and 1 more: {first}"));
        assert_eq!((causes.len(), &causes[1].sites[..]), (2, &["d".to_owned(), "e".into()][..]));
    }
}

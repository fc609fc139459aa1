//! Regular expressions in Go's syntax, and the parts of an event that they select.

use std::cell::RefCell;
use std::iter::Peekable;
use std::str::Chars;

use farside_api::{Result, permanent};
use foldhash::HashMap;
use regex::Regex;

use crate::config::ConfigKeys;
use crate::event::{Event, EventValue};

const MAX_KNOWN_NAMES: usize = 10_000;
const MAX_KNOWN_NAME_BYTES: usize = 512;

/// Go's classes are ASCII, and the `regex` crate's are Unicode.
fn ascii_class(letter: char) -> Option<&'static str> {
    Some(match letter {
        'd' => "[0-9]",
        'D' => "[^0-9]",
        'w' => "[0-9A-Za-z_]",
        'W' => "[^0-9A-Za-z_]",
        's' => r"[\t\n\f\r ]",
        'S' => r"[^\t\n\f\r ]",
        _ => return None,
    })
}

/// Rewrites a pattern of Go's for the `regex` crate.
struct Translator<'a> {
    rest: Peekable<Chars<'a>>,
    output: String,
}

impl Translator<'_> {
    fn literal(&mut self, c: char) {
        self.output += &regex::escape(c.encode_utf8(&mut [0; 4]));
    }

    /// Copies up to and with `end`.
    fn copy_through(&mut self, end: char) {
        for c in self.rest.by_ref() {
            self.output.push(c);
            if c == end {
                break;
            }
        }
    }

    /// After a backslash. Tells whether it stood for a class.
    fn escape(&mut self) -> bool {
        let Some(c) = self.rest.next() else {
            self.output.push('\\');
            return false;
        };
        if let Some(class) = ascii_class(c) {
            self.output += class;
            return true;
        }
        match c {
            'b' | 'B' => self.output += &format!(r"(?-u:\{c})"),
            'Q' => {
                while let Some(c) = self.rest.next() {
                    if c == '\\' && self.rest.next_if_eq(&'E').is_some() {
                        break;
                    }
                    self.literal(c);
                }
            }
            '0'..='7' if c == '0' || self.rest.peek().is_some_and(|next| next.is_digit(8)) => {
                let more = std::iter::from_fn(|| self.rest.next_if(|next| next.is_digit(8)));
                let digits = std::iter::once(c).chain(more.take(2)).filter_map(|c| c.to_digit(8));
                let code = digits.fold(0, |code, digit| code * 8 + digit);
                self.output += &format!(r"\x{{{code:x}}}");
            }
            'p' | 'P' | 'x' if self.rest.peek() == Some(&'{') => {
                self.output.extend(['\\', c]);
                self.copy_through('}');
            }
            _ if c.is_ascii_punctuation() => self.literal(c),
            _ => self.output.extend(['\\', c]),
        }
        matches!(c, 'p' | 'P')
    }

    /// After its `[`. Go has no classes within classes, and no operators on them.
    fn class(&mut self) {
        self.output.push('[');
        self.output.extend(self.rest.next_if_eq(&'^'));
        let mut is_first = true;
        let mut can_start_range = false;
        let mut ends_range = false;
        while let Some(c) = self.rest.next() {
            let mut is_class = false;
            match c {
                ']' if !is_first => return self.output.push(']'),
                '-' if can_start_range && self.rest.peek() != Some(&']') => {
                    self.output.push('-');
                    can_start_range = false;
                    ends_range = true;
                    continue;
                }
                '\\' => is_class = self.escape(),
                '[' if self.rest.peek() == Some(&':') => {
                    self.output.push('[');
                    self.copy_through(']');
                    is_class = true;
                }
                _ => self.literal(c),
            }
            can_start_range = !std::mem::take(&mut ends_range) && !is_class;
            is_first = false;
        }
    }

    /// After a `{`, which is a plain character unless a count follows.
    fn brace(&mut self) {
        let inside: String = self.rest.clone().take(12).take_while(|c| *c != '}').collect();
        let (least, most) = inside.split_once(',').unwrap_or((&inside, ""));
        let is_count = !least.is_empty()
            && [least, most].concat().bytes().all(|byte| byte.is_ascii_digit())
            && self.rest.clone().nth(inside.len()) == Some('}');
        if !is_count {
            return self.literal('{');
        }
        self.output.push('{');
        self.copy_through('}');
    }
}

pub(crate) fn pattern(text: &str) -> Result<Regex> {
    let mut translator = Translator { rest: text.chars().peekable(), output: String::new() };
    while let Some(c) = translator.rest.next() {
        match c {
            '\\' => _ = translator.escape(),
            '[' => translator.class(),
            '{' => translator.brace(),
            _ => translator.output.push(c),
        }
    }
    Regex::new(&translator.output).map_err(|_| permanent!("{text:?} is not a regular expression"))
}

/// The patterns under one key. A text is selected if any of them matches it.
#[derive(Default)]
pub(crate) struct Patterns {
    all: Vec<Regex>,
    /// Names recur, and looking one up costs less than matching it.
    known_names: RefCell<HashMap<Box<str>, bool>>,
}

impl Patterns {
    pub fn read(keys: &mut ConfigKeys, key: &str) -> Result<Self> {
        let texts: Vec<String> = keys.take(key)?;
        let all = texts.iter().map(|text| pattern(text).map_err(|error| error.context(key)));
        Ok(Self { all: all.collect::<Result<_>>()?, ..Self::default() })
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.all.iter().any(|pattern| pattern.is_match(text))
    }

    pub fn matches_name(&self, name: &str) -> bool {
        if self.all.is_empty() || name.len() > MAX_KNOWN_NAME_BYTES {
            return self.is_match(name);
        }
        let mut known = self.known_names.borrow_mut();
        known.get(name).copied().unwrap_or_else(|| {
            if known.len() >= MAX_KNOWN_NAMES {
                known.clear();
            }
            *known.entry(name.into()).or_insert(self.is_match(name))
        })
    }
}

/// Patterns for each part of an event.
#[derive(Default)]
pub(super) struct Selector {
    value_names: Patterns,
    values: Patterns,
    tag_names: Patterns,
    tags: Patterns,
}

impl Selector {
    pub fn read(keys: &mut ConfigKeys) -> Result<Self> {
        let tag_names = Patterns::read(keys, "tag-names")?;
        Ok(Self { tag_names, tags: Patterns::read(keys, "tags")?, ..Self::read_for_values(keys)? })
    }

    pub fn read_for_values(keys: &mut ConfigKeys) -> Result<Self> {
        let value_names = Patterns::read(keys, "value-names")?;
        Ok(Self { value_names, values: Patterns::read(keys, "values")?, ..Self::default() })
    }

    /// Whether it looks at more of a value than its name.
    pub fn reads_values(&self) -> bool {
        !self.values.all.is_empty()
    }

    pub fn may_select_values(&self) -> bool {
        self.reads_values() || !self.value_names.all.is_empty()
    }

    pub fn selects_value(&self, name: &str, value: &EventValue) -> bool {
        self.value_names.matches_name(name)
            || value.text().is_some_and(|text| self.values.is_match(text))
    }

    pub fn selects_tag(&self, name: &str, value: &str) -> bool {
        self.tag_names.is_match(name) || self.tags.is_match(value)
    }

    pub fn selects_any_tag(&self, event: &Event) -> bool {
        event.tags.iter().any(|(name, value)| self.selects_tag(name, value))
    }

    pub fn selects(&self, event: &Event) -> bool {
        event.values.iter().any(|(name, value)| self.selects_value(name, value))
            || self.selects_any_tag(event)
    }

    /// Each pattern, with each text that it is for.
    pub fn pairs<'a>(&'a self, event: &'a Event) -> impl Iterator<Item = (&'a Regex, &'a str)> {
        let each = |patterns: &'a Patterns, text: Option<&'a str>| {
            patterns.all.iter().filter_map(move |pattern| Some((pattern, text?)))
        };
        let values = event.values.iter().flat_map(move |(name, value)| {
            each(&self.value_names, Some(name)).chain(each(&self.values, value.text()))
        });
        values.chain(event.tags.iter().flat_map(move |(name, value)| {
            each(&self.tag_names, Some(name)).chain(each(&self.tags, Some(value)))
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_pattern_matches_what_it_does_in_go() {
        for (text, input, found) in [
            (r"[\w-.]+", "a-b.c/d", Some("a-b.c")),
            (r"[a-c-e]+", "da-e", Some("a-e")),
            (r"[[a]+", "x[a", Some("[a")),
            (r"[]a-]+", "x]-a", Some("]-a")),
            (r"[^\d&&~~]+", "1&ab~", Some("ab")),
            (r"[[:digit:]-]+", "a1-2", Some("1-2")),
            (r"\d", "٣", None),
            (r"\w+\b", "abé", Some("ab")),
            (r"\Qa.b*\E+", "a.b**", Some("a.b**")),
            (r"{name}", "a{name}", Some("{name}")),
            (r"a{,2}", "a{,2}", Some("a{,2}")),
            (r"a{2,}b{1}", "aaab", Some("aaab")),
            (r"\<a\>\/\_", "<a>/_", Some("<a>/_")),
            (r"\101\x{42}\p{Greek}", "ABλ", Some("ABλ")),
            (r"(?i)(?P<a>x)(?<b>y)", "XY", Some("XY")),
        ] {
            assert_eq!(
                pattern(text).unwrap().find(input).map(|found| found.as_str()),
                found,
                "{text}"
            );
        }
        for text in ["(", "[a", r"a\", r"(a)\1", "[z-a]", "(?=a)"] {
            assert!(pattern(text).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn quoted_text_matches_itself(text in r"[ -\[\]-~é]{0,12}") {
            let quoted = pattern(&format!(r"^\Q{text}\E$")).unwrap();
            prop_assert!(quoted.is_match(&text));
        }
    }
}

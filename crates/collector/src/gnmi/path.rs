//! Paths as text, such as `openconfig:/interfaces/interface[name=eth1/1]/state`.

use std::fmt;
use std::str::FromStr;

use farside_api::{Error, Result, permanent};

use super::{Path, PathElem};

/// The text up to the first of `ends` that no backslash escapes, and the rest from there.
fn split_unescaped<'a>(text: &'a str, ends: &[char]) -> (&'a str, &'a str) {
    let is_end = |(index, c): &(usize, char)| {
        ends.contains(c) && (*c == '/' || !text[..*index].ends_with('\\'))
    };
    text.split_at(text.char_indices().find(is_end).map_or(text.len(), |(index, _)| index))
}

fn elements(mut rest: &str) -> Option<Vec<PathElem>> {
    let mut all = Vec::new();
    let unescape = |text: &str| text.replace("\\]", "]").replace("\\[", "[");
    loop {
        rest = rest.trim_start_matches('/');
        if rest.is_empty() {
            return Some(all);
        }
        let name;
        (name, rest) = split_unescaped(rest, &['/', '[', ']']);
        let mut element = PathElem { name: name.into(), ..PathElem::default() };
        while let Some(inside) = rest.strip_prefix('[') {
            let (pair, after) = split_unescaped(inside, &['[', ']']);
            let (key, value) =
                pair.split_once('=').filter(|(key, value)| !key.is_empty() && !value.is_empty())?;
            element.key.insert(unescape(key), unescape(value));
            rest = after.strip_prefix(']')?;
        }
        if name.is_empty() || !(rest.is_empty() || rest.starts_with('/')) {
            return None;
        }
        all.push(element);
    }
}

impl FromStr for Path {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let has_origin = |(origin, rest): &(&str, &str)| {
            !origin.contains(['/', '[']) && (rest.is_empty() || rest.starts_with('/'))
        };
        let (origin, rest) = text.split_once(':').filter(has_origin).unwrap_or(("", text));
        let elem = elements(rest).ok_or_else(|| {
            permanent!("{text:?} is not a path; write it like /interfaces/interface[name=eth0]")
        })?;
        Ok(Self { origin: origin.into(), elem, target: String::new() })
    }
}

impl PathElem {
    /// With `*` for any name or value. A name's module does not count.
    pub(crate) fn selects(&self, actual: &Self) -> bool {
        let has_key =
            |(key, value): (&String, &String)| value == "*" || actual.key.get(key) == Some(value);
        (self.name == "*" || self.name.rsplit(':').next() == actual.name.rsplit(':').next())
            && self.key.iter().all(has_key)
    }
}

/// As gnmic prints it, with no slash in front and nothing escaped.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.origin.is_empty() {
            write!(f, "{}:/", self.origin)?;
        }
        for (index, PathElem { name, key }) in self.elem.iter().enumerate() {
            write!(f, "{}{name}", if index == 0 { "" } else { "/" })?;
            key.iter().try_for_each(|(key, value)| write!(f, "[{key}={value}]"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_paths() {
        let samples = ["oc:/interfaces/interface[name=eth1/1][unit=*]/state", r"a[k=\]\[]/.../b:c"];
        farside_testkit::fuzz(5000, &samples, |input| {
            let path = String::from_utf8_lossy(input).parse::<Path>();
            match path {
                Ok(path) => format!("{:?}{}", path.to_string(), "e".repeat(path.elem.len().min(9))),
                Err(error) => error.to_string(),
            }
        });
    }
    use proptest::prelude::*;

    #[test]
    fn reads_origins_keys_and_escapes() {
        for (text, expected) in [
            ("", Some(("", 0))),
            ("oc:", Some(("oc:/", 0))),
            ("oc:/a//b/", Some(("oc:/a/b", 2))),
            ("module:a/b", Some(("module:a/b", 2))),
            ("/a[z=e1/1][b=x=y]/c", Some(("a[b=x=y][z=e1/1]/c", 2))),
            (r"a[k=\[1\]]", Some(("a[k=[1]]", 1))),
            ("a[k=::/0]", Some(("a[k=::/0]", 1))),
            ("/a[k]", None),
            ("/a[k=v", None),
            ("/a]", None),
            ("/[k=v]", None),
            ("/a[k=v]b", None),
        ] {
            let read = text.parse::<Path>().ok().map(|path| (path.to_string(), path.elem.len()));
            let read = read.as_ref().map(|(printed, count)| (printed.as_str(), *count));
            assert_eq!(read, expected, "{text}");
        }
    }

    proptest! {
        #[test]
        fn what_is_read_is_printed_and_read_the_same(text in r"(o:)?/[ab/=é\[\]]{0,14}") {
            if let Ok(path) = text.parse::<Path>() {
                prop_assert_eq!(path.to_string().parse(), Ok(path));
            }
        }
    }
}

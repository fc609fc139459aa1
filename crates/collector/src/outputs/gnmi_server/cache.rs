//! The last value of each leaf of each target.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::event::EventMeta;
use crate::gnmi::{Notification, Path, PathElem, TypedValue, Update};

/// An origin, and a path with the prefix in front.
type Key = (String, Vec<PathElem>);

struct Leaf {
    timestamp: i64,
    value: Option<TypedValue>,
    /// Once the subscription is removed, the leaf goes too.
    subscription: Weak<EventMeta>,
}

/// By target.
#[derive(Default)]
pub(super) struct Cache(BTreeMap<String, BTreeMap<Key, Leaf>>);

pub(super) fn join(prefix: Option<&Path>, path: Option<&Path>) -> Path {
    let mut joined = prefix.cloned().unwrap_or_default();
    if let Some(path) = path {
        joined.elem.extend(path.elem.iter().cloned());
        if joined.origin.is_empty() {
            joined.origin.clone_from(&path.origin);
        }
    }
    joined
}

/// Whether `actual` is at or below `wanted`, which may have the wildcards `*` and `...`.
fn is_below(actual: &[PathElem], wanted: &[PathElem]) -> bool {
    let mut parts = wanted.split(|element| element.name == "...");
    let starts = |actual: &[PathElem], part: &[PathElem]| {
        actual.len() >= part.len()
            && part.iter().zip(actual).all(|(part, actual)| part.selects(actual))
    };
    let first = parts.next().unwrap_or_default();
    let skip_to = |rest: &[PathElem], part| (0..=rest.len()).find(|at| starts(&rest[*at..], part));
    starts(actual, first)
        && parts
            .try_fold(&actual[first.len()..], |rest, part| {
                Some(&rest[skip_to(rest, part)? + part.len()..])
            })
            .is_some()
}

/// What a client asks for.
pub(super) struct Query {
    /// Empty, or `*`, for all.
    pub target: String,
    pub paths: Vec<Path>,
}

impl Query {
    fn has_target(&self, target: &str) -> bool {
        ["", "*", target].contains(&self.target.as_str())
    }

    fn any_path(&self, origin: &str, test: impl Fn(&[PathElem]) -> bool) -> bool {
        let has_origin = |path: &&Path| path.origin.is_empty() || path.origin == origin;
        self.paths.iter().filter(has_origin).any(|path| test(&path.elem))
    }

    /// The part of `notification` that it asks for, if there is any.
    pub fn filter(&self, notification: &Notification) -> Option<Notification> {
        let prefix =
            notification.prefix.as_ref().filter(|prefix| self.has_target(&prefix.target))?;
        let mut part = notification.clone();
        part.update.retain(|update| {
            let path = join(Some(prefix), update.path.as_ref());
            self.any_path(&path.origin, |wanted| is_below(&path.elem, wanted))
        });
        // A delete of a parent removes what is asked for too.
        part.delete.retain(|path| {
            let Path { origin, elem, .. } = join(Some(prefix), Some(path));
            self.any_path(&origin, |wanted| {
                is_below(&elem, wanted) || is_below(&elem, &wanted[..wanted.len().min(elem.len())])
            })
        });
        (!part.update.is_empty() || !part.delete.is_empty()).then_some(part)
    }
}

impl Cache {
    pub fn add(&mut self, notification: &Notification, meta: &Arc<EventMeta>) {
        let prefix = notification.prefix.as_ref();
        let leaves = self.0.entry(prefix.map(|prefix| prefix.target.clone()).unwrap_or_default());
        let leaves = leaves.or_default();
        let key = |path| {
            let Path { origin, elem, .. } = join(prefix, path);
            (origin, elem)
        };
        for deleted in notification.delete.iter().map(|path| key(Some(path))) {
            let keys = leaves.range(&deleted..).map(|(key, _)| key);
            let below = keys.take_while(|key| key.0 == deleted.0 && is_below(&key.1, &deleted.1));
            Vec::from_iter(below.cloned()).iter().for_each(|key| drop(leaves.remove(key)));
        }
        for Update { path, val } in &notification.update {
            let subscription = Arc::downgrade(meta);
            let leaf = Leaf { timestamp: notification.timestamp, value: val.clone(), subscription };
            leaves.insert(key(path.as_ref()), leaf);
        }
    }

    pub fn forget_removed_subscriptions(&mut self) {
        self.0.retain(|_, leaves| {
            leaves.retain(|_, leaf| leaf.subscription.strong_count() > 0);
            !leaves.is_empty()
        });
    }

    /// Those that it has, and that `query` asks for.
    pub fn targets(&self, query: &Query) -> Vec<String> {
        self.0.keys().filter(|target| query.has_target(target)).cloned().collect()
    }

    /// One for each leaf.
    pub fn read(&self, target: &str, query: &Query) -> Vec<Notification> {
        let leaves = self.0.get(target).into_iter().flatten();
        let leaves = leaves.filter(|((origin, elem), leaf)| {
            leaf.subscription.strong_count() > 0
                && query.any_path(origin, |wanted| is_below(elem, wanted))
        });
        let notification = |((origin, elem), leaf): (&Key, &Leaf)| Notification {
            timestamp: leaf.timestamp,
            prefix: Some(Path { origin: origin.clone(), target: target.into(), elem: Vec::new() }),
            update: vec![Update {
                path: Some(Path { elem: elem.clone(), ..Path::default() }),
                val: leaf.value.clone(),
            }],
            ..Notification::default()
        };
        leaves.map(notification).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_finds_the_leaves_below_its_path_until_they_are_deleted() {
        let meta = Arc::<EventMeta>::default();
        let prefix = Some(Path { target: "r1".into(), ..Path::default() });
        let update = ["/a[k=1]/b/x", "/a[k=2]/b/x", "/a[k=2]/c", "/ab"];
        let update = update.map(|path| Update { path: path.parse().ok(), val: None }).into();
        let mut cache = Cache::default();
        cache.add(&Notification { prefix: prefix.clone(), update, ..Default::default() }, &meta);
        let count = |cache: &Cache, path: &str| {
            cache
                .read("r1", &Query { target: String::new(), paths: vec![path.parse().unwrap()] })
                .len()
        };
        for (path, expected) in [
            ("/", 4),
            ("/a", 3),
            ("/m:a[k=2]", 2),
            ("/a[k=*]/b", 2),
            ("/*/c", 1),
            ("/.../x", 2),
            ("/a/.../b/.../x", 2),
            ("/a/b/x/y", 0),
            ("other:/a", 0),
        ] {
            assert_eq!(count(&cache, path), expected, "{path}");
        }
        for (path, left) in [("/a[k=2]/b", 3), ("/a", 1)] {
            let delete = vec![path.parse().unwrap()];
            cache
                .add(&Notification { prefix: prefix.clone(), delete, ..Default::default() }, &meta);
            assert_eq!(count(&cache, "/"), left, "{path}");
        }
        drop(meta);
        assert_eq!(count(&cache, "/"), 0);
    }
}

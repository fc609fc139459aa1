//! The Releases, decoded and hashed once for all the sites that run them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use farside_api::release::ReleaseSpec;
use farside_api::{Object, sha256_hex};
use parking_lot::Mutex;

/// By name. One that does not decode is left out.
type Specs = Arc<[(String, ReleaseSpec)]>;

#[derive(Default)]
pub struct ReleaseCache {
    decoded: Mutex<(Vec<Arc<Object>>, Specs)>,
    /// By name.
    hashes: Mutex<HashMap<String, (Weak<Object>, String)>>,
}

impl ReleaseCache {
    /// `all` is from a watch, which replaces an object when it changes.
    pub(crate) fn decode(&self, all: Vec<Arc<Object>>) -> Specs {
        let mut last = self.decoded.lock();
        if !last.0.iter().map(Arc::as_ptr).eq(all.iter().map(Arc::as_ptr)) {
            let decode =
                |release: &Arc<Object>| Some((release.name().to_owned(), release.spec().ok()?));
            let specs = all.iter().filter_map(decode).collect();
            *last = (all, specs);
        }
        last.1.clone()
    }

    /// The hash of its spec.
    pub(crate) fn hash(&self, release: &Arc<Object>) -> String {
        let mut hashes = self.hashes.lock();
        let current = Arc::downgrade(release);
        if let Some((_, hash)) =
            hashes.get(release.name()).filter(|(last, _)| last.ptr_eq(&current))
        {
            return hash.clone();
        }
        hashes.retain(|_, (other, _)| other.strong_count() > 0);
        let hash = sha256_hex(release.body["spec"].to_string().as_bytes());
        hashes.insert(release.name().into(), (current, hash.clone()));
        hash
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_hash_follows_the_spec_and_not_the_name() {
        let release = |serial| {
            let body = json!({"metadata": {"name": "r"}, "spec": {"serial": serial}});
            Arc::new(Object::from_value(body).unwrap())
        };
        let releases = ReleaseCache::default();
        let first = release(1);
        let hash = releases.hash(&first);
        assert_eq!(releases.hash(&first), hash);
        assert_ne!(releases.hash(&release(2)), hash);
        assert_eq!(releases.hash(&release(1)), hash);
    }
}

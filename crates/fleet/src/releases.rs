//! The Releases, decoded once for all the sites that are upgrading.

use std::sync::Arc;

use farside_api::Object;
use farside_api::release::ReleaseSpec;
use parking_lot::Mutex;

/// By name. One that does not decode is left out.
type Specs = Arc<[(String, ReleaseSpec)]>;

#[derive(Default)]
pub struct Releases(Mutex<(Vec<Arc<Object>>, Specs)>);

impl Releases {
    /// `all` is from a watch, which replaces an object when it changes.
    pub(crate) fn decode(&self, all: Vec<Arc<Object>>) -> Specs {
        let mut last = self.0.lock();
        if !last.0.iter().map(Arc::as_ptr).eq(all.iter().map(Arc::as_ptr)) {
            let decode = |own: &Arc<Object>| Some((own.name().to_owned(), own.spec().ok()?));
            let specs = all.iter().filter_map(decode).collect();
            *last = (all, specs);
        }
        last.1.clone()
    }
}

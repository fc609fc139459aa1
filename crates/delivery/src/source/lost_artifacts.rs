//! Tells a source that a reader found its stored copy damaged or gone, so that it is fetched again
//! at once, and not an interval later.

use std::collections::HashMap;

use farside_api::Object;
use farside_cluster::{Observer, Signal};
use parking_lot::Mutex;

/// By the source's uid.
#[derive(Default)]
pub(crate) struct LostArtifacts(Mutex<HashMap<String, Signal>>);

impl LostArtifacts {
    pub fn subscribe(&self, observer: &Observer, source: &Object) {
        observer.subscribe(self.0.lock().entry(source.uid().into()).or_default());
    }

    pub fn report(&self, source: &Object) {
        self.0.lock().get(source.uid()).inspect(|signal| signal.notify());
    }

    pub fn forget(&self, source: &Object) {
        self.0.lock().remove(source.uid());
    }
}

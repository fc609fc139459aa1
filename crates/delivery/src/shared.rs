//! Values that several reconciles need at the same time, so that each is made and held once.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

/// A value is kept only while someone holds it or waits for it.
pub(crate) struct SharedValues<T>(Mutex<HashMap<String, Entry<T>>>);

struct Entry<T> {
    pending: Weak<OnceCell<Arc<T>>>,
    value: Weak<T>,
}

impl<T> Default for SharedValues<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> SharedValues<T> {
    /// `key` stands for all that the value is made from.
    pub async fn get_or_make<E>(
        &self,
        key: String,
        make: impl Future<Output = Result<T, E>>,
    ) -> Result<Arc<T>, E> {
        let pending = {
            let mut entries = self.0.lock();
            entries
                .retain(|_, entry| entry.pending.strong_count() + entry.value.strong_count() > 0);
            let entry = entries
                .entry(key.clone())
                .or_insert_with(|| Entry { pending: Weak::new(), value: Weak::new() });
            if let Some(value) = entry.value.upgrade() {
                return Ok(value);
            }
            let pending = entry.pending.upgrade().unwrap_or_default();
            entry.pending = Arc::downgrade(&pending);
            pending
        };
        let value = pending.get_or_try_init(|| async { make.await.map(Arc::new) }).await?.clone();
        if let Some(entry) = self.0.lock().get_mut(&key) {
            entry.value = Arc::downgrade(&value);
        }
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn a_value_is_made_once_for_all_who_wait_and_goes_with_its_last_holder() {
        let values = SharedValues::default();
        let made = Cell::new(0);
        let get = async |key: &str| {
            let make = async {
                tokio::task::yield_now().await;
                made.set(made.get() + 1);
                if key == "broken" { Err(()) } else { Ok(made.get()) }
            };
            values.get_or_make(key.into(), make).await
        };
        // Each lets go before the next one wakes.
        let brief = (0..100).map(async |_| *get("a").await.unwrap());
        assert_eq!(futures::future::join_all(brief).await, [1; 100]);

        let held = get("a").await.unwrap();
        assert_eq!((*held, *get("a").await.unwrap(), *get("b").await.unwrap()), (2, 2, 3));
        assert!(get("broken").await.is_err() && get("broken").await.is_err());
        assert_eq!(made.get(), 5);
    }
}

//! How far an Alert has got through the Events. It is kept in an annotation, so that a restart
//! neither loses an Event nor sends the last hour's again.

use std::fmt::{self, Display};

use farside_api::Object;
use jiff::Timestamp;

pub(super) const ANNOTATION: &str = "farside.dev/notified-until";

/// Versions give the order. Times tell what is new after a restore, which sets versions back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Cursor {
    pub version: u128,
    pub time: Timestamp,
}

impl Cursor {
    /// Nothing from before the Alert was created is sent.
    pub fn of_alert(alert: &Object) -> Self {
        let created =
            alert.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
        let stored = alert.annotation(ANNOTATION).and_then(|text| {
            let (time, version) = text.split_once(' ')?;
            Some(Self { version: version.parse().ok()?, time: time.parse().ok()? })
        });
        let time = created.checked_sub(jiff::SignedDuration::from_secs(1)).unwrap_or(created);
        stored.filter(|stored| stored.time >= time).unwrap_or(Self { version: u128::MAX, time })
    }

    pub fn is_before(self, event: Self) -> bool {
        event.version > self.version || event.time > self.time
    }

    pub fn advance(&mut self, event: Self) {
        *self = Self { version: event.version, time: event.time.max(self.time) };
    }
}

impl Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.time, self.version)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Events are stored in another order than they happen in.
        #[test]
        fn each_event_is_new_exactly_once(seconds in prop::collection::vec(10..14i64, 1..20)) {
            let at = |version, second| Cursor { version, time: Timestamp::from_second(second).unwrap() };
            let events = Vec::from_iter((1..).zip(seconds).map(|(version, second)| at(version, second)));
            let mut cursor = at(u128::MAX, 9);
            for (index, event) in events.iter().enumerate() {
                let new = Vec::from_iter(events.iter().filter(|event| cursor.is_before(**event)).copied());
                prop_assert_eq!(&new[..], &events[index..]);
                cursor.advance(*event);
            }
            prop_assert!(cursor.is_before(at(1, 14)), "after a restore");
        }
    }
}

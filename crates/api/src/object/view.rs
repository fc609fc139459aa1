//! Typed views of the few fields that a decision needs, for objects that anyone may have written.

use serde::{Deserialize, Deserializer};

/// Declares structs to read with [`Object::view`](crate::Object::view). Their fields are camelCase
/// in JSON. One that is missing or has the wrong type gets its default, and hides no other.
#[macro_export]
macro_rules! views {
    ($(
        $(#[$meta:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty),* $(,)?
        }
    )*) => {$(
        #[derive(Default, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $(#[$meta])*
        $vis struct $name {$(
            $(#[$field_meta])*
            #[serde(deserialize_with = "farside_api::or_default")]
            $field_vis $field: $type,
        )*}
    )*};
}

/// Only for reading a `Value`. A reader of text could not go on after the error.
pub fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(T::deserialize(deserializer).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use crate::{self as farside_api, Object};

    views! {
        struct Status { ready_replicas: i64, phase: Option<String>, reason: String }
    }

    #[test]
    fn a_field_of_the_wrong_type_hides_no_other() {
        let status = serde_json::json!({"status": {"readyReplicas": "3", "phase": "Running"}});
        let status: Status = Object::from_value(status).unwrap().status_view();
        assert_eq!((status.ready_replicas, status.phase.as_deref()), (0, Some("Running")));
        assert_eq!(status.reason, "");
    }
}

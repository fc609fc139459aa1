//! Typed views of a few fields, for code that reads every App on each reconcile.

use farside_api::{Object, views};
use serde::de::IgnoredAny;

views! {
    pub(crate) struct AppSpecView {
        pub site: Option<String>,
        pub target_namespace: Option<String>,
        pub release_name: Option<String>,
        pub state: Option<IgnoredAny>,
        pub attempt: u32,
        pub abort: bool,
        pub force: bool,
    }

    pub(crate) struct AppStatusView { pub needs: Vec<String>, pub pull_secret_namespaces: Vec<String> }
}

pub(crate) fn app_spec(app: &Object) -> AppSpecView {
    app.spec_view()
}

pub(crate) fn app_status(app: &Object) -> AppStatusView {
    app.status_view()
}

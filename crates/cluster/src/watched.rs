//! An object as a watch keeps it: without its `managedFields`.

use std::borrow::Cow;

use farside_api::Object;
use kube::core::{ApiResource, DynamicResourceScope, ObjectMeta};
use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct Watched(#[serde(deserialize_with = "Object::deserialize_lean")] pub Object);

impl kube::Resource for Watched {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        Object::kind(resource)
    }
    fn group(resource: &ApiResource) -> Cow<'_, str> {
        Object::group(resource)
    }
    fn version(resource: &ApiResource) -> Cow<'_, str> {
        <Object as kube::Resource>::version(resource)
    }
    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        Object::plural(resource)
    }
    fn meta(&self) -> &ObjectMeta {
        &self.0.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.0.metadata
    }
}

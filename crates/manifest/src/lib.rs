//! Reads what users hand us: YAML, JSON and archives, always within limits.

#[cfg(test)]
mod fuzz;
mod go_yaml;
mod helm_manifests;
mod input;
mod integers;
mod leaves;
mod order;
mod secrets;
mod set;
mod tree;
mod values;
mod version_range;
mod yaml;

pub use go_yaml::to_go_yaml;
pub use helm_manifests::parse_helm_manifests;
pub use input::{Document, InputError, objects_in, read_inputs};
pub use integers::{Integers, with_floats};
pub use leaves::{Leaf, leaves};
pub use order::dependency_order;
pub use secrets::Redactor;
pub use set::{SetError, SetMode, set_value, set_values};
pub use tree::{Tree, TreeError, clean_path};
pub use values::{merge_values, same_values};
pub use version_range::{VersionRange, VersionRangeError};
pub use yaml::{
    YamlError, parse_as, parse_document, parse_documents, parse_rendered, to_flow_yaml, to_yaml,
};

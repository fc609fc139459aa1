//! Reads what users hand us: YAML, JSON and archives, always within limits.

mod input;
mod set;
mod tree;
mod values;
mod yaml;

pub use input::{Document, InputError, objects_in, read_inputs};
pub use set::{SetError, SetMode, set_values};
pub use tree::{Tree, TreeError, clean_path};
pub use values::{merge_values, same_values};
pub use yaml::{YamlError, parse_document, parse_documents, parse_rendered, to_yaml};

//! Placeholders such as `${vlan:int=100}`, and their values at a Site.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Object, Result, permanent};

const FACTS: [&str; 7] = [
    "mode",
    "highAvailability",
    "release",
    "nodeCount",
    "controlNodeCount",
    "workerNodeCount",
    "nodeAddresses",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
enum ValueType {
    String,
    Int,
    Number,
    Bool,
    List,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Placeholder {
    pub name: String,
    /// If absent, a fact keeps its natural type, and everything else is a string.
    type_: Option<ValueType>,
    default: Option<Value>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Segment {
    Text(String),
    Placeholder(Placeholder),
}

impl ValueType {
    fn description(self) -> &'static str {
        match self {
            Self::String => "text",
            Self::Int => "a whole number",
            Self::Number => "a number",
            Self::Bool => "true or false",
            Self::List => "a list",
        }
    }

    fn convert(self, value: Value) -> Option<Value> {
        let text = to_text(value);
        Some(match self {
            Self::String => text.into(),
            Self::Int => text.trim().parse::<i64>().ok()?.into(),
            Self::Number => text.trim().parse::<serde_json::Number>().ok()?.into(),
            Self::Bool => text.trim().to_lowercase().parse::<bool>().ok()?.into(),
            Self::List => text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect(),
        })
    }
}

fn to_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Array(items) => items.into_iter().map(to_text).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SiteStatusView {
    release: Option<String>,
    nodes: Option<Vec<NodeView>>,
}

#[derive(Deserialize)]
struct NodeView {
    role: Option<String>,
    address: Option<String>,
    removed: Option<bool>,
}

fn site_fact(site: &Object, name: &str) -> Option<Value> {
    // Field by field, since a Site that is read from a file has passed no schema.
    let spec = &site.body["spec"];
    let mode = spec["mode"].as_str().unwrap_or("Managed");
    let status = || site.status::<SiteStatusView>().ok();
    let nodes = || {
        let mut nodes = status()?.nodes?;
        nodes.retain(|node| node.removed != Some(true) && node.role.is_some());
        // What is known of an attached cluster is its agent, and not its nodes.
        (!nodes.is_empty() && mode == "Managed").then_some(nodes.into_iter())
    };
    let count = |role| Some(nodes()?.filter(|node| node.role.as_deref() == Some(role)).count());
    Some(match name {
        "mode" => mode.into(),
        "highAvailability" => (spec["highAvailability"] == true).into(),
        "release" => status()?.release?.into(),
        "nodeCount" => nodes()?.count().into(),
        "controlNodeCount" => count("Control")?.into(),
        "workerNodeCount" => count("Worker")?.into(),
        _ => nodes()?.filter_map(|node| node.address).collect(),
    })
}

impl Placeholder {
    fn parse(body: &str) -> Result<Self> {
        let (head, default) = body.split_once('=').map_or((body, None), |(a, b)| (a, Some(b)));
        let (name, type_) = head.split_once(':').unwrap_or((head, ""));
        let invalid =
            |cause: &str| permanent!("${{{body}}}: {cause}; for the text itself, write $${{");
        let is_known = match name.split_once('.') {
            Some(("site", field)) => ["name", "namespace"].contains(&field),
            Some(("facts", fact)) => FACTS.contains(&fact),
            _ => true,
        };
        if !is_known {
            let facts = FACTS.join(", ");
            let cause = format!("there are site.name, site.namespace, and the facts {facts}");
            return Err(invalid(&cause));
        }
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/".contains(c);
        if name.is_empty() || !name.chars().all(is_allowed) {
            return Err(invalid("that is not a valid name"));
        }
        let parsed_type = type_.parse::<ValueType>().ok();
        if parsed_type.is_none() && !type_.is_empty() {
            return Err(invalid("the type must be string, int, number, bool or list"));
        }
        let default = default.map(|text| {
            let value = parsed_type.unwrap_or(ValueType::String).convert(text.into());
            value.ok_or_else(|| invalid("the default is not of that type"))
        });
        Ok(Self { name: name.into(), type_: parsed_type, default: default.transpose()? })
    }

    /// Its value at the site, before any default or conversion.
    pub fn lookup(&self, site: &Object) -> Option<Value> {
        match self.name.split_once('.') {
            Some(("site", "name")) => Some(json!(site.name())),
            Some(("site", _)) => Some(json!(site.namespace())),
            Some(("labels", key)) => site.label(key).map(Value::from),
            Some(("facts", name)) => site_fact(site, name),
            _ => site.body["spec"]["variables"].get(&self.name).cloned(),
        }
    }

    pub fn resolve(&self, found: Option<Value>) -> Result<Value> {
        let (source, name) = match self.name.split_once('.') {
            Some(("site", field)) => ("field", field),
            Some(("labels", key)) => ("label", key),
            Some(("facts", name)) => ("fact", name),
            _ => ("variable", self.name.as_str()),
        };
        match (found, self.type_) {
            (None, _) => {
                self.default.clone().ok_or_else(|| permanent!("it lacks the {source} {name}"))
            }
            (Some(value), None) => Ok(value),
            (Some(value), Some(type_)) => type_
                .convert(value)
                .ok_or_else(|| permanent!("its {source} {name} is not {}", type_.description())),
        }
    }
}

pub(super) fn parse_segments(mut text: &str) -> Result<Vec<Segment>> {
    let mut segments = Vec::new();
    while let Some((before, rest)) = text.split_once("${") {
        text = match before.strip_suffix('$') {
            Some(before) => {
                segments.push(Segment::Text(format!("{before}${{")));
                rest
            }
            None => {
                let unclosed =
                    || permanent!("a ${{ is never closed; for the text itself, write $${{");
                let (body, rest) = rest.split_once('}').ok_or_else(unclosed)?;
                segments.extend((!before.is_empty()).then(|| Segment::Text(before.into())));
                segments.push(Segment::Placeholder(Placeholder::parse(body)?));
                rest
            }
        };
    }
    segments.extend((!text.is_empty()).then(|| Segment::Text(text.into())));
    Ok(segments)
}

/// Gives a placeholder's value, before any default or conversion.
pub(super) type Lookup<'a> = &'a dyn Fn(&Placeholder) -> Option<Value>;

/// A placeholder that is the whole text keeps its type. Substituted values are not expanded again.
pub(super) fn substitute(text: &str, lookup: Lookup) -> Result<Value> {
    match &parse_segments(text)?[..] {
        [Segment::Placeholder(only)] => only.resolve(lookup(only)),
        all => {
            let part = |segment: &Segment| match segment {
                Segment::Text(text) => Ok(text.clone()),
                Segment::Placeholder(placeholder) => {
                    placeholder.resolve(lookup(placeholder)).map(to_text)
                }
            };
            all.iter().map(part).collect::<Result<String>>().map(Value::from)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn substitute(text: &str, site: &Object) -> Result<Value> {
        super::substitute(text, &|placeholder| placeholder.lookup(site))
    }

    fn site(variable: &str) -> Object {
        let nodes = json!([
            {"role": "Control", "address": "10.0.0.1"},
            {"role": "Worker", "address": "10.0.0.2"},
            {"role": "Worker", "address": "10.0.0.3", "removed": true},
        ]);
        Object::from_value(json!({
            "metadata": {"name": "oslo", "labels": {"example.com/region": "north"}},
            "spec": {"variables": {"v": variable}},
            "status": {"nodes": nodes},
        }))
        .unwrap()
    }

    #[test]
    fn placeholders_are_converted_to_their_type() {
        for (text, variable, expected) in [
            ("${v}", "007", Ok(json!("007"))),
            ("${v:int}", "007", Ok(json!(7))),
            ("vlan${v:int}", "007", Ok(json!("vlan7"))),
            ("${v:number}", "1.5", Ok(json!(1.5))),
            ("${v:bool}", "TRUE", Ok(json!(true))),
            ("${v:list}", "a, b,", Ok(json!(["a", "b"]))),
            ("${w:int=9}", "", Ok(json!(9))),
            ("${w=a=b:c}", "", Ok(json!("a=b:c"))),
            ("$${v} ${site.name}", "", Ok(json!("${v} oslo"))),
            ("${labels.example.com/region}", "", Ok(json!("north"))),
            ("${facts.nodeCount}", "", Ok(json!(2))),
            ("${facts.workerNodeCount:string}", "", Ok(json!("1"))),
            ("${facts.nodeAddresses}", "", Ok(json!(["10.0.0.1", "10.0.0.2"]))),
            ("${w}", "", Err("it lacks the variable w")),
            ("${labels.tier}", "", Err("it lacks the label tier")),
            ("${facts.release}", "", Err("it lacks the fact release")),
            ("${v:int}", "1.5", Err("its variable v is not a whole number")),
            ("${v:float}", "", Err("the type must be")),
            ("${v:int=x}", "", Err("the default is not")),
            ("${facts.cpus}", "", Err("there are site.name")),
            ("${v", "", Err("never closed")),
            ("${a b}", "", Err("not a valid name")),
        ] {
            match (substitute(text, &site(variable)), expected) {
                (Err(cause), Err(fragment)) => {
                    assert!(cause.message().contains(fragment), "{text}: {cause}")
                }
                (found, expected) => {
                    assert_eq!(found, expected.map_err(crate::Error::permanent), "{text}")
                }
            }
        }
    }

    proptest! {
        #[test]
        fn a_sites_text_stays_text(variable in "[${}:=a-z\"\n]{0,12}", text in "[${}:=v]{0,8}") {
            let site = site(&variable);
            prop_assert_eq!(substitute("<${v}>", &site), Ok(json!(format!("<{variable}>"))));
            prop_assert_eq!(substitute(&text.replace("${", "$${"), &site), Ok(json!(text)));
        }
    }
}

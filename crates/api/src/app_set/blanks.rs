//! Blanks such as `${vlan:int=100}`, and what a Site fills them with.

use serde_json::{Value, json};

use crate::Object;

const FACTS: [&str; 7] = [
    "mode",
    "highAvailability",
    "release",
    "nodeCount",
    "controlNodeCount",
    "workerNodeCount",
    "nodeAddresses",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Type {
    String,
    Int,
    Number,
    Bool,
    List,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Blank {
    name: String,
    /// With none, a fact keeps its own, and the rest is text.
    type_: Option<Type>,
    default: Option<Value>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Piece {
    Text(String),
    Blank(Blank),
}

impl Type {
    const ALL: [(&str, Self, &str); 5] = [
        ("string", Self::String, "text"),
        ("int", Self::Int, "a whole number"),
        ("number", Self::Number, "a number"),
        ("bool", Self::Bool, "true or false"),
        ("list", Self::List, "a list"),
    ];

    fn convert(self, value: Value) -> Option<Value> {
        let text = text_of(value);
        Some(match self {
            Self::String => text.into(),
            Self::Int => text.trim().parse::<i64>().ok()?.into(),
            Self::Number => text.trim().parse::<serde_json::Number>().ok()?.into(),
            Self::Bool => text.trim().to_lowercase().parse::<bool>().ok()?.into(),
            Self::List => text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect(),
        })
    }
}

fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Array(items) => items.into_iter().map(text_of).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

fn fact(site: &Object, name: &str) -> Option<Value> {
    let (spec, status) = (&site.body["spec"], &site.body["status"]);
    let nodes = || {
        let all = status["nodes"].as_array().into_iter().flatten();
        let own: Vec<_> =
            all.filter(|node| node["removed"] != true && !node["role"].is_null()).collect();
        // What is known of an attached cluster is its agent, and not its nodes.
        (!own.is_empty() && spec["mode"].as_str().is_none_or(|mode| mode == "Managed"))
            .then_some(own.into_iter())
    };
    Some(match name {
        "mode" => spec["mode"].as_str().unwrap_or("Managed").into(),
        "highAvailability" => (spec["highAvailability"] == true).into(),
        "release" => status["release"].as_str()?.into(),
        "nodeCount" => nodes()?.count().into(),
        "controlNodeCount" => nodes()?.filter(|node| node["role"] == "Control").count().into(),
        "workerNodeCount" => nodes()?.filter(|node| node["role"] == "Worker").count().into(),
        _ => nodes()?.filter_map(|node| node["address"].as_str()).collect(),
    })
}

impl Blank {
    fn parse(inside: &str) -> Result<Self, String> {
        let (head, default) = inside.split_once('=').map_or((inside, None), |(a, b)| (a, Some(b)));
        let (name, type_) = head.split_once(':').unwrap_or((head, ""));
        let wrong = |why: &str| format!("${{{inside}}}: {why}; for the text itself, write $${{");
        let is_known = match name.split_once('.') {
            Some(("site", field)) => ["name", "namespace"].contains(&field),
            Some(("facts", fact)) => FACTS.contains(&fact),
            _ => true,
        };
        if !is_known {
            return Err(wrong(&format!(
                "there are site.name, site.namespace, and the facts {}",
                FACTS.join(", ")
            )));
        }
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c))
        {
            return Err(wrong("that is no name"));
        }
        let known = Type::ALL.iter().find(|(word, ..)| *word == type_).map(|(_, type_, _)| *type_);
        if known.is_none() && !type_.is_empty() {
            return Err(wrong("the type must be string, int, number, bool or list"));
        }
        let default = default.map(|text| {
            let value = known.unwrap_or(Type::String).convert(text.into());
            value.ok_or_else(|| wrong("the default is not of that type"))
        });
        Ok(Self { name: name.into(), type_: known, default: default.transpose()? })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the site has for it.
    pub fn look_up(&self, site: &Object) -> Option<Value> {
        match self.name.split_once('.') {
            Some(("site", "name")) => Some(json!(site.name())),
            Some(("site", _)) => Some(json!(site.namespace())),
            Some(("labels", key)) => site.label(key).map(Value::from),
            Some(("facts", name)) => fact(site, name),
            _ => site.body["spec"]["variables"].get(&self.name).cloned(),
        }
    }

    pub fn fill(&self, found: Option<Value>) -> Result<Value, String> {
        let (what, name) = match self.name.split_once('.') {
            Some(("site", field)) => ("field", field),
            Some(("labels", key)) => ("label", key),
            Some(("facts", name)) => ("fact", name),
            _ => ("variable", self.name.as_str()),
        };
        match (found, self.type_) {
            (None, _) => self.default.clone().ok_or_else(|| format!("it lacks the {what} {name}")),
            (Some(value), None) => Ok(value),
            (Some(value), Some(type_)) => type_
                .convert(value)
                .ok_or_else(|| format!("its {what} {name} is not {}", Type::ALL[type_ as usize].2)),
        }
    }
}

pub(super) fn pieces(mut text: &str) -> Result<Vec<Piece>, String> {
    let mut pieces = Vec::new();
    while let Some((before, rest)) = text.split_once("${") {
        text = match before.strip_suffix('$') {
            Some(before) => {
                pieces.push(Piece::Text(format!("{before}${{")));
                rest
            }
            None => {
                let (inside, rest) = rest
                    .split_once('}')
                    .ok_or("a ${ is never closed; for the text itself, write $${")?;
                pieces.extend((!before.is_empty()).then(|| Piece::Text(before.into())));
                pieces.push(Piece::Blank(Blank::parse(inside)?));
                rest
            }
        };
    }
    pieces.extend((!text.is_empty()).then(|| Piece::Text(text.into())));
    Ok(pieces)
}

/// A blank that stands alone keeps its type. What a site gives is never looked at again.
pub(super) fn filled(
    text: &str,
    look_up: &impl Fn(&Blank) -> Option<Value>,
) -> Result<Value, String> {
    match &pieces(text)?[..] {
        [Piece::Blank(only)] => only.fill(look_up(only)),
        all => {
            let part = |piece: &Piece| match piece {
                Piece::Text(text) => Ok(text.clone()),
                Piece::Blank(blank) => blank.fill(look_up(blank)).map(text_of),
            };
            all.iter().map(part).collect::<Result<String, _>>().map(Value::from)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn filled(text: &str, site: &Object) -> Result<Value, String> {
        super::filled(text, &|blank| blank.look_up(site))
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
    fn blanks_are_filled_by_type() {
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
            ("${a b}", "", Err("no name")),
        ] {
            match (filled(text, &site(variable)), expected) {
                (Err(why), Err(words)) => assert!(why.contains(words), "{text}: {why}"),
                (found, expected) => assert_eq!(found, expected.map_err(String::from), "{text}"),
            }
        }
    }

    proptest! {
        #[test]
        fn a_sites_text_stays_text(variable in "[${}:=a-z\"\n]{0,12}", text in "[${}:=v]{0,8}") {
            let site = site(&variable);
            prop_assert_eq!(filled("<${v}>", &site), Ok(json!(format!("<{variable}>"))));
            prop_assert_eq!(filled(&text.replace("${", "$${"), &site), Ok(json!(text)));
        }
    }
}

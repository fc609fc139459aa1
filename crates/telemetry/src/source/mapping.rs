//! From one page of an inventory to its entries, and to the next page.

use farside_api::gnmic::{Http, Labels};
use farside_expression::Expression;
use serde_json::{Value, json};

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Entry {
    pub name: String,
    pub address: String,
    pub port: Option<u16>,
    pub profile: Option<String>,
    pub labels: Labels,
}

/// An item that gives no entry.
#[derive(Debug, PartialEq)]
pub(super) struct Unread {
    pub name: Option<String>,
    pub why: String,
}

/// With its text.
struct Field(&'static str, Option<(Expression, String)>);

/// As much of a reply as an expression may look at. The whole is costly to hand to it for each item.
fn seen_by(text: &str, reply: &Value) -> Value {
    let mut uses = text.split("self").skip(1).peekable();
    let is_field = |rest: &str| {
        let name = rest.strip_prefix('.').map(|own| own.trim_start_matches('?'));
        name.is_some_and(|own| {
            !own.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_')
                .trim_start()
                .starts_with('(')
        })
    };
    match reply {
        _ if uses.peek().is_none() => Value::Null,
        Value::Object(fields) if uses.all(is_field) => fields
            .iter()
            .filter(|(key, _)| text.contains(*key))
            .map(|(key, own)| (key, own.clone()))
            .collect(),
        _ => reply.clone(),
    }
}

pub(super) struct Mapping {
    list: Field,
    next: Field,
    of_item: [Field; 5],
}

impl Field {
    fn new(name: &'static str, text: &str) -> Result<Self, String> {
        let compiled = (!text.is_empty())
            .then(|| Expression::compile(text))
            .transpose()
            .map_err(|error| format!("{name}: {error}"))?;
        Ok(Self(name, compiled.map(|own| (own, text.into()))))
    }

    fn read(&self, reply: &Value, item: &Value, otherwise: &Value) -> Result<Value, String> {
        let Some((expression, text)) = &self.1 else { return Ok(otherwise.clone()) };
        expression
            .evaluate(&json!({"item": item, "self": seen_by(text, reply)}))
            .map_err(|error| format!("{}: {error}", self.0))
    }
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

pub(super) fn port(value: &Value) -> Result<Option<u16>, String> {
    match text(value).trim_end_matches(".0") {
        "" | "null" | "0" => Ok(None),
        given => given.parse().map(Some).map_err(|_| "its port is not one".into()),
    }
}

impl Mapping {
    pub fn new(Http { mapping, pagination, .. }: &Http) -> Result<Self, String> {
        // gNMIc's own examples name a field with no `self.` before it.
        let next = &pagination.next_field;
        let is_bare = !next.is_empty()
            && next != "null"
            && next.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        Ok(Self {
            list: Field::new("mapping.targetsField", &mapping.targets_field)?,
            next: Field::new(
                "pagination.nextField",
                &if is_bare { format!("self.?{next}.orValue(null)") } else { next.clone() },
            )?,
            of_item: [
                Field::new("mapping.name", &mapping.name)?,
                Field::new("mapping.address", &mapping.address)?,
                Field::new("mapping.port", &mapping.port)?,
                Field::new("mapping.targetProfile", &mapping.target_profile)?,
                Field::new("mapping.labels", &mapping.labels)?,
            ],
        })
    }

    pub fn next(&self, reply: &Value) -> Result<Option<String>, String> {
        match self.next.read(reply, &Value::Null, &Value::Null)? {
            Value::Null => Ok(None),
            own @ (Value::String(_) | Value::Number(_)) => {
                Ok(Some(text(&own)).filter(|own| !own.is_empty()))
            }
            _ => Err("pagination.nextField must give a text, or null".into()),
        }
    }

    pub fn entries(&self, reply: &Value) -> Result<Vec<Result<Entry, Unread>>, String> {
        let Value::Array(items) = self.list.read(reply, &Value::Null, reply)? else {
            return Err("the reply is not a list; mapping.targetsField must give one".into());
        };
        Ok(items.iter().map(|item| self.entry(reply, item)).collect())
    }

    fn entry(&self, reply: &Value, item: &Value) -> Result<Entry, Unread> {
        let [name, address, number, profile, labels] = &self.of_item;
        let word = |field: &Field, key: &str| {
            Ok::<_, String>(
                field
                    .read(reply, item, &item[key])?
                    .as_str()
                    .filter(|own| !own.is_empty())
                    .map(String::from),
            )
        };
        let name = word(name, "name")
            .and_then(|own| own.ok_or("it has no name".into()))
            .map_err(|why| Unread { name: None, why })?;
        let rest = || {
            let mapped = labels.read(reply, item, &Value::Null)?;
            if !mapped.is_object() && !mapped.is_null() {
                return Err("mapping.labels must give a map".to_owned());
            }
            let labels = [&item["labels"], &mapped]
                .into_iter()
                .filter_map(Value::as_object)
                .flatten()
                .filter(|(_, own)| !own.is_null());
            Ok(Entry {
                name: name.clone(),
                address: word(address, "address")?.ok_or("it has no address")?,
                port: port(&number.read(reply, item, &item["port"])?)?,
                profile: word(profile, "targetProfile")?,
                labels: labels.map(|(key, own)| (key.clone(), text(own))).collect(),
            })
        };
        rest().map_err(|why| Unread { name: Some(name.clone()), why })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapping(http: Value) -> Mapping {
        Mapping::new(&serde_json::from_value(http).unwrap()).unwrap()
    }

    #[test]
    fn an_item_that_cannot_be_read_keeps_its_name() {
        let own = mapping(
            json!({"mapping": {"targetsField": "self.results", "address": "item.ip.split('/')[0]", "port": "self.port", "labels": "{'rack': item.rack}"}}),
        );
        let reply = json!({"port": 57400, "results": [{"name": "a", "ip": "10.0.0.1/24", "rack": 7, "labels": {"rack": "x", "role": "leaf"}}, {"name": "b", "rack": 1}, {}]});
        let [a, b, c] = &own.entries(&reply).unwrap()[..] else { panic!() };
        let labels = [("rack".into(), "7".into()), ("role".into(), "leaf".into())].into();
        assert_eq!(
            a,
            &Ok(Entry {
                name: "a".into(),
                address: "10.0.0.1".into(),
                port: Some(57400),
                profile: None,
                labels
            })
        );
        assert_eq!([b, c].map(|own| own.as_ref().unwrap_err().name.as_deref()), [Some("b"), None]);
    }

    #[test]
    fn an_expression_gets_only_the_fields_that_it_names() {
        let reply = json!({"site": "north", "rows": [1]});
        for (text, seen) in [
            ("item.name", &Value::Null),
            ("self.site + self.?absent.orValue('')", &json!({"site": "north"})),
            ("self[item.key]", &reply),
            ("self.site + string(self.size())", &reply),
        ] {
            assert_eq!(seen_by(text, &reply), *seen, "{text}");
        }
    }

    #[test]
    fn a_paging_fault_is_not_the_last_page() {
        for (field, reply, expected) in [
            ("self.next", json!({"next": "t"}), Ok(Some("t"))),
            ("self.next", json!({"next": null}), Ok(None)),
            ("next", json!({"next": 2}), Ok(Some("2"))),
            ("next", json!({}), Ok(None)),
            ("self.next", json!({}), Err(())),
            ("self.next", json!({"next": []}), Err(())),
        ] {
            let next = mapping(json!({"pagination": {"nextField": field}})).next(&reply);
            assert_eq!(
                next.as_ref().map(Option::as_deref).map_err(drop),
                expected,
                "{field} of {reply}"
            );
        }
    }
}

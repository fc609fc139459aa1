//! From one page of an inventory to its entries, and to the next page.

use farside_api::gnmic::{HttpProvider, Labels};
use farside_api::{Error, Result, permanent};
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
pub(super) struct InvalidEntry {
    pub name: Option<String>,
    pub cause: Error,
}

/// One CEL expression of the spec, which may be unset.
struct Field {
    path: &'static str,
    source: String,
    compiled: Option<Expression>,
    /// An item may lack what it reads, and then gets the default of the spec.
    is_optional: bool,
}

/// As much of a response as an expression may look at. The whole is costly to hand to it for each item.
fn referenced_fields(text: &str, response: &Value) -> Value {
    let mut uses = text.split("self").skip(1).peekable();
    let is_field = |rest: &str| {
        let Some(name) = rest.strip_prefix('.') else { return false };
        let is_name = |c: char| c.is_alphanumeric() || c == '_';
        !name.trim_start_matches('?').trim_start_matches(is_name).trim_start().starts_with('(')
    };
    match response {
        _ if uses.peek().is_none() => Value::Null,
        Value::Object(fields) if uses.all(is_field) => {
            let named = fields.iter().filter(|(key, _)| text.contains(*key));
            named.map(|(key, value)| (key, value.clone())).collect()
        }
        _ => response.clone(),
    }
}

pub(super) struct Mapping {
    list: Field,
    next: Field,
    item_fields: [Field; 5],
}

impl Field {
    fn new(path: &'static str, source: &str) -> Result<Self> {
        let compiled = (!source.is_empty()).then(|| Expression::compile(source)).transpose();
        let compiled = compiled.map_err(|error| permanent!("{path}: {error}"))?;
        Ok(Self { path, source: source.into(), compiled, is_optional: false })
    }

    fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    fn read(&self, response: &Value, item: &Value, default: &Value) -> Result<Value> {
        let Some(expression) = &self.compiled else { return Ok(default.clone()) };
        let input = json!({"item": item, "self": referenced_fields(&self.source, response)});
        match expression.evaluate(&input) {
            Err(farside_expression::Error::NoSuchField(_)) if self.is_optional => Ok(Value::Null),
            result => result.map_err(|error| permanent!("{}: {error}", self.path)),
        }
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

pub(super) fn port(value: &Value) -> Result<Option<u16>> {
    match text(value).trim_end_matches(".0") {
        "" | "null" | "0" => Ok(None),
        given => given.parse().map(Some).map_err(|_| permanent!("its port is not one")),
    }
}

impl Mapping {
    pub fn new(HttpProvider { mapping, pagination, .. }: &HttpProvider) -> Result<Self> {
        // gNMIc's own examples name a field with no `self.` before it.
        let next = &pagination.next_field;
        let is_word = next.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let is_bare = is_word && !next.is_empty() && next != "null";
        let next = if is_bare { format!("self.?{next}.orValue(null)") } else { next.clone() };
        Ok(Self {
            list: Field::new("mapping.targetsField", &mapping.targets_field)?,
            next: Field::new("pagination.nextField", &next)?,
            item_fields: [
                Field::new("mapping.name", &mapping.name)?,
                Field::new("mapping.address", &mapping.address)?,
                Field::new("mapping.port", &mapping.port)?.optional(),
                Field::new("mapping.targetProfile", &mapping.target_profile)?.optional(),
                Field::new("mapping.labels", &mapping.labels)?.optional(),
            ],
        })
    }

    pub fn next(&self, response: &Value) -> Result<Option<String>> {
        match self.next.read(response, &Value::Null, &Value::Null)? {
            Value::Null => Ok(None),
            value @ (Value::String(_) | Value::Number(_)) => {
                Ok(Some(text(&value)).filter(|value| !value.is_empty()))
            }
            _ => Err(permanent!("pagination.nextField must give a text, or null")),
        }
    }

    pub fn entries(&self, response: &Value) -> Result<Vec<Result<Entry, InvalidEntry>>> {
        let Value::Array(items) = self.list.read(response, &Value::Null, response)? else {
            return Err(permanent!("the reply is not a list; mapping.targetsField must give one"));
        };
        Ok(items.iter().map(|item| self.entry(response, item)).collect())
    }

    fn entry(&self, response: &Value, item: &Value) -> Result<Entry, InvalidEntry> {
        let [name, address, number, profile, labels] = &self.item_fields;
        let read_text = |field: &Field, key: &str| {
            let value = field.read(response, item, &item[key])?;
            Ok::<_, Error>(value.as_str().filter(|text| !text.is_empty()).map(String::from))
        };
        let name =
            read_text(name, "name").and_then(|name| name.ok_or(permanent!("it has no name")));
        let name = name.map_err(|cause| InvalidEntry { name: None, cause })?;
        let rest = || {
            let mapped = labels.read(response, item, &Value::Null)?;
            if !mapped.is_object() && !mapped.is_null() {
                return Err(permanent!("mapping.labels must give a map"));
            }
            let maps = [&item["labels"], &mapped].into_iter().filter_map(Value::as_object);
            let labels = maps.flatten().filter(|(_, value)| !value.is_null());
            Ok(Entry {
                name: name.clone(),
                address: read_text(address, "address")?.ok_or(permanent!("it has no address"))?,
                port: port(&number.read(response, item, &item["port"])?)?,
                profile: read_text(profile, "targetProfile")?,
                labels: labels.map(|(key, value)| (key.clone(), text(value))).collect(),
            })
        };
        rest().map_err(|cause| InvalidEntry { name: Some(name.clone()), cause })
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
        let fields = json!({"targetsField": "self.results", "address": "item.ip.split('/')[0]", "port": "self.port", "labels": "{'rack': item.rack}"});
        let mapped = mapping(json!({"mapping": fields}));
        let response = json!({"port": 57400, "results": [{"name": "a", "ip": "10.0.0.1/24", "rack": 7, "labels": {"rack": "x", "role": "leaf"}}, {"name": "b", "rack": 1}, {}]});
        let [a, b, c] = &mapped.entries(&response).unwrap()[..] else { panic!() };
        let labels = [("rack".into(), "7".into()), ("role".into(), "leaf".into())].into();
        let address = "10.0.0.1".into();
        let entry = Entry { name: "a".into(), address, port: Some(57400), profile: None, labels };
        assert_eq!(a, &Ok(entry));
        let names = [b, c].map(|entry| entry.as_ref().unwrap_err().name.as_deref());
        assert_eq!(names, [Some("b"), None]);
    }

    #[test]
    fn an_item_may_lack_its_port_profile_and_labels() {
        let fields = json!({"port": "item.extra.port", "targetProfile": "item.extra.profile", "labels": "item.extra.labels"});
        let response = json!([{"name": "a", "address": "b", "extra": {}}]);
        let entry = Entry { name: "a".into(), address: "b".into(), ..Entry::default() };
        assert_eq!(mapping(json!({"mapping": fields})).entries(&response), Ok(vec![Ok(entry)]));
    }

    #[test]
    fn an_expression_gets_only_the_fields_that_it_names() {
        let response = json!({"site": "north", "rows": [1]});
        for (text, seen) in [
            ("item.name", &Value::Null),
            ("self.site + self.?absent.orValue('')", &json!({"site": "north"})),
            ("self[item.key]", &response),
            ("self.site + string(self.size())", &response),
        ] {
            assert_eq!(referenced_fields(text, &response), *seen, "{text}");
        }
    }

    #[test]
    fn a_paging_fault_is_not_the_last_page() {
        for (field, response, expected) in [
            ("self.next", json!({"next": "t"}), Ok(Some("t"))),
            ("self.next", json!({"next": null}), Ok(None)),
            ("next", json!({"next": 2}), Ok(Some("2"))),
            ("next", json!({}), Ok(None)),
            ("self.next", json!({}), Err(())),
            ("self.next", json!({"next": []}), Err(())),
        ] {
            let next = mapping(json!({"pagination": {"nextField": field}})).next(&response);
            let next = next.as_ref().map(Option::as_deref).map_err(drop);
            assert_eq!(next, expected, "{field} of {response}");
        }
    }
}

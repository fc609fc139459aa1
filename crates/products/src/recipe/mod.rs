//! A Product that has been checked, and what it makes of an instance. Every error starts with the
//! path of the field at fault.

mod checks;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use farside_api::app::ImageName;
use farside_api::product::{ComponentSpec, Part, ProductInstanceSpec, ProductSpec};
use farside_api::{Object, is_label};
use farside_expression::Expression;
use farside_manifest::dependency_order;
use serde_json::{Map, Value, json};

use self::checks::Compiled;
pub(crate) use self::checks::{Demand, Own, Test};
use self::settings::Schema;

/// An expression, and where it stands.
#[derive(Clone)]
pub(crate) struct Cel {
    place: String,
    code: Expression,
    needs_facts: bool,
}

impl Cel {
    fn new(place: String, text: &str) -> Result<Self, String> {
        let code = Expression::compile(text).map_err(|error| format!("{place}: {error}"))?;
        Ok(Self { place, code, needs_facts: text.contains("facts") })
    }

    fn of(place: String, text: &Option<String>) -> Result<Option<Self>, String> {
        text.as_ref().map(|text| Self::new(place, text)).transpose()
    }

    pub fn value(&self, variables: &Value) -> Result<Value, String> {
        self.code.evaluate(variables).map_err(|error| format!("{}: {error}", self.place))
    }

    pub fn holds(&self, variables: &Value) -> Result<bool, String> {
        self.code.holds(variables).map_err(|error| format!("{}: {error}", self.place))
    }
}

struct Step {
    enabled: Option<Cel>,
    set: Vec<(Vec<String>, Cel)>,
    needs: Vec<usize>,
}

pub struct Recipe {
    pub spec: ProductSpec,
    schema: Schema,
    steps: Vec<Step>,
    order: Vec<usize>,
    checks: Vec<Compiled>,
}

/// A recipe, with an instance whose size and settings it takes.
pub struct Order<'a> {
    pub recipe: &'a Recipe,
    pub spec: &'a ProductInstanceSpec,
    pub(crate) namespace: &'a str,
    pub(crate) variables: Value,
    pub(crate) demands: Vec<Demand>,
}

fn title(part: &Part) -> String {
    let word = |word: &str| {
        word.get(..1).unwrap_or_default().to_uppercase() + word.get(1..).unwrap_or_default()
    };
    part.title.clone().unwrap_or_else(|| part.name.split('-').map(word).collect())
}

fn one_of(names: impl IntoIterator<Item = impl ToString>) -> String {
    match names.into_iter().map(|name| name.to_string()).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "there are none".into(),
        some => format!("there are {some}"),
    }
}

fn step(spec: &ProductSpec, at: usize, titles: &mut BTreeSet<String>) -> Result<Step, String> {
    let (part, place) = (&spec.components[at], format!("spec.components[{at}]"));
    let find = |name: &String| spec.components.iter().position(|other| other.name == *name);
    let own = title(part);
    if !is_label(&part.name) || part.name.len() > 28 || find(&part.name) != Some(at) {
        return Err(format!(
            "{place}.name: it must be unique, with up to 28 lower-case letters, digits and inner dashes"
        ));
    }
    if own.is_empty()
        || own.len() > 63
        || !own.chars().all(|c| c.is_ascii_alphanumeric())
        || !titles.insert(own)
    {
        return Err(format!(
            "{place}.title: it must be unique, with only letters and digits, and neither CRDInstaller nor NodeLabeler"
        ));
    }
    if part.chart.name.is_empty()
        || semver::Version::parse(part.chart.version.trim_start_matches('v')).is_err()
    {
        return Err(format!("{place}.chart: it needs a name, and an exact version such as 1.2.3"));
    }
    if let Some((key, _)) = part
        .images
        .iter()
        .find(|(_, image)| ImageName::parse(&format!("localhost/{image}")).is_err())
    {
        return Err(format!("{place}.images.{key}: write it as PATH:TAG or PATH@DIGEST"));
    }
    let needs = part.depends_on.iter().map(|name| {
        let known = || one_of(spec.components.iter().map(|other| &other.name));
        find(name).ok_or_else(|| {
            format!("{place}.dependsOn: there is no component {name:?}; {}", known())
        })
    });
    let set = part.set.iter().map(|(path, text)| {
        let keys: Vec<_> =
            path.replace(r"\.", "\0").split('.').map(|key| key.replace('\0', ".")).collect();
        if keys.len() > 32 || keys.iter().any(|key| key.is_empty() || key.contains('[')) {
            return Err(format!(
                "{place}.set: {path:?} must be keys joined by dots; set a list as a whole"
            ));
        }
        Ok((keys, Cel::new(format!("{place}.set.{path}"), text)?))
    });
    Ok(Step {
        enabled: Cel::of(format!("{place}.enabled"), &part.enabled)?,
        set: set.collect::<Result<_, _>>()?,
        needs: needs.collect::<Result<_, _>>()?,
    })
}

impl Recipe {
    pub fn read(product: &Object) -> Result<Self, String> {
        let (spec, unknown) =
            product.spec_and_unknown_fields::<ProductSpec>().map_err(|error| error.to_string())?;
        if let Some(field) = unknown.first() {
            return Err(format!("{field}: a Product has no such field"));
        }
        if !is_label(&spec.name) {
            return Err(
                "spec.name: it must have only lower-case letters, digits and inner dashes".into()
            );
        }
        semver::Version::parse(&spec.version).map_err(|_| "spec.version: write it like 1.2.3")?;
        if spec.components.is_empty() {
            return Err("spec.components: there must be at least one".into());
        }
        if spec.default_size.as_ref().is_some_and(|size| !spec.sizes.contains_key(size)) {
            return Err(format!(
                "spec.defaultSize: it is none of the sizes; {}",
                one_of(spec.sizes.keys())
            ));
        }
        crate::crds::Bundle::inline(&spec)?;
        let mut titles = ["CRDInstaller".into(), "NodeLabeler".into()].into();
        let steps: Vec<_> = (0..spec.components.len())
            .map(|at| step(&spec, at, &mut titles))
            .collect::<Result<_, _>>()?;
        let order = dependency_order(steps.len(), |at| &steps[at].needs).map_err(|cycle| {
            let names: Vec<_> = cycle.iter().map(|at| spec.components[*at].name.as_str()).collect();
            format!(
                "spec.components[{}].dependsOn: it forms the cycle {}; remove one link",
                cycle[0],
                names.join(" -> ")
            )
        })?;
        Ok(Self {
            schema: Schema::new(&spec.settings)?,
            checks: checks::compile(&spec.checks)?,
            spec,
            steps,
            order,
        })
    }

    /// Says that a fault is the Product's own.
    pub fn blame(&self, why: String) -> String {
        format!("the Product {} {}: {why}", self.spec.name, self.spec.version)
    }

    /// Fails for any fault that shows before the facts are known.
    pub fn order<'a>(
        &'a self,
        name: &str,
        namespace: &'a str,
        spec: &'a ProductInstanceSpec,
    ) -> Result<Order<'a>, String> {
        let sizes = &self.spec.sizes;
        let size = match spec.size.as_ref().or(self.spec.default_size.as_ref()) {
            None if sizes.is_empty() => Some(&Value::Null),
            size => size.and_then(|size| sizes.get(size)),
        };
        let size = size.ok_or_else(|| {
            format!("spec.size: give one of the Product's; {}", one_of(sizes.keys()))
        })?;
        let known = || self.spec.checks.iter().map(|check| check.name());
        if let Some(name) =
            spec.discovery.skip.iter().find(|name| !known().any(|known| known == **name))
        {
            return Err(format!(
                "spec.discovery.skip: there is no check {name:?}; {}",
                one_of(known())
            ));
        }
        if spec.discovery.interval.is_some_and(|interval| interval.0.as_secs() == 0) {
            return Err("spec.discovery.interval: it must be 1s or more".into());
        }
        let registry = &spec.registry;
        let oci = registry.url.strip_prefix("oci://");
        if oci.is_none()
            && (registry.insecure
                || !["http://", "https://"].iter().any(|start| registry.url.starts_with(start)))
        {
            return Err("spec.registry.url: it must start with oci://, or if it is not insecure, with http:// or https://".into());
        }
        let images = registry.images.as_deref().or(oci).unwrap_or_default().trim_end_matches('/');
        let variables = json!({
            "settings": self.schema.complete(&spec.settings)?,
            "size": size,
            "instance": {"name": name, "namespace": namespace},
            "registry": {"images": images, "imagePullSecrets": registry.image_pull_secrets, "imagePullPolicy": registry.image_pull_policy},
        });
        let demands = self
            .checks
            .iter()
            .zip(&self.spec.checks)
            .map(|(own, check)| own.demand(check, &variables));
        let demands: Vec<_> = demands.collect::<Result<_, _>>().map_err(|why| self.blame(why))?;
        let order = Order { recipe: self, spec, namespace, variables, demands };
        order.components(None)?;
        Ok(order)
    }
}

/// The API server stores `4.0` as `4`, and a digest must hold for what it stores.
fn as_stored(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(as_stored),
        Value::Object(fields) => fields.values_mut().for_each(as_stored),
        _ => {
            let whole = value
                .as_f64()
                .filter(|own| value.is_f64() && own.fract() == 0.0 && own.abs() < 9e18);
            whole.into_iter().for_each(|own| *value = (own as i64).into());
        }
    }
}

fn set(values: &mut Map<String, Value>, keys: &[String], value: Value) {
    let mut over = keys.iter().rev().fold(value, |inner, key| json!({key: inner}));
    let mut all = Value::Object(std::mem::take(values));
    farside_manifest::merge_values(&mut all, over.take());
    *values = if let Value::Object(all) = all { all } else { Map::new() };
}

impl Order<'_> {
    /// The enabled parts, each after those that it depends on. With no `facts`, an expression that
    /// names them sets nothing, and switches nothing off.
    pub fn components(&self, facts: Option<&Value>) -> Result<Vec<ComponentSpec>, String> {
        let (recipe, mut variables) = (self.recipe, self.variables.clone());
        variables["facts"] = json!(facts);
        let is_known = |cel: &Cel| facts.is_some() || !cel.needs_facts;
        let prefix =
            self.variables["registry"]["images"].as_str().filter(|prefix| !prefix.is_empty());
        // What a part's dependents wait for: itself, or if it is off, what it would wait for.
        let (mut stands_for, mut all) = (vec![BTreeSet::new(); recipe.steps.len()], Vec::new());
        for &at in &recipe.order {
            let (part, step) = (&recipe.spec.components[at], &recipe.steps[at]);
            let image = |path: &String| {
                let name = prefix.map_or(path.clone(), |prefix| format!("{prefix}/{path}"));
                let tagged = name.split('@').next().unwrap_or_default();
                let (repository, tag) = tagged
                    .rsplit_once(':')
                    .filter(|(_, tag)| !tag.contains('/'))
                    .unwrap_or((tagged, ""));
                json!({"name": name, "repository": repository, "tag": tag})
            };
            variables["images"] = json!(
                part.images
                    .iter()
                    .map(|(key, path)| (key, image(path)))
                    .collect::<BTreeMap<_, _>>()
            );
            let after: BTreeSet<String> =
                step.needs.iter().flat_map(|before| stands_for[*before].clone()).collect();
            let switch = step.enabled.as_ref().filter(|cel| is_known(cel));
            if !switch
                .map_or(Ok(true), |cel| cel.holds(&variables))
                .map_err(|why| recipe.blame(why))?
            {
                stands_for[at] = after;
                continue;
            }
            let mut values = part.values.clone();
            for (keys, cel) in step.set.iter().filter(|(_, cel)| is_known(cel)) {
                match cel.value(&variables).map_err(|why| recipe.blame(why))? {
                    Value::Null => {}
                    value => set(&mut values, keys, value),
                }
            }
            values.values_mut().for_each(as_stored);
            stands_for[at] = [part.name.clone()].into();
            all.push(ComponentSpec {
                name: part.name.clone(),
                title: title(part),
                chart: part.chart.clone(),
                values,
                depends_on: after.into_iter().collect(),
                data_plane: part.data_plane,
                dpu_taint: None,
                timeout: part.timeout,
                service_account_name: self.spec.service_account_name.clone(),
            });
        }
        Ok(all)
    }
}

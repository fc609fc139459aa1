//! Validates and compiles a Product, and resolves an instance against it. Every error starts with the
//! path of the field at fault.

mod cel;
mod checks;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use farside_api::app::ImageName;
use farside_api::product::{ComponentSpec, ComponentTemplate, ProductInstanceSpec, ProductSpec};
use farside_api::{Error, Object, Result, is_dns_label, permanent};
use farside_manifest::{dependency_order, merge_values};
use serde_json::{Value, json};

use self::cel::Cel;
use self::checks::CompiledCheck;
pub(crate) use self::checks::{CustomCheck, ResolvedCheck, Rule};
use self::settings::SettingsSchema;

struct CompiledComponent {
    enabled: Option<Cel>,
    /// The keys of each path in its values, and the expression for that value.
    set: Vec<(Vec<String>, Cel)>,
    /// Indexes into the Product's components.
    depends_on: Vec<usize>,
}

/// A valid Product, with its expressions and its schema compiled.
pub struct CompiledProduct {
    pub spec: ProductSpec,
    schema: SettingsSchema,
    components: Vec<CompiledComponent>,
    install_order: Vec<usize>,
    checks: Vec<CompiledCheck>,
}

/// An instance whose size and settings have been resolved against its Product.
pub struct ResolvedInstance<'a> {
    pub product: &'a CompiledProduct,
    pub spec: &'a ProductInstanceSpec,
    pub(crate) namespace: &'a str,
    pub(crate) variables: Value,
    pub(crate) checks: Vec<ResolvedCheck>,
    /// What comes before each image's path.
    image_prefix: &'a str,
}

fn title(component: &ComponentTemplate) -> String {
    let capitalize = |word: &str| {
        word.get(..1).unwrap_or_default().to_uppercase() + word.get(1..).unwrap_or_default()
    };
    component.title.clone().unwrap_or_else(|| component.name.split('-').map(capitalize).collect())
}

fn list_choices(names: impl IntoIterator<Item = impl ToString>) -> String {
    match names.into_iter().map(|name| name.to_string()).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "there are none".into(),
        some => format!("there are {some}"),
    }
}

/// Nests `value` under a path of keys, outermost first.
pub(crate) fn nest(keys: &[impl AsRef<str>], value: Value) -> Value {
    keys.iter().rev().fold(value, |inner, key| json!({key.as_ref(): inner}))
}

fn compile_component(
    all: &[ComponentTemplate],
    index: usize,
    titles: &mut BTreeSet<String>,
) -> Result<CompiledComponent> {
    let ComponentTemplate { name, chart, images, depends_on, enabled, set, .. } = &all[index];
    let path = format!("spec.components[{index}]");
    let find = |name: &String| all.iter().position(|other| other.name == *name);
    if !is_dns_label(name) || name.len() > 28 || find(name) != Some(index) {
        let rule = "it must be unique, with up to 28 lower-case letters, digits and inner dashes";
        return Err(permanent!("{path}.name: {rule}"));
    }
    let title = title(&all[index]);
    let is_alphanumeric = title.chars().all(|c| c.is_ascii_alphanumeric());
    if !(1..=63).contains(&title.len()) || !is_alphanumeric || !titles.insert(title) {
        return Err(permanent!(
            "{path}.title: it must be unique, with only letters and digits, and neither CRDInstaller nor NodeLabeler"
        ));
    }
    let version = semver::Version::parse(chart.version.trim_start_matches('v'));
    if chart.name.is_empty() || version.is_err() {
        return Err(permanent!(
            "{path}.chart: it needs a name, and an exact version such as 1.2.3"
        ));
    }
    for (key, image) in images {
        ImageName::parse(&format!("localhost/{image}"))
            .map_err(|_| permanent!("{path}.images.{key}: write it as PATH:TAG or PATH@DIGEST"))?;
    }
    let depends_on = depends_on.iter().map(|name| {
        let known = || list_choices(all.iter().map(|other| &other.name));
        let unknown =
            || permanent!("{path}.dependsOn: there is no component {name:?}; {}", known());
        find(name).ok_or_else(unknown)
    });
    let set = set.iter().map(|(target, text)| {
        let keys: Vec<_> =
            target.replace(r"\.", "\0").split('.').map(|key| key.replace('\0', ".")).collect();
        if keys.len() > 32 || keys.iter().any(|key| key.is_empty() || key.contains('[')) {
            let rule = "must be keys joined by dots; set a list as a whole";
            return Err(permanent!("{path}.set: {target:?} {rule}"));
        }
        Ok((keys, Cel::compile(format!("{path}.set.{target}"), text)?))
    });
    Ok(CompiledComponent {
        enabled: Cel::compile_optional(format!("{path}.enabled"), enabled)?,
        set: set.collect::<Result<_>>()?,
        depends_on: depends_on.collect::<Result<_>>()?,
    })
}

impl CompiledProduct {
    pub fn read(product: &Object) -> Result<Self> {
        let (spec, unknown) = product.spec_and_unknown_fields::<ProductSpec>()?;
        if let Some(field) = unknown.first() {
            return Err(permanent!("{field}: a Product has no such field"));
        }
        if !is_dns_label(&spec.name) {
            let rule = "it must have only lower-case letters, digits and inner dashes";
            return Err(permanent!("spec.name: {rule}"));
        }
        if semver::Version::parse(&spec.version).is_err() {
            return Err(permanent!("spec.version: write it like 1.2.3"));
        }
        if spec.components.is_empty() {
            return Err(permanent!("spec.components: there must be at least one"));
        }
        if spec.default_size.as_ref().is_some_and(|size| !spec.sizes.contains_key(size)) {
            let sizes = list_choices(spec.sizes.keys());
            return Err(permanent!("spec.defaultSize: it is none of the sizes; {sizes}"));
        }
        crate::crds::Bundle::from_inline(&spec)?;
        let mut titles = ["CRDInstaller".into(), "NodeLabeler".into()].into();
        let compile = |index| compile_component(&spec.components, index, &mut titles);
        let components = (0..spec.components.len()).map(compile).collect::<Result<Vec<_>>>()?;
        let order = dependency_order(components.len(), |index| &components[index].depends_on);
        let install_order = order.map_err(|cycle| {
            let names: Vec<_> = cycle.iter().map(|index| &*spec.components[*index].name).collect();
            let path = format!("spec.components[{}].dependsOn", cycle[0]);
            permanent!("{path}: it forms the cycle {}; remove one link", names.join(" -> "))
        })?;
        let schema = SettingsSchema::new(&spec.settings)?;
        let checks = checks::compile(&spec.checks)?;
        Ok(Self { spec, schema, components, install_order, checks })
    }

    /// Says that an error lies in the Product, and not in the instance.
    fn context(&self, error: Error) -> Error {
        error.context(format!("the Product {} {}", self.spec.name, self.spec.version))
    }

    /// Validates an instance, as far as that is possible before the facts are known.
    pub fn resolve<'a>(
        &'a self,
        name: &str,
        namespace: &'a str,
        spec: &'a ProductInstanceSpec,
    ) -> Result<ResolvedInstance<'a>> {
        let sizes = &self.spec.sizes;
        let size = match spec.size.as_ref().or(self.spec.default_size.as_ref()) {
            None if sizes.is_empty() => Some(&Value::Null),
            size => size.and_then(|size| sizes.get(size)),
        };
        let size = size.ok_or_else(|| {
            permanent!("spec.size: give one of the Product's; {}", list_choices(sizes.keys()))
        })?;
        let known: Vec<_> = self.spec.checks.iter().map(|check| check.name()).collect();
        if let Some(name) = spec.discovery.skip.iter().find(|name| !known.contains(name)) {
            let known = list_choices(known);
            return Err(permanent!("spec.discovery.skip: there is no check {name:?}; {known}"));
        }
        if spec.discovery.interval.is_some_and(|interval| interval.0.as_secs() == 0) {
            return Err(permanent!("spec.discovery.interval: it must be 1s or more"));
        }
        let registry = &spec.registry;
        let oci = registry.url.strip_prefix("oci://");
        let is_http = ["http://", "https://"].iter().any(|scheme| registry.url.starts_with(scheme));
        if oci.is_none() && (registry.insecure || !is_http) {
            let rule =
                "it must start with oci://, or if it is not insecure, with http:// or https://";
            return Err(permanent!("spec.registry.url: {rule}"));
        }
        let image_prefix = registry.images.as_deref().or(oci).unwrap_or("").trim_end_matches('/');
        let variables = json!({
            "settings": self.schema.default_and_validate(&spec.settings)?,
            "size": size,
            "instance": {"name": name, "namespace": namespace},
            "registry": {"images": image_prefix, "imagePullSecrets": registry.image_pull_secrets, "imagePullPolicy": registry.image_pull_policy},
        });
        let checks = self.checks.iter().map(|check| check.resolve(&variables));
        let checks = checks.collect::<Result<_>>().map_err(|error| self.context(error))?;
        let resolved =
            ResolvedInstance { product: self, spec, namespace, variables, checks, image_prefix };
        resolved.components(None)?;
        Ok(resolved)
    }
}

/// The API server stores `4.0` as `4`, and a digest must hold for what it stores.
fn normalize_numbers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(normalize_numbers),
        Value::Object(fields) => fields.values_mut().for_each(normalize_numbers),
        _ if value.is_f64() => {
            let whole = value.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < 9e18);
            whole.into_iter().for_each(|whole| *value = (whole as i64).into());
        }
        _ => {}
    }
}

impl ResolvedInstance<'_> {
    /// An image, as expressions see it.
    fn image_variable(&self, path: &str) -> Value {
        let prefix = self.image_prefix;
        let name = if prefix.is_empty() { path.into() } else { format!("{prefix}/{path}") };
        let tagged = name.split('@').next().unwrap_or_default();
        let (repository, tag) =
            tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((tagged, ""));
        json!({"name": name, "repository": repository, "tag": tag})
    }

    /// The enabled components, in dependency order. With no `facts`, an expression that uses them
    /// sets nothing and disables nothing.
    pub fn components(&self, facts: Option<&Value>) -> Result<Vec<ComponentSpec>> {
        let product = self.product;
        let mut variables = self.variables.clone();
        variables["facts"] = json!(facts);
        let can_run = |cel: &Cel| facts.is_some() || !cel.uses_facts;
        // What a component's dependents wait for: itself, or if it is disabled, its dependencies.
        let mut wait_for = vec![BTreeSet::new(); product.components.len()];
        let mut specs = Vec::new();
        for &index in &product.install_order {
            let template = &product.spec.components[index];
            let compiled = &product.components[index];
            let images = template.images.iter().map(|(key, path)| (key, self.image_variable(path)));
            variables["images"] = images.collect();
            let depends_on: BTreeSet<String> =
                compiled.depends_on.iter().flat_map(|other| wait_for[*other].clone()).collect();
            if let Some(enabled) = compiled.enabled.as_ref().filter(|cel| can_run(cel))
                && !enabled.evaluate_bool(&variables).map_err(|error| product.context(error))?
            {
                wait_for[index] = depends_on;
                continue;
            }
            let mut values = Value::Object(template.values.clone());
            for (keys, cel) in compiled.set.iter().filter(|(_, cel)| can_run(cel)) {
                match cel.evaluate(&variables).map_err(|error| product.context(error))? {
                    Value::Null => {}
                    value => merge_values(&mut values, nest(keys, value)),
                }
            }
            normalize_numbers(&mut values);
            wait_for[index] = [template.name.clone()].into();
            specs.push(ComponentSpec {
                name: template.name.clone(),
                title: title(template),
                chart: template.chart.clone(),
                values: values.as_object_mut().map(std::mem::take).unwrap_or_default(),
                depends_on: depends_on.into_iter().collect(),
                data_plane: template.data_plane,
                dpu_taint: None,
                timeout: template.timeout,
                service_account_name: self.spec.service_account_name.clone(),
            });
        }
        Ok(specs)
    }
}

//! `farside product init`, `lint`, `plan` and `package`.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use farside_api::product::{ComponentSpec, ProductInstanceSpec};
use farside_manifest::{Tree, leaves, to_yaml};
use farside_products::PRODUCT_FILE;
use farside_products::discovery::{DiscoverySnapshot, Finding};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Inputs, InstanceInput, example};
use crate::output::{OutputArgs, prefixed, print};

pub(super) fn init(name: &str) -> Result<()> {
    let is_valid = farside_api::is_dns_label(name)
        && name.len() <= 24
        && name.starts_with(char::is_alphabetic);
    ensure!(
        is_valid,
        "{name:?} must start with a letter, and have up to 24 lower-case letters, digits and inner dashes"
    );
    let folder = Path::new(name);
    std::fs::create_dir(folder)
        .with_context(|| format!("cannot make the folder {name}; choose another name"))?;
    example::files(name)?.write_to(folder).with_context(|| format!("cannot write in {name}"))?;
    print(&format!(
        "Wrote {name}/manifests and {name}/chart; try `farside product plan -f {name}/manifests`"
    ))
}

pub(super) fn lint(files: &Inputs) -> Result<()> {
    let read = files.read()?;
    read.instances.iter().try_for_each(|instance| instance.resolved().map(drop))?;
    if read.instances.is_empty() {
        // A Product may well need settings, so this is no fault of its own.
        for error in files.instances()?.iter().filter_map(|instance| instance.resolved().err()) {
            crate::output::warn(format!("{error:#}"));
        }
    }
    let products = read.products.len();
    let instances = read.instances.len();
    print(&format!("No fault in {products} Products and {instances} instances"))
}

pub(super) fn package(files: &Inputs) -> Result<()> {
    for (compiled, object, _) in files.read()?.products {
        let name = &compiled.spec.name;
        let version = &compiled.spec.version;
        let mut chart = Tree::default();
        let metadata = json!({"apiVersion": "v2", "name": name, "version": version});
        chart.insert(&format!("{name}/Chart.yaml"), to_yaml(&metadata)?)?;
        chart.insert(&format!("{name}/{PRODUCT_FILE}"), to_yaml(&object)?)?;
        let file = format!("{name}-{version}.tgz");
        std::fs::write(&file, chart.pack()?).with_context(|| format!("cannot write {file}"))?;
        print(&format!("Wrote {file}"))?;
    }
    Ok(())
}

#[derive(Serialize)]
struct Plan {
    name: String,
    product: String,
    version: String,
    components: Vec<PlannedComponent>,
    checks: Vec<Finding>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PlannedComponent {
    name: String,
    chart: String,
    depends_on: Vec<String>,
    data_plane: bool,
    /// By path.
    values: serde_json::Map<String, Value>,
}

impl Plan {
    fn new(
        instance: InstanceInput,
        snapshot: Option<&DiscoverySnapshot>,
        show_secrets: bool,
    ) -> Result<Self> {
        let resolved = instance.resolved()?;
        let components = resolved.components(snapshot.map(DiscoverySnapshot::facts).as_ref())?;
        let checks = snapshot.iter().flat_map(|found| resolved.evaluate_checks(found, &components));
        let checks = checks.collect();
        let planned = components.into_iter().map(|component| {
            let values = Value::Object(component.values);
            let shown = leaves(&values).into_iter().map(|(path, leaf)| {
                let is_masked = leaf.is_secret && !show_secrets;
                (path, if is_masked { "***".into() } else { leaf.value.clone() })
            });
            let chart = format!("{}@{}", component.chart.name, component.chart.version);
            let ComponentSpec { name, depends_on, data_plane, .. } = component;
            PlannedComponent { name, chart, depends_on, data_plane, values: shown.collect() }
        });
        let ProductInstanceSpec { product, version, .. } = instance.spec.clone();
        let name = instance.name.clone();
        Ok(Self { name, product, version, components: planned.collect(), checks })
    }
}

fn read_facts(file: &Path) -> Result<DiscoverySnapshot> {
    let read = || {
        let mut saved = farside_manifest::parse_document(&std::fs::read(file)?)?;
        anyhow::Ok(serde_json::from_value(saved["v1"].take())?)
    };
    let advice = "`farside product check --save-facts` writes such a file";
    read().with_context(|| format!("cannot use {}; {advice}", file.display()))
}

pub(super) fn plan(
    files: &Inputs,
    facts: Option<&Path>,
    show_secrets: bool,
    output: &OutputArgs,
) -> Result<()> {
    let snapshot = facts.map(read_facts).transpose()?;
    let plan = |instance| Plan::new(instance, snapshot.as_ref(), show_secrets);
    let plans: Vec<_> = files.instances()?.into_iter().map(plan).collect::<Result<_>>()?;
    if snapshot.is_none() {
        eprintln!(
            "note: with no --facts, the checks and the expressions that use facts are left out"
        );
    }
    output.print(&plans, || {
        let mut text = String::new();
        for Plan { name, product, version, components, checks } in &plans {
            let _ = writeln!(text, "{name} is {product} {version}");
            for PlannedComponent { name, chart, depends_on, data_plane, values } in components {
                let plane = if *data_plane { ", in the data plane" } else { "" };
                let after = (!depends_on.is_empty()).then(|| depends_on.join(" and "));
                let after = prefixed(", after ", &after);
                let _ = writeln!(text, "  {name}: {chart}{plane}{after}");
                text.extend(values.iter().map(|(path, value)| format!("    {path}: {value}\n")));
            }
            text.extend(checks.iter().map(|finding| format!("  {finding}\n")));
        }
        text
    })
}

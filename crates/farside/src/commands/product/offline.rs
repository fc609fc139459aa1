//! `farside product init`, `lint`, `plan` and `package`.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use farside_manifest::{Tree, leaves, to_yaml};
use farside_products::PRODUCT_FILE;
use farside_products::discovery::{Finding, Survey};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Given, Inputs, example};
use crate::output::{Output, print, printable};

pub(super) fn init(name: &str) -> Result<()> {
    let is_fit =
        farside_api::is_label(name) && name.len() <= 24 && name.starts_with(char::is_alphabetic);
    ensure!(
        is_fit,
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
    read.instances.iter().try_for_each(|given| given.order().map(drop))?;
    if read.instances.is_empty() {
        // A Product may well need settings, so this is no fault of its own.
        for error in files.instances()?.iter().filter_map(|given| given.order().err()) {
            eprintln!("warning: {}", printable(&format!("{error:#}")));
        }
    }
    print(&format!(
        "No fault in {} Products and {} instances",
        read.products.len(),
        read.instances.len()
    ))
}

pub(super) fn package(files: &Inputs) -> Result<()> {
    for (recipe, object, _) in files.read()?.products {
        let (name, version, mut chart) = (&recipe.spec.name, &recipe.spec.version, Tree::default());
        chart.insert(
            &format!("{name}/Chart.yaml"),
            to_yaml(&json!({"apiVersion": "v2", "name": name, "version": version}))?,
        )?;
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
    components: Vec<Planned>,
    checks: Vec<Finding>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Planned {
    name: String,
    chart: String,
    depends_on: Vec<String>,
    data_plane: bool,
    /// By path.
    values: serde_json::Map<String, Value>,
}

pub(super) fn plan(
    files: &Inputs,
    facts: Option<&Path>,
    show_secrets: bool,
    output: &Output,
) -> Result<()> {
    let read = |file: &Path| {
        let read = || {
            anyhow::Ok(serde_json::from_value::<Survey>(
                farside_manifest::parse_document(&std::fs::read(file)?)?["v1"].take(),
            )?)
        };
        read().with_context(|| {
            format!(
                "cannot use {}; `farside product check --save-facts` writes such a file",
                file.display()
            )
        })
    };
    let survey = facts.map(read).transpose()?;
    let plan = |given: &Given| {
        let order = given.order()?;
        let components = order
            .components(survey.as_ref().map(Survey::facts).as_ref())
            .map_err(|why| anyhow!(why))?;
        let checks = survey.iter().flat_map(|survey| order.judge(survey, &components)).collect();
        let planned = components.into_iter().map(|own| {
            let values = Value::Object(own.values);
            let shown = leaves(&values).into_iter().map(|(path, leaf)| {
                (
                    path,
                    if leaf.is_secret && !show_secrets { "***".into() } else { leaf.value.clone() },
                )
            });
            let chart = format!("{}@{}", own.chart.name, own.chart.version);
            Planned {
                name: own.name,
                chart,
                depends_on: own.depends_on,
                data_plane: own.data_plane,
                values: shown.collect(),
            }
        });
        let (product, version) = (given.spec.product.clone(), given.spec.version.clone());
        anyhow::Ok(Plan {
            name: given.name.clone(),
            product,
            version,
            components: planned.collect(),
            checks,
        })
    };
    let plans: Vec<_> = files.instances()?.iter().map(plan).collect::<Result<_>>()?;
    if survey.is_none() {
        eprintln!(
            "note: with no --facts, the checks and the expressions that use facts are left out"
        );
    }
    output.print(&plans, || {
        let mut text = String::new();
        for Plan { name, product, version, components, checks } in &plans {
            let _ = writeln!(text, "{name} is {product} {version}");
            for Planned { name, chart, depends_on, data_plane, values } in components {
                let plane = if *data_plane { ", in the data plane" } else { "" };
                let after = if depends_on.is_empty() {
                    String::new()
                } else {
                    format!(", after {}", depends_on.join(" and "))
                };
                let _ = writeln!(text, "  {name}: {chart}{plane}{after}");
                text.extend(values.iter().map(|(path, value)| format!("    {path}: {value}\n")));
            }
            text.extend(checks.iter().map(|finding| format!("  {finding}\n")));
        }
        text
    })
}

//! `farside release build`: the pinned programs, an agent, the operator, and the user's images and manifests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use farside_api::release::{File, Manifests, Part, ReleaseSpec};
use farside_api::{ObjectRef, kinds};
use farside_artifacts::{Program, Programs, Supply, busybox_image};
use farside_node::{PAUSE_IMAGE, write_private};
use serde_json::json;

use super::contents::Contents;
use super::{Folder, operator};
use crate::commands::controllers::TOOLS;
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// The Release's name
    name: String,
    #[command(flatten)]
    folder: Folder,
    /// The farside binary that nodes run [default: this one]
    #[arg(long, value_name = "FILE")]
    agent: Option<PathBuf>,
    /// That binary's version
    #[arg(long, value_name = "VERSION", default_value = env!("CARGO_PKG_VERSION"))]
    agent_version: String,
    /// The minor version of Kubernetes: 1.32, 1.33 or 1.34 [default: 1.34]
    #[arg(long, value_name = "MINOR", env = "FARSIDE_KUBERNETES")]
    kubernetes: Option<String>,
    /// The minor version of etcd: 3.4, or on Debian 3.5 [default: the newest]
    #[arg(long, value_name = "MINOR", env = "FARSIDE_ETCD")]
    etcd: Option<String>,
    /// Its place among Releases; a node refuses a lower one than it has run [default: the time, in seconds]
    #[arg(long, value_parser = clap::value_parser!(u64).range(..1 << 53))]
    serial: Option<u64>,
    #[command(flatten)]
    contents: Contents,
    /// Leave out the operator, and Nephio's CRDs
    #[arg(long)]
    no_operator: bool,
    /// A namespace at the site whose Flux objects act with the operator's own rights; may repeat
    #[arg(long = "trusted-namespace", value_name = "NAMESPACE", conflicts_with = "no_operator")]
    trusted: Vec<String>,
}

pub(super) async fn run(args: Args) -> Result<()> {
    ensure!(
        args.name.split('.').all(farside_api::is_label),
        "a Release's name has lower-case letters, digits, dashes and dots"
    );
    let blobs = args.folder.blobs();
    let add = |name: &str, file: &Path| {
        let (digest, size) =
            blobs.add(file).with_context(|| format!("cannot add {}", file.display()))?;
        anyhow::Ok(File { name: name.into(), digest, size })
    };
    // The user's files come first, so that a slip is found before any download.
    let empty = json!({"version": "", "files": []});
    let mut spec: ReleaseSpec = serde_json::from_value(
        json!({"agent": empty, "etcd": empty, "kubernetes": empty, "runtime": empty}),
    )?;
    args.contents.add_to(&mut spec, add)?;

    let wanted =
        [&[Program::Etcd, Program::Busybox][..], &Program::KUBERNETES, &Program::RUNTIME, &TOOLS]
            .concat();
    let minors = [
        (Program::ApiServer, &args.kubernetes),
        (Program::Kubelet, &args.kubernetes),
        (Program::Etcd, &args.etcd),
    ];
    let minors: Vec<_> =
        minors.iter().filter_map(|(program, minor)| Some((*program, minor.as_deref()?))).collect();
    let programs = Programs::get_with(&Supply::of_this_machine()?, &wanted, &minors).await?;
    let part = |members: &[Program]| {
        let mut files = BTreeMap::new();
        for program in members {
            files.extend(programs.files(*program)?);
        }
        let files = files.iter().map(|(name, file)| add(name, file)).collect::<Result<_>>()?;
        anyhow::Ok(Part {
            version: programs.version(members[0])?.unwrap_or_else(|| "unknown".into()),
            files,
        })
    };
    let pause = busybox_image(PAUSE_IMAGE, &std::fs::read(programs.path(Program::Busybox)?)?)?;
    let add_made = |name: &str, content: Vec<u8>| {
        let file = write_private(args.folder.dir.join("made"), content)?;
        let added = add(name, &file);
        std::fs::remove_file(file).map_err(Into::into).and(added)
    };
    let agent = args.agent.map_or_else(std::env::current_exe, Ok)?;
    let mut images = vec![add_made(PAUSE_IMAGE, pause)?];
    if !args.no_operator {
        images.push(add_made(
            &operator::operator_image(&args.name),
            crate::commands::image::build(&agent, &programs)?
                .archive(&operator::operator_image(&args.name))?,
        )?);
        let file = add_made(
            "farside-operator.yaml",
            operator::manifests(&args.name, &args.trusted, &programs).await?.into(),
        )?;
        spec.manifests.insert(0, Manifests { stage: operator::STAGE, file });
    }
    images.append(&mut spec.images);
    let spec = ReleaseSpec {
        serial: args.serial.unwrap_or_else(|| jiff::Timestamp::now().as_second().unsigned_abs()),
        agent: Part {
            version: args.agent_version,
            files: vec![add(ReleaseSpec::AGENT_FILE, &agent)?],
        },

        etcd: part(&[Program::Etcd])?,
        kubernetes: part(&Program::KUBERNETES)?,
        runtime: part(&Program::RUNTIME)?,
        images,
        ..spec
    };

    args.folder
        .write(&ObjectRef::new(kinds::RELEASE, "", &args.name).manifest(json!({"spec": spec})))?;
    print(&format!(
        "Built {} in {}, with Kubernetes {}; sign it next",
        args.name,
        args.folder.dir.display(),
        spec.kubernetes.version
    ))
}

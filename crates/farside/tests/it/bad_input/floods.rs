//! One tenant asks for far more than a hub can do at once, and another is still served.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use farside_api::kinds;
use farside_artifacts::Program;
use serde_json::json;

use crate::bare::Bare;
use crate::harness::{Case, eventually, logged, pinned, until};
use crate::manifests::*;

/// Puts a kustomize in `bin` that builds a folder `flood` only for a line written to the result.
/// It notes each such build in the file `through`, and any other in `passed`.
async fn gate_kustomize(folder: &Path) -> File {
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in */flood) read line <'{at}/gate'; echo >>'{at}/through';; *) : >'{at}/passed';; esac\nexec '{}' \"$@\"\n",
        pinned(Program::Kustomize).await.display(),
        at = folder.display(),
    );
    tree(&[("bin/kustomize", script)]).write_to(folder).unwrap();
    std::fs::set_permissions(folder.join("bin/kustomize"), Permissions::from_mode(0o755)).unwrap();
    let owner = rustix::fs::Mode::RWXU;
    rustix::fs::mkfifoat(rustix::fs::CWD, folder.join("gate"), owner).unwrap();
    File::options().read(true).write(true).open(folder.join("gate")).unwrap()
}

#[tokio::test]
async fn a_flood_of_packages_from_git_does_not_hold_up_another_tenants() {
    let case = Case::new("package-flood").await;
    let bare = Bare::start("package-flood").await;
    let mut gate = gate_kustomize(&bare.folder).await;
    let (_hub, log) = bare.start_hub("--engine off --programs .");
    logged(&log, "the engine is off").await;
    let files = ["flood/a.yaml", "other/a.yaml"].map(|path| (path, config_map("a", "1")));
    let commit = case.origin.commit("git/package-flood", "main", &tree(&files)).unwrap();
    let builds =
        || bare.folder.join("hub/package-scratch/kustomize").read_dir().map_or(0, Iterator::count);
    // Gives the last of them, once each has been fetched and lacks only its turn at kustomize.
    let order = async |tenant: &str, count: usize| {
        let before = builds();
        let mut last = bare.put(&object(&kinds::NAMESPACE, tenant, json!({}))).await;
        let git =
            json!({"url": case.origin.url("git/package-flood"), "ref": commit, "path": tenant});
        let rest =
            json!({"metadata": {"namespace": tenant}, "spec": {"application": "a", "git": git}});
        for at in 0..count {
            last = bare.put(&object(&kinds::APP_PACKAGE, &format!("a-{at}"), rest.clone())).await;
        }
        eventually("all are fetched", async || builds() == before + count).await;
        last
    };
    let places = 2 * std::thread::available_parallelism().unwrap().get();
    let queued = places + 40;
    order("flood", places + queued).await;
    let other = order("other", 1).await;

    // One at a time, so that no more go through than have had a place.
    let through = || std::fs::read(bare.folder.join("through")).unwrap_or_default().len();
    let mut allowed = 0;
    eventually("the other tenant has a turn", async || {
        if through() == allowed {
            allowed += gate.write(b"\n").unwrap();
        }
        bare.folder.join("passed").exists()
    })
    .await;
    assert!(through() < queued, "{} of the flood's went first", through());
    until(&bare.cluster, &other, |found| found.unwrap().at("/status/contents").is_some()).await;
}

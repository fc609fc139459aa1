//! What each version of the stored formats looks like, in `formats`, must open whole.

use std::path::{Path, PathBuf};

use farside_api::{Object, ObjectRef, kinds};
use farside_manifest::{Tree, leaves};
use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::bare::Bare;
use crate::harness::{FARSIDE, failed, logged, succeeded};

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../formats/1").join(name)
}

fn unpacked(name: &str) -> Tree {
    Tree::unpack(&std::fs::read(sample(name)).unwrap()).unwrap()
}

/// The samples are compressed, which the files that they stand for are not.
fn write_plain(packed: &[u8], file: &Path) {
    std::io::copy(
        &mut flate2::read::GzDecoder::new(packed),
        &mut std::fs::File::create(file).unwrap(),
    )
    .unwrap();
}

fn description(backup: &Path) -> Value {
    let mut archive = tar::Archive::new(std::fs::File::open(backup).unwrap());
    serde_json::from_reader(archive.entries().unwrap().next().unwrap().unwrap()).unwrap()
}

/// Gives its complaint, which comes before it has begun to serve.
async fn refusal_of_a_hub(bare: &Bare) -> String {
    let (mut hub, log) = bare.start_hub("--engine off");
    let ended = tokio::time::timeout(crate::harness::TIMEOUT, hub.wait()).await.unwrap();
    assert_eq!(ended.unwrap().code(), Some(1));
    std::fs::read_to_string(log).unwrap()
}

/// What is said of the CRD that `make_a_crd_later` leaves.
pub const LATER_CRD: [&str; 2] = ["sites.farside.dev has the field .spec.rack", "a later Farside"];

pub async fn make_a_crd_later(bare: &Bare) -> Object {
    let crd = ObjectRef::new(kinds::CRD, "", "sites.farside.dev");
    let path = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/rack";
    let field = json!([{"op": "add", "path": path, "value": {"type": "string"}}]);
    bare.cluster.json_patch("test", &crd, field).await.unwrap()
}

#[tokio::test]
async fn resources_keep_every_field_and_a_later_crd_is_left_alone() {
    let bare = Bare::start("stored-resources").await;
    succeeded(bare.farside("install"));
    let files = unpacked("resources.tar.gz");
    assert!(files.under("").count() > 20);
    for (_, text) in files.under("") {
        let stored: Value = serde_json::from_slice(text).unwrap();
        let object = Object::from_value(stored.clone()).unwrap();
        let name = object.object_ref();
        if !name.namespace.is_empty() {
            bare.cluster
                .apply(
                    "test",
                    &ObjectRef::new(kinds::NAMESPACE, "", &name.namespace).manifest(json!({})),
                )
                .await
                .unwrap();
        }
        bare.cluster.create(&object).await.unwrap();
        if let Some(status) = stored.get("status") {
            bare.cluster.merge_patch_status(&name, &json!({"status": status})).await.unwrap();
        }
        let read = json!(bare.cluster.get(&name).await.unwrap());
        let read = leaves(&read);
        for (path, leaf) in leaves(&stored) {
            assert_eq!(
                read.get(&path).map(|read_leaf| read_leaf.value),
                Some(leaf.value),
                "{name}: {path}"
            );
        }
    }

    let later = make_a_crd_later(&bare).await;
    assert_contains(&failed(bare.farside("install")), &LATER_CRD);
    assert_contains(&refusal_of_a_hub(&bare).await, &LATER_CRD);
    assert_eq!(
        bare.cluster.get(&later.object_ref()).await.unwrap().unwrap().body["spec"],
        later.body["spec"]
    );
}

#[tokio::test]
async fn a_backup_and_a_store_open_whole_and_later_ones_are_left_alone() {
    let bare = Bare::start("stored-hub").await;
    let file = |name: &str| bare.folder.join(name);
    let store = bare.folder.join("hub");
    write_plain(&std::fs::read(sample("backup.tar.gz")).unwrap(), &file("old.tar"));
    let old = description(&file("old.tar"));
    let is_whole = |new: &str| {
        succeeded(bare.farside(&format!("hub backup --out {new}")));
        let new = description(&file(new));
        assert_eq!(new["blobs"], old["blobs"]);
        let names = |all: &Value| {
            Vec::from_iter(all["objects"].as_array().unwrap().iter().map(ObjectRef::from_manifest))
        };
        let new = names(&new);
        let mut lost = names(&old);
        lost.retain(|path| !new.contains(path));
        assert_eq!(lost, []);
    };

    let mut restore = tokio::process::Command::from(bare.command("hub restore --from old.tar"));
    let log = std::fs::File::create(file("log/restore.log")).unwrap();
    let mut restore = restore.stderr(log).kill_on_drop(true).spawn().unwrap();
    logged(&file("log/restore.log"), "Now start the hub").await;
    let (mut hub, _) = bare.start_hub("--engine off");
    assert!(restore.wait().await.unwrap().success());
    is_whole("restored.tar");

    hub.kill().await.unwrap();
    std::fs::remove_dir_all(&store).unwrap();
    unpacked("store.tar.gz").write_to(&store).unwrap();
    let (mut hub, log) = bare.start_hub("--engine off");
    logged(&log, "the engine is off").await;
    is_whole("stored.tar");

    hub.kill().await.unwrap();
    std::fs::rename(store.join("releases/v1"), store.join("releases/v2")).unwrap();
    let before = Tree::read_folder(&store).unwrap();
    assert_contains(&refusal_of_a_hub(&bare).await, &["a later Farside wrote", "releases/v2"]);
    assert!(Tree::read_folder(&store).unwrap() == before);

    let mut later = Tree::default();
    later.insert("backup.v2.json", "{}").unwrap();
    write_plain(&later.pack().unwrap(), &file("later.tar"));
    assert_contains(
        &failed(bare.farside("hub restore --from later.tar")),
        &["later.tar", "a later Farside"],
    );
}

#[test]
fn a_release_file_opens_whole_and_a_later_one_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let farside = |line: &str| {
        std::process::Command::new(FARSIDE)
            .current_dir(&folder)
            .args(line.split(' '))
            .output()
            .unwrap()
    };
    write_plain(&std::fs::read(sample("release.tar.gz")).unwrap(), &folder.path().join("old.tar"));
    succeeded(farside("release import old.tar --dir own"));
    assert!(Tree::read_folder(&folder.path().join("own")).unwrap() == unpacked("release.tar.gz"));

    let file = folder.path().join("own/release.yaml");
    let later =
        std::fs::read_to_string(&file).unwrap().replace("farside.dev/v1alpha1", "farside.dev/v2");
    std::fs::write(&file, &later).unwrap();
    succeeded(farside("release keygen key"));
    assert_contains(
        &failed(farside("release sign --dir own --key key")),
        &["release.yaml", "a later Farside"],
    );
    assert_eq!(std::fs::read_to_string(file).unwrap(), later);
}

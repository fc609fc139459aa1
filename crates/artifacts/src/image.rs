//! Container images, assembled with no container engine and no registry.

use std::io;
use std::path::Path;

use farside_api::sha256_hex;
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

const APPLETS: &[&str] = &[
    "cat", "date", "echo", "env", "false", "grep", "hostname", "httpd", "kill", "ls", "mkdir",
    "nc", "nslookup", "ps", "rm", "sh", "sleep", "tar", "test", "touch", "true", "wget",
];

/// An OCI archive of one image: a static busybox that sleeps unless told otherwise.
pub fn busybox_image(name: &str, busybox: &[u8]) -> io::Result<Vec<u8>> {
    let mut layer = Builder::new(Vec::new());
    layer.append_data(&mut header(EntryType::Directory, 0o755, 0), "bin", io::empty())?;
    layer.append_data(&mut header(EntryType::Directory, 0o1777, 0), "tmp", io::empty())?;
    add_file(&mut layer, "bin/busybox", busybox)?;
    for applet in APPLETS {
        layer.append_link(
            &mut header(EntryType::Symlink, 0o777, 0),
            format!("bin/{applet}"),
            "busybox",
        )?;
    }

    image(name, &layer.into_inner()?, json!({"Env": ["PATH=/bin"], "Cmd": ["sleep", "2147483647"]}))
}

/// An OCI archive of a farside binary, with the libraries that this one has loaded, and `files` at
/// their paths.
pub fn farside_image(name: &str, farside: &Path, files: &[(String, &Path)]) -> io::Result<Vec<u8>> {
    let mut layer = Builder::new(Vec::new());
    add_file(&mut layer, "bin/farside", &std::fs::read(farside)?)?;
    // A gNMIc Cluster's pods run this, whichever image they have.
    layer.append_link(&mut header(EntryType::Symlink, 0o777, 0), "app/gnmic", "/bin/farside")?;
    for (path, file) in files {
        add_file(&mut layer, path, &std::fs::read(file)?)?;
    }
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let libraries: std::collections::BTreeSet<_> =
        maps.lines().filter_map(|line| Some(&line[line.find('/')?..])).collect();
    for library in libraries {
        // A program asks for libc.so.6, or libgcc_s.so.1, whatever the file behind that is called.
        if let Some((stem, version)) =
            library.rsplit('/').next().and_then(|name| name.split_once(".so."))
        {
            let major = version.split('.').next().unwrap_or(version);
            let stem =
                if stem.starts_with("ld-") { stem } else { stem.split('-').next().unwrap_or(stem) };
            add_file(&mut layer, &format!("lib64/{stem}.so.{major}"), &std::fs::read(library)?)?;
        }
    }
    let run = json!({"Env": ["PATH=/bin", "LD_LIBRARY_PATH=/lib64"], "Entrypoint": ["farside"], "User": "65532"});
    image(name, &layer.into_inner()?, run)
}

/// `run` is the image's settings for its containers.
fn image(name: &str, layer: &[u8], run: Value) -> io::Result<Vec<u8>> {
    let mut archive = Builder::new(Vec::new());
    let layer = add_blob(&mut archive, "layer.v1.tar", layer)?;
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": run,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let config = add_blob(&mut archive, "config.v1+json", config.to_string().as_bytes())?;
    let manifest = json!({"schemaVersion": 2, "config": config, "layers": [layer]});
    let mut manifest = add_blob(&mut archive, "manifest.v1+json", manifest.to_string().as_bytes())?;
    manifest["annotations"] = json!({"io.containerd.image.name": name});
    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    add_file(&mut archive, "index.json", index.to_string().as_bytes())?;
    add_file(&mut archive, "oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    archive.into_inner()
}

/// Adds a blob and returns its descriptor.
fn add_blob(archive: &mut Builder<Vec<u8>>, media_type: &str, bytes: &[u8]) -> io::Result<Value> {
    let hex = sha256_hex(bytes);
    add_file(archive, &format!("blobs/sha256/{hex}"), bytes)?;
    let media_type = format!("application/vnd.oci.image.{media_type}");
    Ok(json!({"mediaType": media_type, "digest": format!("sha256:{hex}"), "size": bytes.len()}))
}

fn add_file(archive: &mut Builder<Vec<u8>>, path: &str, bytes: &[u8]) -> io::Result<()> {
    archive.append_data(&mut header(EntryType::Regular, 0o755, bytes.len()), path, bytes)
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header
}

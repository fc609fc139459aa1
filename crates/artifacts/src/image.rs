//! Container images, assembled with no container engine and no registry.

use std::io::{self, Write};
use std::path::Path;

use farside_api::{Digest, sha256_hex};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use crate::Blobs;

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
        add_link(&mut layer, &format!("bin/{applet}"), "busybox")?;
    }

    Image::new(layer.into_inner()?, json!({"Env": ["PATH=/bin"], "Cmd": ["sleep", "2147483647"]}))
        .archive(name)
}

/// A farside binary, with the libraries that this one has loaded, and `files` at their paths.
pub fn farside_image(farside: &Path, files: &[(String, &Path)]) -> io::Result<Image> {
    let mut layer = Builder::new(Vec::new());
    add_file(&mut layer, "bin/farside", &std::fs::read(farside)?)?;
    // A gNMIc Cluster's pods run this, whichever image they have.
    add_link(&mut layer, "app/gnmic", "/bin/farside")?;
    for (path, file) in files {
        add_file(&mut layer, path, &std::fs::read(file)?)?;
    }
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let libraries: std::collections::BTreeSet<_> =
        maps.lines().filter_map(|line| Some(&line[line.find('/')?..])).collect();
    for library in libraries {
        // A program asks for libc.so.6, or libgcc_s.so.1, whatever the file behind that is called.
        let name = library.rsplit('/').next().unwrap_or_default();
        if let Some((stem, version)) = name.split_once(".so.") {
            let major = version.split('.').next().unwrap_or(version);
            let stem =
                if stem.starts_with("ld-") { stem } else { stem.split('-').next().unwrap_or(stem) };
            add_file(&mut layer, &format!("lib64/{stem}.so.{major}"), &std::fs::read(library)?)?;
        }
    }
    let run = json!({"Env": ["PATH=/bin", "LD_LIBRARY_PATH=/lib64"], "Entrypoint": ["farside"], "User": "65532"});
    Ok(Image::new(layer.into_inner()?, run))
}

/// An image of one layer.
pub struct Image {
    pub layer: Vec<u8>,
    pub config: Vec<u8>,
    pub manifest: Vec<u8>,
}

fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": format!("application/vnd.oci.image.{media_type}"), "digest": Digest::sha256(bytes), "size": bytes.len()})
}

impl Image {
    pub const MEDIA_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

    /// `run` is the `config` field of its configuration: Env, Cmd and so on.
    fn new(layer: Vec<u8>, run: Value) -> Self {
        let entry = descriptor("layer.v1.tar", &layer);
        let config = json!({"architecture": "amd64", "os": "linux", "config": run, "rootfs": {"type": "layers", "diff_ids": [entry["digest"]]}});
        let config = config.to_string().into_bytes();
        let manifest = json!({"schemaVersion": 2, "mediaType": Self::MEDIA_TYPE, "config": descriptor("config.v1+json", &config), "layers": [entry]});
        Self { layer, config, manifest: manifest.to_string().into() }
    }

    /// As an OCI archive.
    pub fn archive(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut archive = Builder::new(Vec::new());
        for blob in [&self.layer, &self.config, &self.manifest] {
            add_file(&mut archive, &format!("blobs/sha256/{}", sha256_hex(blob)), blob)?;
        }
        write_index(archive, name, descriptor("manifest.v1+json", &self.manifest))
    }
}

impl Blobs {
    /// Writes an image that it holds as an OCI archive.
    pub fn export(&self, root: &Digest, name: &str, to: impl Write) -> io::Result<()> {
        let missing = |digest: &Digest| io::Error::other(format!("the image lacks {digest}"));
        let mut archive = Builder::new(to);
        for digest in self.image(root).map_err(|digest| missing(&digest))? {
            let path = format!("blobs/sha256/{}", digest.hex());
            archive.append_path_with_name(self.path(&digest), path)?;
        }
        let media_type = self.manifest(root).ok_or_else(|| missing(root))?.media_type;
        write_index(archive, name, json!({"mediaType": media_type, "digest": root, "size": self.path(root).metadata()?.len()})).map(drop)
    }
}

fn write_index<W: Write>(mut archive: Builder<W>, name: &str, mut root: Value) -> io::Result<W> {
    root["annotations"] = json!({"io.containerd.image.name": name});
    let index = json!({"schemaVersion": 2, "manifests": [root]});
    add_file(&mut archive, "index.json", index.to_string().as_bytes())?;
    add_file(&mut archive, "oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    archive.into_inner()
}

fn add_file(archive: &mut Builder<impl Write>, path: &str, bytes: &[u8]) -> io::Result<()> {
    archive.append_data(&mut header(EntryType::Regular, 0o755, bytes.len()), path, bytes)
}

fn add_link(archive: &mut Builder<impl Write>, path: &str, target: &str) -> io::Result<()> {
    archive.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header
}

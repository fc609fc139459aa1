//! Debian's mirrors: which ones this machine uses, and what replaced a build that is gone.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::catalog::Pin;
use super::download::MirrorClient;
use super::find_on_path;

/// Debian's binaries need the C library of this release or a later one.
const OLDEST_RELEASE: u32 = 12;
const INDEX: &str = "main/binary-amd64/Packages.xz";

/// The mirrors in apt's sources; none unless this is Debian.
pub(super) fn configured_mirrors() -> Vec<String> {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let mut files = vec![PathBuf::from("/etc/apt/sources.list")];
    let entries = fs::read_dir("/etc/apt/sources.list.d").into_iter().flatten().flatten();
    files.extend(entries.map(|entry| entry.path()));
    files.retain(|file| file.extension().is_some_and(|ext| ext == "list" || ext == "sources"));
    files.sort();
    let sources: Vec<_> = files.iter().filter_map(|file| fs::read_to_string(file).ok()).collect();
    let open_list = |uri: String| match uri.strip_prefix("mirror+file:") {
        Some(list) => {
            let list = fs::read_to_string(list).unwrap_or_default();
            list.lines().filter_map(|line| Some(line.split_whitespace().next()?.into())).collect()
        }
        None => vec![uri],
    };
    let uris = mirrors_in(&release, &sources.join("\n\n")).into_iter().flat_map(open_list);
    uris.filter(|uri| uri.starts_with("http")).collect()
}

/// The addresses that serve this release's `main`, from sources in either of apt's formats.
fn mirrors_in(os_release: &str, sources: &str) -> Vec<String> {
    let os_field = |key: &str| {
        os_release
            .lines()
            .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.trim_matches('"')))
    };
    let version = os_field("VERSION_ID").and_then(|id| id.parse::<u32>().ok());
    let too_old = version.is_some_and(|version| version < OLDEST_RELEASE);
    if os_field("ID") != Some("debian") || too_old {
        return Vec::new();
    }
    let is_our_suite = |suite: &str| {
        Some(suite) == os_field("VERSION_CODENAME")
            || ["oldstable", "stable", "testing", "unstable", "sid"].contains(&suite)
    };

    let mut found = Vec::new();
    for line in sources.lines().filter_map(|line| line.trim().strip_prefix("deb ")) {
        let words: Vec<_> = line.rsplit(']').next().unwrap_or(line).split_whitespace().collect();
        if let [uri, suite, components @ ..] = words.as_slice()
            && is_our_suite(suite)
            && components.contains(&"main")
        {
            found.push((*uri, *suite));
        }
    }
    for stanza in sources.split("\n\n") {
        let words = |key| field(stanza, key).unwrap_or_default().split_whitespace();
        if let Some(suite) = words("Suites").find(|suite| is_our_suite(suite))
            && words("Components").any(|component| component == "main")
            && field(stanza, "Enabled") != Some("no")
        {
            found.extend(words("URIs").map(|uri| (uri, suite)));
        }
    }
    // Other vendors call their suites `stable` too, so those that name the release win.
    let is_exact = |(_, suite): &(&str, &str)| Some(*suite) == os_field("VERSION_CODENAME");
    if found.iter().any(is_exact) {
        found.retain(is_exact);
    }
    found.into_iter().map(|(uri, _)| uri.into()).collect()
}

fn field<'a>(stanza: &'a str, key: &str) -> Option<&'a str> {
    stanza.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

/// The suite's current build of `package`, by a chain of hashes from Debian's signature.
pub(super) async fn current_build(
    mirror: &MirrorClient<'_>,
    keyring: &Path,
    suite: &str,
    package: &str,
    work: &Path,
) -> Result<Pin> {
    let fetch = async |name: &str, sha256: Option<&str>| {
        let path = format!("dists/{suite}/{name}");
        let file = work.join(name.replace('/', "_"));
        let is_found = mirror.fetch(&path, sha256, &file).await?;
        ensure!(is_found, "the mirror has neither the pinned build nor {path}");
        Ok(file)
    };
    let release = signed_text(&fetch("InRelease", None).await?, keyring)?;
    let codename = field(&release, "Codename");
    ensure!(codename == Some(suite), "the mirror's index for {suite} is another suite's");
    let sha256 =
        release.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [hash, _, INDEX] if hash.len() == 64 => Some(hash),
            _ => None,
        });
    let index =
        fetch(INDEX, Some(sha256.with_context(|| format!("{suite} lists no {INDEX}"))?)).await?;
    let mut packages = String::new();
    liblzma::read::XzDecoder::new(fs::File::open(index)?).read_to_string(&mut packages)?;
    let stanzas = packages.split("\n\n").filter(|stanza| field(stanza, "Package") == Some(package));
    let build = stanzas.last().and_then(|last| field(last, "Filename").zip(field(last, "SHA256")));
    let (file, sha256) =
        build.with_context(|| format!("Debian {suite} no longer has {package}"))?;
    Ok(Pin { suite: Some(suite.into()), file: file.into(), sha256: sha256.into() })
}

/// The text that a key of `keyring` signed, by the verifier that apt itself uses.
fn signed_text(signed: &Path, keyring: &Path) -> Result<String> {
    let text = signed.with_extension("verified");
    let verify = |verifier, options: &[&str]| {
        let mut command = Command::new(verifier);
        command.args(options).arg("--keyring").arg(keyring);
        command.arg("--output").arg(&text).arg(signed).output()
    };
    let is_valid = if let Some(gpgv) = find_on_path("gpgv") {
        // Debian signs with several keys, and gpgv fails if it lacks any. One good one is enough.
        let status = String::from_utf8(verify(gpgv, &["--status-fd", "1"])?.stdout)?;
        let has_status =
            |word: &str| status.lines().any(|line| line.starts_with(&format!("[GNUPG:] {word} ")));
        has_status("GOODSIG") && !has_status("BADSIG") && !has_status("ERROR")
    } else if let Some(sqv) = find_on_path("sqv") {
        verify(sqv, &["--cleartext"])?.status.success()
    } else {
        bail!(
            "the pinned build is gone, and checking its successor needs gpgv or sqv; install one"
        );
    };
    ensure!(is_valid, "the mirror's index is not signed by a key in {}", keyring.display());
    Ok(fs::read_to_string(text)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_mirrors_of_this_release() {
        let debian = "ID=debian\nVERSION_ID=\"12\"\nVERSION_CODENAME=bookworm";
        let stanza =
            "Types: deb\nURIs: http://a.test\nSuites: bookworm bookworm-updates\nComponents: main";
        let disabled = format!("{stanza}\nEnabled: no");
        let with_options = "deb [arch=amd64 signed-by=k] http://b.test bookworm contrib main";
        let with_vendor = "deb http://vendor.test stable main\ndeb http://c.test bookworm main";
        let unusable =
            "# deb http://e.test bookworm main\ndeb http://f.test bookworm-security main";
        for (release, sources, expected) in [
            (debian, stanza, vec!["http://a.test"]),
            (debian, &disabled, vec![]),
            (debian, with_options, vec!["http://b.test"]),
            (debian, with_vendor, vec!["http://c.test"]),
            (debian, "deb http://d.test stable main", vec!["http://d.test"]),
            (debian, unusable, vec![]),
            ("ID=ubuntu\nID_LIKE=debian\nVERSION_CODENAME=bookworm", stanza, vec![]),
            ("ID=debian\nVERSION_ID=\"11\"\nVERSION_CODENAME=bookworm", stanza, vec![]),
        ] {
            assert_eq!(mirrors_in(release, sources), expected, "{sources}");
        }
    }
}

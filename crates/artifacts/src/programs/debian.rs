//! Debian's mirrors: which ones this machine uses, and what replaced a build that is gone.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::catalog::Pin;
use super::download::{Downloader, Outcome};
use super::find_on_path;

/// Debian's binaries need the C library of this release or a later one.
const OLDEST_RELEASE: u32 = 12;
const INDEX: &str = "main/binary-amd64/Packages.xz";

/// The mirrors in apt's sources; none unless this is Debian.
pub(super) fn configured_mirrors() -> Vec<String> {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let mut files = vec!["/etc/apt/sources.list".into()];
    files.extend(
        fs::read_dir("/etc/apt/sources.list.d").into_iter().flatten().flatten().map(|e| e.path()),
    );
    files.retain(|file: &std::path::PathBuf| {
        file.extension().is_some_and(|e| e == "list" || e == "sources")
    });
    files.sort();
    let sources: Vec<_> = files.iter().filter_map(|file| fs::read_to_string(file).ok()).collect();
    let open_list = |uri: String| match uri.strip_prefix("mirror+file:") {
        Some(list) => {
            let list = fs::read_to_string(list).unwrap_or_default();
            list.lines()
                .filter_map(|line| line.split_whitespace().next())
                .map(String::from)
                .collect()
        }
        None => vec![uri],
    };
    let uris = mirrors_in(&release, &sources.join("\n\n")).into_iter().flat_map(open_list);
    uris.filter(|uri| uri.starts_with("http")).collect()
}

/// The addresses that serve this release's `main`, from sources in either of apt's formats.
fn mirrors_in(os_release: &str, sources: &str) -> Vec<String> {
    let fact = |key: &str| {
        os_release
            .lines()
            .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.trim_matches('"')))
    };
    let too_old = fact("VERSION_ID")
        .and_then(|id| id.parse::<u32>().ok())
        .is_some_and(|id| id < OLDEST_RELEASE);
    if fact("ID") != Some("debian") || too_old {
        return Vec::new();
    }
    let is_ours = |suite: &str| {
        Some(suite) == fact("VERSION_CODENAME")
            || ["oldstable", "stable", "testing", "unstable", "sid"].contains(&suite)
    };
    // Other vendors call their suites `stable` too, so those that name the release go first.
    let mut found: Vec<(bool, String)> = Vec::new();
    let mut note =
        |uri: &str, suite: &str| found.push((Some(suite) != fact("VERSION_CODENAME"), uri.into()));
    for line in sources.lines().filter_map(|line| line.trim().strip_prefix("deb ")) {
        let words: Vec<_> = line.rsplit(']').next().unwrap_or(line).split_whitespace().collect();
        if let [uri, suite, components @ ..] = words.as_slice()
            && is_ours(suite)
            && components.contains(&"main")
        {
            note(uri, suite);
        }
    }
    for stanza in sources.split("\n\n") {
        let words = |key| field(stanza, key).unwrap_or_default().split_whitespace();
        if let Some(suite) = words("Suites").find(|suite| is_ours(suite))
            && words("Components").any(|component| component == "main")
            && field(stanza, "Enabled") != Some("no")
        {
            words("URIs").for_each(|uri| note(uri, suite));
        }
    }
    found.sort_by_key(|(vague, _)| *vague);
    let has_exact = found.first().is_some_and(|(vague, _)| !vague);
    found.into_iter().filter(|(vague, _)| !(has_exact && *vague)).map(|(_, uri)| uri).collect()
}

fn field<'a>(stanza: &'a str, key: &str) -> Option<&'a str> {
    stanza.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

/// The suite's current build of `package`, by a chain of hashes from Debian's signature.
pub(super) async fn successor(
    downloader: &Downloader,
    mirror: &str,
    keyring: &Path,
    suite: &str,
    package: &str,
    work: &Path,
) -> Result<Pin> {
    let fetch = async |name: &str, sha256: Option<&str>| {
        let (path, file) = (format!("dists/{suite}/{name}"), work.join(name.replace('/', "_")));
        let outcome = downloader.fetch(mirror, &path, sha256, &file).await?;
        ensure!(outcome == Outcome::Fetched, "the mirror has neither the pinned build nor {path}");
        Ok(file)
    };
    let release = signed_text(&fetch("InRelease", None).await?, keyring)?;
    ensure!(
        field(&release, "Codename") == Some(suite),
        "the mirror's index for {suite} is another suite's"
    );
    let sha256 =
        release.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [hash, _, INDEX] if hash.len() == 64 => Some(hash),
            _ => None,
        });
    let index =
        fetch(INDEX, Some(sha256.with_context(|| format!("{suite} lists no {INDEX}"))?)).await?;
    let mut packages = String::new();
    liblzma::read::XzDecoder::new(fs::File::open(index)?).read_to_string(&mut packages)?;
    let stanza =
        packages.split("\n\n").filter(|stanza| field(stanza, "Package") == Some(package)).last();
    match stanza.map(|stanza| (field(stanza, "Filename"), field(stanza, "SHA256"))) {
        Some((Some(file), Some(sha256))) => {
            Ok(Pin { suite: Some(suite.into()), file: file.into(), sha256: sha256.into() })
        }
        _ => bail!("Debian {suite} no longer has {package}"),
    }
}

/// The text that a key of `keyring` signed, by the verifier that apt itself uses.
fn signed_text(signed: &Path, keyring: &Path) -> Result<String> {
    let text = signed.with_extension("verified");
    let verify = |verifier, options: &[&str]| {
        Command::new(verifier)
            .args(options)
            .arg("--keyring")
            .arg(keyring)
            .arg("--output")
            .arg(&text)
            .arg(signed)
            .output()
    };
    let good = if let Some(gpgv) = find_on_path("gpgv") {
        // Debian signs with several keys, and gpgv fails if it lacks any. One good one is enough.
        let status = String::from_utf8(verify(gpgv, &["--status-fd", "1"])?.stdout)?;
        let says =
            |word: &str| status.lines().any(|line| line.starts_with(&format!("[GNUPG:] {word} ")));
        says("GOODSIG") && !says("BADSIG") && !says("ERROR")
    } else if let Some(sqv) = find_on_path("sqv") {
        verify(sqv, &["--cleartext"])?.status.success()
    } else {
        bail!(
            "the pinned build is gone, and checking its successor needs gpgv or sqv; install one"
        );
    };
    ensure!(good, "the mirror's index is not signed by a key in {}", keyring.display());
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
        for (release, sources, expected) in [
            (debian, stanza, vec!["http://a.test"]),
            (debian, &disabled, vec![]),
            (
                debian,
                "deb [arch=amd64 signed-by=k] http://b.test bookworm contrib main",
                vec!["http://b.test"],
            ),
            (
                debian,
                "deb http://vendor.test stable main\ndeb http://c.test bookworm main",
                vec!["http://c.test"],
            ),
            (debian, "deb http://d.test stable main", vec!["http://d.test"]),
            (
                debian,
                "# deb http://e.test bookworm main\ndeb http://f.test bookworm-security main",
                vec![],
            ),
            ("ID=ubuntu\nID_LIKE=debian\nVERSION_CODENAME=bookworm", stanza, vec![]),
            ("ID=debian\nVERSION_ID=\"11\"\nVERSION_CODENAME=bookworm", stanza, vec![]),
        ] {
            assert_eq!(mirrors_in(release, sources), expected, "{sources}");
        }
    }
}

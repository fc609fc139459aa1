//! A repository with a branch or a tag for each way of signing, or failing to.

use std::process::Command;

use farside_api::kinds;
use serde_json::json;

use super::{SignedSources, VERIFIED};
use crate::harness::{Case, succeeded};
use crate::long::servers::{folder, program, read, secret};
use crate::manifests::*;

const SCRIPT: &str = r#"
trap 'gpgconf --kill all' EXIT
key() { gpg --batch --passphrase '' "${@:4}" --quick-generate-key "$1@example.org" "$2" cert,sign "$3"; }
fingerprint() { gpg --with-colons --list-keys "$1@" | awk -F: '/^fpr/ {print $10; exit}'; }
key ed ed25519 never; key rsa rsa2048 never; key stranger ed25519 never; key revoked ed25519 never
key sub ed25519 never; gpg --batch --passphrase '' --quick-add-key "$(fingerprint sub)" nistp256 sign never
key expired ed25519 1d --faked-system-time 20200101T000000
printf '#!/bin/sh\nexec gpg --faked-system-time 20200101T010000 "$@"\n' >old-gpg; chmod +x old-gpg
for name in ssh ssh-stranger; do ssh-keygen -q -t ed25519 -N '' -f $name; done

git() { command git -c user.name=Test -c user.email=test@example.org --git-dir="$REPOSITORY" "$@"; }
branch() { git update-ref "refs/heads/$1" "$(git "${@:3}" commit-tree -m "$1" -S"$2" 'main^{tree}')"; }
for name in ed rsa sub stranger revoked; do branch $name $name@; done
branch expired expired@ -c gpg.program="$PWD/old-gpg"
for name in ssh ssh-stranger; do branch $name "$PWD/$name" -c gpg.format=ssh; done
git update-ref refs/heads/altered "$(git cat-file commit ed | sed 's/^ed$/other/' | git hash-object -t commit -w --stdin)"
git tag -m signed -u ed@ signed-tag main
git tag -m both -u ed@ both rsa
git tag -m stranger -u stranger@ strangers-tag ed
git tag -m plain plain-tag ed
git -c gpg.format=ssh tag -m ssh -u "$PWD/ssh" ssh-tag main

sed 's/^:-/-/' "$GNUPGHOME/openpgp-revocs.d/$(fingerprint revoked).rev" | gpg --batch --import
gpg --armor --export ed@ rsa@ sub@ revoked@ expired@ >team.asc
"#;

pub fn sources(case: &Case) -> SignedSources {
    let repository = format!("git/{}", case.name);
    case.origin.commit(&repository, "main", &tree(&[("a.yaml", config_map("a", "1"))])).unwrap();
    let folder = folder(case, &[]);
    // Its socket's path must be short.
    let gnupg = tempfile::tempdir().unwrap();
    let mut script = Command::new("bash");
    script
        .args(["-euc", SCRIPT])
        .current_dir(&folder)
        .env("HOME", &folder)
        .env("GNUPGHOME", gnupg.path());
    script.env("PATH", format!("{}:{}", program("").display(), std::env::var("PATH").unwrap()));
    succeeded(
        script
            .env("REPOSITORY", case.layout.root().join("origin").join(&repository))
            .output()
            .unwrap(),
    );

    let name = format!("{}-keys", case.name);
    let as_saved_on_windows = read(folder.join("team.asc")).replace('\n', "\r\n");
    let keys =
        json!({"team.asc": as_saved_on_windows, "team.sshpub": read(folder.join("ssh.pub"))});
    let spec = |mode: &str, field: &str, reference: &str| json!({"url": case.origin.url(&repository), "ref": {field: reference}, "verify": {"mode": mode, "secretRef": {"name": name}}});
    let bad_commit = "SourceVerified=False/InvalidCommitSignature";
    let mut specs = Vec::from(
        ["ed", "rsa", "sub", "ssh"].map(|branch| (spec("HEAD", "branch", branch), VERIFIED)),
    );
    for branch in ["main", "stranger", "revoked", "expired", "ssh-stranger", "altered"] {
        specs.push((spec("head", "branch", branch), bad_commit));
    }
    specs.extend([
        (spec("Tag", "tag", "signed-tag"), VERIFIED),
        (spec("Tag", "tag", "ssh-tag"), VERIFIED),
        (spec("TagAndHEAD", "tag", "both"), VERIFIED),
        (spec("TagAndHEAD", "tag", "signed-tag"), bad_commit),
        (spec("Tag", "tag", "strangers-tag"), "SourceVerified=False/InvalidTagSignature"),
        (spec("Tag", "tag", "plain-tag"), "SourceVerified=False/InvalidGitObject"),
        (spec("Tag", "branch", "ed"), "SourceVerified=False/InvalidVerificationMode"),
    ]);
    SignedSources { kind: kinds::GIT_REPOSITORY, secrets: vec![secret(&name, keys)], specs }
}

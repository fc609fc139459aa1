//! The hub's stores of what people upload. They lie in its state folder, or in a bucket that its
//! replicas share. The folder then holds copies, under the same names.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farside_api::{Digest, sha256_hex};
use farside_cluster::lease::check_term;
use parking_lot::Mutex;

use crate::bucket::Bucket;
use crate::held_images::MAX_DEPTH;
use crate::{Blobs, digest_of};

/// A file whose name says which bucket the folder's own blobs have been copied to.
const COPIED_TO: &str = "copied-to";

#[derive(Clone)]
pub struct Depot {
    folder: PathBuf,
    shared: Option<Arc<Shared>>,
}

struct Shared {
    bucket: Bucket,
    /// For each copy, when it had last changed as it was found sound. Whoever checks or fetches it
    /// holds that lock.
    copies: Mutex<HashMap<PathBuf, Arc<tokio::sync::Mutex<Option<SystemTime>>>>>,
}

/// The Releases' files, or one namespace's archives or images.
#[derive(Clone)]
pub struct Shelf {
    /// What is added here is the hub's only once it has been [kept](Self::keep).
    pub local: Blobs,
    name: String,
    shared: Option<Arc<Shared>>,
}

impl Depot {
    /// `url` names the bucket. What the folder holds is copied there, the first time.
    pub async fn open(folder: &Path, url: Option<&str>) -> Result<Self> {
        let Some(url) = url else { return Ok(Self { folder: folder.into(), shared: None }) };
        let shared = Shared { bucket: Bucket::open(url).await?, copies: Mutex::default() };
        let depot = Self { folder: folder.into(), shared: Some(shared.into()) };
        let mark = folder.join(format!("{COPIED_TO}-{}", &sha256_hex(url.as_bytes())[..12]));
        if !mark.exists() {
            depot.keep_all().await.with_context(|| format!("cannot copy {}", folder.display()))?;
            std::fs::write(mark, "")?;
        }
        Ok(depot)
    }

    async fn keep_all(&self) -> io::Result<()> {
        let namespaces = self.folder.join("packages").read_dir().into_iter().flatten().flatten();
        let namespaces = namespaces.filter_map(|own| own.file_name().into_string().ok());
        let shelves = namespaces.flat_map(|own| [self.archives(&own), self.images(&own)]);
        for shelf in Vec::from_iter(shelves.chain([self.releases()])) {
            for digest in shelf.local.all() {
                absent_or(shelf.keep(&digest).await)?;
            }
        }
        Ok(())
    }

    fn shelf(&self, name: String) -> Shelf {
        Shelf { local: Blobs::at(&self.folder.join(&name)), name, shared: self.shared.clone() }
    }

    pub fn releases(&self) -> Shelf {
        self.shelf("releases".into())
    }

    pub fn archives(&self, namespace: &str) -> Shelf {
        self.shelf(format!("packages/{namespace}"))
    }

    pub fn images(&self, namespace: &str) -> Shelf {
        self.shelf(format!("packages/{namespace}/images"))
    }
}

/// `None` for a blob that the store lacks, which is not the same as a store that does not answer.
pub fn absent_or<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Shelf {
    pub async fn is_sound(&self, digest: &Digest) -> bool {
        let file = self.local.path(digest);
        let found = tokio::task::spawn_blocking(move || digest_of(&file)).await;
        matches!(found, Ok(Ok((found, _))) if found == *digest)
    }

    /// The blob's file. A copy that is missing or damaged is fetched from the bucket.
    pub async fn get(&self, digest: &Digest) -> io::Result<PathBuf> {
        let file = self.local.path(digest);
        let changed = || file.metadata()?.modified();
        let Some(shared) = &self.shared else { return changed().map(|_| file.clone()) };
        let copy = shared.copies.lock().entry(file.clone()).or_default().clone();
        let mut checked = copy.lock_owned().await;
        if checked.is_some() && *checked == changed().ok() {
            return Ok(file);
        }
        // A large copy may take longer than any one caller waits, so it goes on without them.
        let (shelf, shared, digest) = (self.clone(), shared.clone(), digest.clone());
        let mend = async move {
            if !shelf.is_sound(&digest).await
                && let Err(error) = shared.bucket.download(&shelf.name, &digest, &shelf.local).await
            {
                shared.copies.lock().remove(&file);
                return Err(error);
            }
            *checked = Some(file.metadata()?.modified()?);
            Ok(file)
        };
        tokio::spawn(mend).await?
    }

    /// Makes sure that every replica can get a blob which this one can.
    pub async fn keep(&self, digest: &Digest) -> io::Result<()> {
        self.get(digest).await?;
        match &self.shared {
            Some(shared) if !shared.bucket.has(&self.name, digest).await? => {
                self.replace(digest).await
            }
            _ => Ok(()),
        }
    }

    /// Whether nobody need send it again. A damaged blob in the bucket is mended from a sound copy.
    pub async fn holds_whole(&self, digest: &Digest) -> io::Result<bool> {
        if absent_or(self.get(digest).await)?.is_none() || !self.is_sound(digest).await {
            return Ok(false);
        }
        if let Some(shared) = &self.shared
            && !shared.bucket.is_sound(&self.name, digest).await?
        {
            self.replace(digest).await?;
        }
        Ok(true)
    }

    /// Keeps one that has just arrived, as the bucket's may be damaged.
    pub async fn replace(&self, digest: &Digest) -> io::Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        shared.bucket.upload(&self.name, digest, &self.local.path(digest)).await
    }

    /// The blobs of an image, as far as the store has its manifests. Only those are fetched.
    pub async fn parts(&self, root: &Digest) -> io::Result<BTreeSet<Digest>> {
        let (mut all, mut level) = (BTreeSet::new(), BTreeSet::from([root.clone()]));
        for _ in 0..MAX_DEPTH {
            for digest in std::mem::take(&mut level) {
                absent_or(self.get(&digest).await)?;
                if let Some(manifest) = self.local.manifest(&digest) {
                    all.extend(manifest.blobs.into_iter().map(|(blob, _)| blob));
                    level.extend(manifest.manifests);
                }
                all.insert(digest);
            }
        }
        Ok(all)
    }

    /// Keeps every blob of an image, and tells whether the store has all of it.
    pub async fn keep_image(&self, root: &Digest) -> io::Result<bool> {
        for digest in self.parts(root).await? {
            absent_or(self.keep(&digest).await)?;
        }
        Ok(self.local.image(root).is_ok())
    }

    /// Removes each blob that `keeps` does not, given its digest and age.
    pub async fn retain(&self, keeps: impl Fn(&Digest, Duration) -> bool) -> io::Result<()> {
        // To a leader that was frozen, what was uploaded meanwhile would look unclaimed.
        let keeps = |digest: &Digest, age| check_term().is_err() || keeps(digest, age);
        self.local.retain(keeps);
        let Some(shared) = &self.shared else { return Ok(()) };
        shared.copies.lock().retain(|file, copy| Arc::strong_count(copy) > 1 || file.exists());
        shared.bucket.retain(&self.name, keeps).await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    struct Two {
        folder: tempfile::TempDir,
        url: String,
        digest: Digest,
    }

    impl Two {
        /// The first replica's folder holds a blob already.
        fn new() -> Self {
            let (folder, digest) = (tempfile::tempdir().unwrap(), Digest::of(b"text"));
            Blobs::at(&folder.path().join("a/packages/team")).put(&digest, b"text").unwrap();
            std::fs::create_dir(folder.path().join("b")).unwrap();
            std::fs::create_dir(folder.path().join("bucket")).unwrap();
            Self { url: format!("file://{}/bucket", folder.path().display()), folder, digest }
        }

        async fn open(&self, name: &str) -> Result<Depot> {
            Depot::open(&self.folder.path().join(name), Some(&self.url)).await
        }
    }

    #[tokio::test]
    async fn replicas_share_what_one_had_and_mend_their_copies() {
        let two = Two::new();
        let (a, b) = (two.open("a").await.unwrap(), two.open("b").await.unwrap());
        let (shelf, digest) = (b.archives("team"), &two.digest);
        let copy = shelf.get(digest).await.unwrap();
        std::fs::write(&copy, "torn").unwrap();
        std::fs::File::open(&copy).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!(std::fs::read(shelf.get(digest).await.unwrap()).unwrap(), b"text");
        for other in [b.archives("other"), b.images("team"), b.releases()] {
            assert_eq!(absent_or(other.get(digest).await).unwrap(), None);
        }

        a.images("team").retain(|_, _| false).await.unwrap();
        a.archives("team").retain(|_, age| age < Duration::from_secs(3600)).await.unwrap();
        std::fs::remove_file(&copy).unwrap();
        assert!(shelf.get(digest).await.is_ok());
        a.archives("team").retain(|_, _| false).await.unwrap();
        assert_eq!(absent_or(a.archives("team").get(digest).await).unwrap(), None);
        shelf.keep(digest).await.unwrap();
        assert!(a.archives("team").get(digest).await.is_ok());
    }

    #[tokio::test]
    async fn a_copy_is_finished_though_its_caller_gives_up() {
        let two = Two::new();
        let (_, b) = (two.open("a").await.unwrap(), two.open("b").await.unwrap());
        let shelf = b.archives("team");
        assert!(shelf.get(&two.digest).now_or_never().is_none());
        let copy = b.shared.unwrap().copies.lock()[&shelf.local.path(&two.digest)].clone();
        assert!(copy.lock().await.is_some());
        assert!(shelf.is_sound(&two.digest).await);
    }

    #[tokio::test]
    async fn a_damaged_blob_in_the_bucket_counts_as_missing_and_a_later_format_is_refused() {
        let two = Two::new();
        let (a, b) = (two.open("a").await.unwrap(), two.open("b").await.unwrap());
        let bucket = two.folder.path().join("bucket");
        std::fs::write(Blobs::at(&bucket.join("packages/team")).path(&two.digest), "torn").unwrap();
        assert_eq!(absent_or(b.archives("team").get(&two.digest).await).unwrap(), None);
        assert!(!b.archives("team").holds_whole(&two.digest).await.unwrap());
        assert!(a.archives("team").holds_whole(&two.digest).await.unwrap());
        assert!(b.archives("team").get(&two.digest).await.is_ok());

        for later in ["releases/v2", "packages/team/v2", "packages/other/images/v2"] {
            std::fs::create_dir_all(bucket.join(later)).unwrap();
            let refusal = format!("{:#}", two.open("b").await.err().unwrap());
            assert!(refusal.contains(&format!("a later Farside wrote {later}")), "{refusal}");
            std::fs::remove_dir(bucket.join(later)).unwrap();
        }
    }
}

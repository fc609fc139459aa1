//! The hub's store of what people upload. It is in the hub's state folder, or in a bucket that the
//! replicas share. The folder is then a cache, with the same layout.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farside_api::{Digest, sha256_hex};
use farside_cluster::lease::check_leadership;
use parking_lot::Mutex;

use crate::bucket::Bucket;
use crate::image_manifest::MAX_DEPTH;
use crate::{Blobs, digest_of, ignore_not_found};

/// The prefix of a marker file, whose name says which bucket the folder has been copied to.
const COPIED_TO: &str = "copied-to";

#[derive(Clone)]
pub struct UploadStore {
    folder: PathBuf,
    shared: Option<Arc<SharedBucket>>,
}

struct SharedBucket {
    bucket: Bucket,
    /// The modification time of each cached file when it was last verified. Whoever verifies or
    /// downloads the file holds that lock.
    verified: Mutex<HashMap<PathBuf, Arc<tokio::sync::Mutex<Option<SystemTime>>>>>,
}

/// The Releases' files, or one namespace's archives or images.
#[derive(Clone)]
pub struct BlobRepository {
    /// Other replicas see a blob that is added here only once it is [published](Self::ensure_stored).
    pub local: Blobs,
    prefix: String,
    shared: Option<Arc<SharedBucket>>,
}

impl UploadStore {
    /// `url` names the bucket. What the folder holds is copied there, the first time.
    pub async fn open(folder: &Path, url: Option<&str>) -> Result<Self> {
        let Some(url) = url else { return Ok(Self { folder: folder.into(), shared: None }) };
        let shared = SharedBucket { bucket: Bucket::open(url).await?, verified: Mutex::default() };
        let store = Self { folder: folder.into(), shared: Some(shared.into()) };
        let marker = folder.join(format!("{COPIED_TO}-{}", &sha256_hex(url.as_bytes())[..12]));
        if !marker.exists() {
            let published = store.publish_all().await;
            published.with_context(|| format!("cannot copy {}", folder.display()))?;
            std::fs::write(marker, "")?;
        }
        Ok(store)
    }

    async fn publish_all(&self) -> io::Result<()> {
        let namespaces = self.folder.join("packages").read_dir().into_iter().flatten().flatten();
        let namespaces = namespaces.filter_map(|entry| entry.file_name().into_string().ok());
        let collections = namespaces.flat_map(|name| [self.archives(&name), self.images(&name)]);
        for collection in Vec::from_iter(collections.chain([self.releases()])) {
            for digest in collection.local.digests() {
                ignore_not_found(collection.ensure_stored(&digest).await)?;
            }
        }
        Ok(())
    }

    fn collection(&self, prefix: String) -> BlobRepository {
        let local = Blobs::at(&self.folder.join(&prefix));
        BlobRepository { local, prefix, shared: self.shared.clone() }
    }

    pub fn releases(&self) -> BlobRepository {
        self.collection("releases".into())
    }

    pub fn archives(&self, namespace: &str) -> BlobRepository {
        self.collection(format!("packages/{namespace}"))
    }

    pub fn images(&self, namespace: &str) -> BlobRepository {
        self.collection(format!("packages/{namespace}/images"))
    }
}

impl BlobRepository {
    pub async fn is_cached_intact(&self, digest: &Digest) -> bool {
        let file = self.local.path(digest);
        let found = tokio::task::spawn_blocking(move || digest_of(&file)).await;
        matches!(found, Ok(Ok((found, _))) if found == *digest)
    }

    /// The blob's file. If it is missing or damaged, it is downloaded from the bucket.
    pub async fn get(&self, digest: &Digest) -> io::Result<PathBuf> {
        let file = self.local.path(digest);
        let modified = || file.metadata()?.modified();
        let Some(shared) = &self.shared else { return modified().map(|_| file.clone()) };
        let cached = shared.verified.lock().entry(file.clone()).or_default().clone();
        let mut verified_at = cached.lock_owned().await;
        if verified_at.is_some() && *verified_at == modified().ok() {
            return Ok(file);
        }
        // A large download may take longer than any caller waits, so it continues without them.
        let collection = self.clone();
        let shared = shared.clone();
        let digest = digest.clone();
        let repair = async move {
            if !collection.is_cached_intact(&digest).await
                && let Err(error) =
                    shared.bucket.download(&collection.prefix, &digest, &collection.local).await
            {
                shared.verified.lock().remove(&file);
                return Err(error);
            }
            *verified_at = Some(file.metadata()?.modified()?);
            Ok(file)
        };
        tokio::spawn(repair).await?
    }

    /// Makes sure that every replica can get a blob which this one can.
    pub async fn ensure_stored(&self, digest: &Digest) -> io::Result<()> {
        self.get(digest).await?;
        let Some(shared) = &self.shared else { return Ok(()) };
        let is_stored = shared.bucket.has(&self.prefix, digest).await?;
        if is_stored { Ok(()) } else { self.replace(digest).await }
    }

    /// Whether the store has it intact. A damaged blob in the bucket is repaired from the cache.
    pub async fn is_intact(&self, digest: &Digest) -> io::Result<bool> {
        let file = ignore_not_found(self.get(digest).await)?;
        if file.is_none() || !self.is_cached_intact(digest).await {
            return Ok(false);
        }
        if let Some(shared) = &self.shared
            && !shared.bucket.is_intact(&self.prefix, digest).await?
        {
            self.replace(digest).await?;
        }
        Ok(true)
    }

    /// Uploads a blob that has just arrived, even if the bucket has it, as that one may be damaged.
    pub async fn replace(&self, digest: &Digest) -> io::Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        shared.bucket.upload(&self.prefix, digest, &self.local.path(digest)).await
    }

    /// The blobs of an image, as far as the store has its manifests. Only those are fetched.
    pub async fn parts(&self, root: &Digest) -> io::Result<BTreeSet<Digest>> {
        let mut all = BTreeSet::new();
        let mut level = BTreeSet::from([root.clone()]);
        for _ in 0..MAX_DEPTH {
            for digest in std::mem::take(&mut level) {
                ignore_not_found(self.get(&digest).await)?;
                if let Some(manifest) = self.local.manifest(&digest) {
                    all.extend(manifest.blobs.into_iter().map(|(blob, _)| blob));
                    level.extend(manifest.manifests);
                }
                all.insert(digest);
            }
        }
        Ok(all)
    }

    /// Publishes every blob of an image, and returns whether the store has all of it.
    pub async fn publish_image(&self, root: &Digest) -> io::Result<bool> {
        for digest in self.parts(root).await? {
            ignore_not_found(self.ensure_stored(&digest).await)?;
        }
        Ok(self.local.image(root).is_ok())
    }

    /// Removes each blob for whose digest and age `keep` is false.
    pub async fn retain(&self, keep: impl Fn(&Digest, Duration) -> bool) -> io::Result<()> {
        // To a leader that was frozen, what was uploaded meanwhile would look unreferenced.
        let keep = |digest: &Digest, age| check_leadership().is_err() || keep(digest, age);
        self.local.retain(keep);
        let Some(shared) = &self.shared else { return Ok(()) };
        shared.verified.lock().retain(|file, lock| Arc::strong_count(lock) > 1 || file.exists());
        shared.bucket.retain(&self.prefix, keep).await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    struct Replicas {
        folder: tempfile::TempDir,
        url: String,
        digest: Digest,
    }

    impl Replicas {
        /// The first replica's folder holds a blob already.
        fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let digest = Digest::sha256(b"text");
            Blobs::at(&folder.path().join("a/packages/team")).put(&digest, b"text").unwrap();
            std::fs::create_dir(folder.path().join("b")).unwrap();
            std::fs::create_dir(folder.path().join("bucket")).unwrap();
            Self { url: format!("file://{}/bucket", folder.path().display()), folder, digest }
        }

        async fn open(&self, name: &str) -> Result<UploadStore> {
            UploadStore::open(&self.folder.path().join(name), Some(&self.url)).await
        }
    }

    #[tokio::test]
    async fn replicas_share_existing_blobs_and_repair_their_caches() {
        let replicas = Replicas::new();
        let a = replicas.open("a").await.unwrap();
        let b = replicas.open("b").await.unwrap();
        let collection = b.archives("team");
        let digest = &replicas.digest;
        let cached = collection.get(digest).await.unwrap();
        std::fs::write(&cached, "torn").unwrap();
        std::fs::File::open(&cached).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!(std::fs::read(collection.get(digest).await.unwrap()).unwrap(), b"text");
        for other in [b.archives("other"), b.images("team"), b.releases()] {
            assert_eq!(ignore_not_found(other.get(digest).await).unwrap(), None);
        }

        a.images("team").retain(|_, _| false).await.unwrap();
        a.archives("team").retain(|_, age| age < Duration::from_secs(3600)).await.unwrap();
        std::fs::remove_file(&cached).unwrap();
        assert!(collection.get(digest).await.is_ok());
        a.archives("team").retain(|_, _| false).await.unwrap();
        assert_eq!(ignore_not_found(a.archives("team").get(digest).await).unwrap(), None);
        collection.ensure_stored(digest).await.unwrap();
        assert!(a.archives("team").get(digest).await.is_ok());
    }

    #[tokio::test]
    async fn a_download_finishes_though_its_caller_gives_up() {
        let replicas = Replicas::new();
        let _ = replicas.open("a").await.unwrap();
        let b = replicas.open("b").await.unwrap();
        let collection = b.archives("team");
        assert!(collection.get(&replicas.digest).now_or_never().is_none());
        let cached =
            b.shared.unwrap().verified.lock()[&collection.local.path(&replicas.digest)].clone();
        assert!(cached.lock().await.is_some());
        assert!(collection.is_cached_intact(&replicas.digest).await);
    }

    #[tokio::test]
    async fn a_damaged_blob_in_the_bucket_counts_as_missing_and_a_later_format_is_refused() {
        let replicas = Replicas::new();
        let a = replicas.open("a").await.unwrap();
        let b = replicas.open("b").await.unwrap();
        let bucket = replicas.folder.path().join("bucket");
        std::fs::write(Blobs::at(&bucket.join("packages/team")).path(&replicas.digest), "torn")
            .unwrap();
        assert_eq!(ignore_not_found(b.archives("team").get(&replicas.digest).await).unwrap(), None);
        assert!(!b.archives("team").is_intact(&replicas.digest).await.unwrap());
        assert!(a.archives("team").is_intact(&replicas.digest).await.unwrap());
        assert!(b.archives("team").get(&replicas.digest).await.is_ok());

        for later in ["releases/v2", "packages/team/v2", "packages/other/images/v2"] {
            std::fs::create_dir_all(bucket.join(later)).unwrap();
            let error = format!("{:#}", replicas.open("b").await.err().unwrap());
            assert!(error.contains(&format!("a later Farside wrote {later}")), "{error}");
            std::fs::remove_dir(bucket.join(later)).unwrap();
        }
    }
}

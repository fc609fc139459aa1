//! S3, or a folder that several machines mount. A blob is at `<prefix>/v1/sha256/<hex>`.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::digest;
use farside_api::Digest;
use farside_cluster::lease::check_leadership;
use futures::{Stream, StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientConfigKey, GetResult, GetResultPayload, ObjectStore, ObjectStoreExt, RetryConfig,
};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;
use url::Url;

use crate::blobs::digest_from_hex;
use crate::fenced_client::FencedConnector;
use crate::{Blobs, ignore_not_found, is_newer_format};

/// Few, because callers retry too, and report the cause meanwhile.
const RETRIES: usize = 3;
/// For one request, which may be for a file of gigabytes.
const TIMEOUT: &str = "30m";
const MAX_CONCURRENT_PARTS: usize = 2;
const CHUNK_BYTES: usize = 1 << 20;

pub(crate) struct Bucket(Arc<dyn ObjectStore>);

fn folder(prefix: &str) -> String {
    format!("{prefix}/v1/sha256")
}

fn key(prefix: &str, digest: &Digest) -> Key {
    format!("{}/{}", folder(prefix), digest.hex()).into()
}

/// A server's message may quote the request, and with it the key's id.
fn io_error(error: object_store::Error) -> io::Error {
    use object_store::Error::*;
    match error {
        NotFound { .. } => ErrorKind::NotFound.into(),
        PermissionDenied { .. } | Unauthenticated { .. } => {
            io::Error::other("the store refuses the hub; check its keys and their rights")
        }
        error => {
            let cause = anyhow!(error).root_cause().to_string();
            let cause =
                cause.split('<').next().unwrap_or_default().trim_end_matches([':', ' ', '\n']);
            io::Error::other(format!("the store fails: {cause}"))
        }
    }
}

/// The library would read a file 8 KiB at a time, with a change of thread for each.
fn chunks(found: GetResult) -> impl Stream<Item = io::Result<impl AsRef<[u8]>>> {
    match found.payload {
        GetResultPayload::File(file, _) => {
            ReaderStream::with_capacity(tokio::fs::File::from(file), CHUNK_BYTES).left_stream()
        }
        GetResultPayload::Stream(chunks) => chunks.map_err(io_error).right_stream(),
    }
}

fn s3(url: &Url) -> Result<impl ObjectStore> {
    let builder = AmazonS3Builder::from_env();
    let has = |setting| builder.get_config_value(&setting).is_some();
    // With none of these, the library would ask the machine's metadata service.
    ensure!(
        has(Setting::AccessKeyId)
            || (has(Setting::WebIdentityTokenFile) && has(Setting::RoleArn))
            || (has(Setting::ContainerCredentialsFullUri)
                && has(Setting::ContainerAuthorizationTokenFile)),
        "it needs credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    );
    let store = builder
        .with_bucket_name(url.host_str().context("it names no bucket")?)
        .with_config(Setting::Client(ClientConfigKey::Timeout), TIMEOUT)
        .with_http_connector(FencedConnector)
        .with_retry(RetryConfig { max_retries: RETRIES, ..RetryConfig::default() });
    Ok(PrefixStore::new(store.build()?, Key::from_url_path(url.path())?))
}

impl Bucket {
    pub async fn open(url: &str) -> Result<Self> {
        let is_plain = |url: &Url| {
            url.username().is_empty() && url.password().is_none() && url.query().is_none()
        };
        let url = Url::parse(url).ok().filter(is_plain);
        let url = url
            .context("--store is written s3://BUCKET[/PREFIX] or file:///FOLDER, with no login")?;
        let open = async {
            let store: Arc<dyn ObjectStore> = match (url.scheme(), url.to_file_path()) {
                ("s3", _) => Arc::new(s3(&url)?),
                ("file", Ok(folder)) => {
                    ensure!(folder.is_dir(), "that is no folder; make or mount it");
                    Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true))
                }
                _ => bail!("it is written s3://BUCKET[/PREFIX] or file:///FOLDER"),
            };
            let bucket = Self(store);
            bucket.check_format_version().await?;
            Ok(bucket)
        };
        open.await.with_context(|| format!("cannot use the store {url}"))
    }

    async fn folders_in(&self, folder: &Key) -> io::Result<Vec<Key>> {
        Ok(self.0.list_with_delimiter(Some(folder)).await.map_err(io_error)?.common_prefixes)
    }

    async fn check_format_version(&self) -> Result<()> {
        let namespaces = self.folders_in(&"packages".into()).await?.into_iter();
        let packages = namespaces.flat_map(|name| [format!("{name}/images").into(), name]);
        for prefix in Vec::from_iter(packages.chain(["releases".into()])) {
            for found in self.folders_in(&prefix).await? {
                let is_later = is_newer_format(found.filename().unwrap_or_default(), "v1");
                ensure!(!is_later, "a later Farside wrote {found}; run that one");
            }
        }
        Ok(())
    }

    /// Downloads all of it, to check its digest.
    pub async fn is_intact(&self, prefix: &str, digest: &Digest) -> io::Result<bool> {
        let found = ignore_not_found(self.0.get(&key(prefix, digest)).await.map_err(io_error))?;
        let Some(found) = found else { return Ok(false) };
        let mut chunks = chunks(found);
        let mut hash = digest::Context::new(&digest::SHA256);
        while let Some(chunk) = chunks.try_next().await? {
            hash.update(chunk.as_ref());
        }
        Ok(Digest::from_hash(hash.finish()) == *digest)
    }

    pub async fn has(&self, prefix: &str, digest: &Digest) -> io::Result<bool> {
        Ok(ignore_not_found(self.0.head(&key(prefix, digest)).await.map_err(io_error))?.is_some())
    }

    /// One that is damaged counts as missing, so that it is asked for again.
    pub async fn download(&self, prefix: &str, digest: &Digest, to: &Blobs) -> io::Result<()> {
        let mut chunks = chunks(self.0.get(&key(prefix, digest)).await.map_err(io_error)?);
        let mut blob = to.receive(digest)?;
        blob.truncate()?;
        while let Some(chunk) = chunks.try_next().await? {
            blob.write(chunk.as_ref())?;
        }
        match tokio::task::spawn_blocking(move || blob.finish()).await? {
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(ErrorKind::NotFound.into()),
            result => result,
        }
    }

    pub async fn upload(&self, prefix: &str, digest: &Digest, file: &Path) -> io::Result<()> {
        let mut source =
            tokio::io::BufReader::with_capacity(CHUNK_BYTES, tokio::fs::File::open(file).await?);
        let mut writer = BufWriter::new(self.0.clone(), key(prefix, digest))
            .with_max_concurrency(MAX_CONCURRENT_PARTS);
        let sent = tokio::io::copy_buf(&mut source, &mut writer).await;
        // Nobody sees the blob until its writer is shut down.
        let result = match sent.and_then(|_| check_leadership().map_err(io::Error::other)) {
            Ok(()) => writer.shutdown().await,
            Err(error) => {
                let _ = writer.abort().await;
                Err(error)
            }
        };
        result.map_err(|error| error.downcast().map_or_else(|other| other, io_error))
    }

    pub async fn retain(
        &self,
        prefix: &str,
        keep: impl Fn(&Digest, Duration) -> bool,
    ) -> io::Result<()> {
        let listed = self.0.list(Some(&folder(prefix).into())).try_collect::<Vec<_>>().await;
        for found in listed.map_err(io_error)? {
            let name = found.location.filename().unwrap_or_default();
            let age = SystemTime::from(found.last_modified).elapsed().unwrap_or_default();
            if digest_from_hex(name).is_some_and(|digest| !keep(&digest, age)) {
                ignore_not_found(self.0.delete(&found.location).await.map_err(io_error))?;
            }
        }
        Ok(())
    }
}

//! A remote that is ready for use: its sealed files, and this store's cache of them.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::names::{CheckpointId, SandboxName};
use belay_history::sandbox::Engine;
use belay_store::lock::{Access, Lock};
use belay_store::{MAX_OBJECT, at, decode, encode, private_directory};
use rayon::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::bucket::{self, Bucket, Variables};
use super::key::Key;
use super::settings::Address;

const MARKER: &str = "belay-remote";
const FAMILY: &[u8] = b"belay remote ";
const MAGIC: &[u8] = b"belay remote 1\n";
/// How many files are on their way at once.
const AT_ONCE: usize = 8;

pub struct Remote {
    pub name: String,
    /// Where it is, after the environment has had its say.
    pub address: Address,
    pub key: Key,
    /// The variables that reach it.
    pub variables: Variables,
    pub(super) engine: Engine,
    pub(super) bucket: Bucket,
    cache: PathBuf,
    threads: rayon::ThreadPool,
}

/// The result of a push or a pull.
#[derive(Clone, Debug, Serialize)]
pub struct Transferred {
    pub sandbox: SandboxName,
    pub remote: String,
    pub head: CheckpointId,
    pub checkpoints: usize,
    /// What was sent by a push, or fetched by a pull.
    pub bytes: u64,
    pub requests: u64,
    /// False if the other side was up to date.
    pub changed: bool,
}

impl Remote {
    pub(super) fn new(
        engine: &Engine,
        name: &str,
        address: &Address,
        key: Key,
        variables: &Variables,
    ) -> Result<Self> {
        let (mut variables, url) = (variables.clone(), address.url.clone());
        let given = |value: Option<&String>, known: &Option<String>| value.or(known.as_ref()).cloned();
        let endpoint = given(bucket::endpoint(&variables), &address.endpoint);
        let region =
            given(variables.get("AWS_REGION").or(variables.get("AWS_DEFAULT_REGION")), &address.region);
        variables.extend(
            [("AWS_ENDPOINT_URL", &endpoint), ("AWS_REGION", &region)]
                .into_iter()
                .filter_map(|(name, value)| Some((name.to_owned(), value.clone()?))),
        );
        let threads =
            rayon::ThreadPoolBuilder::new().num_threads(AT_ONCE).build().map_err(std::io::Error::other);
        Ok(Self {
            name: name.to_owned(),
            bucket: Bucket::open(&url, &variables, Arc::clone(&engine.reporter))?,
            cache: engine.store.directory().join("remotes").join(hex::encode(key.hide(&url))),
            address: Address { url, endpoint, region },
            key,
            variables,
            engine: engine.clone(),
            threads: threads.doing("start a transfer")?,
        })
    }

    /// False for a place that is no remote yet. Fails for a remote that has another key.
    pub(super) fn is_set_up(&self) -> Result<bool> {
        let (url, Some(marker)) = (&self.address.url, self.bucket.get(MARKER)?) else { return Ok(false) };
        match marker.strip_prefix(MAGIC).map(|sealed| self.key.open(MARKER, sealed.to_vec())) {
            Some(Some(_)) => Ok(true),
            Some(None) => Err(Error::new(ErrorKind::RemoteKey, format!("the key is not that of {url}")).with_hint(format!(
                "set BELAY_REMOTE_KEY to what `belay remote key` prints where it was set up, and run `belay remote add {} {url}`",
                self.name
            ))),
            None if marker.starts_with(FAMILY) => Err(Error::new(ErrorKind::NewerStore, format!("a newer belay has set up {url}")).with_hint("upgrade belay")),
            None => Err(self.damaged(MARKER).with_hint("delete that file, and add the remote again with its key")),
        }
    }

    pub(super) fn set_up(&self) -> Result<()> {
        let is_ours = self.bucket.create(MARKER, [MAGIC, &self.key.seal(MARKER, Vec::new())].concat())?;
        if is_ours { Ok(()) } else { self.is_set_up().map(drop) }
    }

    pub(super) fn damaged(&self, path: &str) -> Error {
        Error::new(ErrorKind::Archive, format!("{}/{path} is missing, damaged or forged", self.address.url))
            .with_hint("`belay push --resend` mends it, in the store that owns the sandbox")
    }

    /// Fetches and decrypts a file. `None` if there is none.
    pub(super) fn fetch(&self, path: &str) -> Result<Option<Vec<u8>>> {
        self.bucket
            .get(path)?
            .map(|sealed| self.key.open(path, sealed).ok_or_else(|| self.damaged(path)))
            .transpose()
    }

    pub(super) fn seal_value(&self, path: &str, value: &impl Serialize) -> Result<Vec<u8>> {
        Ok(self.key.seal(path, zstd::encode_all(&encode(value)[..], 3).doing("compress")?))
    }

    pub(super) fn put_value(&self, path: &str, value: &impl Serialize) -> Result<()> {
        self.bucket.put(path, self.seal_value(path, value)?)
    }

    pub(super) fn get_value<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let read = |packed: Vec<u8>| {
            let mut plain = Vec::new();
            zstd::Decoder::new(&packed[..]).ok()?.take(MAX_OBJECT as u64).read_to_end(&mut plain).ok()?;
            decode(&plain).ok()
        };
        self.fetch(path)?.map(|packed| read(packed).ok_or_else(|| self.damaged(path))).transpose()
    }

    /// Reads an entry of the cache. An entry that is lost or damaged costs only time.
    pub(super) fn cached<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let bytes = std::fs::read(self.cache.join(name)).ok()?;
        let (value, sum) = bytes.split_last_chunk()?;
        (blake3::hash(value) == *sum).then(|| decode(value).ok())?
    }

    pub(super) fn cache(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let (path, bytes) = (self.cache.join(name), encode(value));
        let directory = path.parent().unwrap_or(&self.cache);
        private_directory(directory)?;
        let write = || {
            let mut staged = tempfile::NamedTempFile::with_prefix_in(belay_store::TEMPORARY, directory)?;
            staged.write_all(&bytes).and_then(|()| staged.write_all(blake3::hash(&bytes).as_bytes()))?;
            Ok::<_, std::io::Error>(staged.persist(&path).map(drop)?)
        };
        write().map_err(at(&path))
    }

    pub(super) fn uncache(&self, name: &str) {
        // It may never have been there.
        let _ = std::fs::remove_file(self.cache.join(name));
    }

    pub(super) fn cached_names(&self, directory: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.cache.join(directory)).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| !name.starts_with('.'))
            .collect()
    }

    /// Keeps this store's other commands from the remote's sandbox `name`.
    pub(super) fn lock(&self, name: &str) -> Result<Lock> {
        let path = self.engine.store.lock_path(&format!("remote-{}", hex::encode(self.key.hide(name))));
        Lock::take(&path, Access::Exclusive, &*self.engine.reporter)
    }

    /// Does `work` for several items at once.
    pub(super) fn for_each<I: Sync, T: Send>(
        &self,
        items: &[I],
        work: impl Fn(&I) -> Result<T> + Sync + Send,
    ) -> Result<Vec<T>> {
        self.threads.install(|| items.par_iter().with_max_len(1).map(work).collect())
    }

    /// The bytes that were sent and fetched, and the requests that were made, since the last call.
    pub(super) fn take_counts(&self) -> [u64; 3] {
        [&self.bucket.sent, &self.bucket.fetched, &self.bucket.requests]
            .map(|count| count.swap(0, Ordering::Relaxed))
    }
}

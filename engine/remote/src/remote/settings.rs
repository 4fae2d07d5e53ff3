//! The remotes that a store knows.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::names::SandboxName;
use belay_base::sys::files::sync;
use belay_base::words::first_few;
use belay_history::sandbox::Engine;
use belay_store::lock::{Access, Lock};
use belay_store::{at, private_directory};
use serde::{Deserialize, Serialize};

use super::bucket::{self, Variables};
use super::key::Key;
use super::open::Remote;

/// Where a remote is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub url: String,
    /// The S3 server and its region when the remote was added. The environment may override both.
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Settings {
    remotes: BTreeMap<String, Address>,
    /// Every key that has been used, with its remote's URL. None is ever deleted, since it may be the only copy.
    keys: Vec<(String, String)>,
}

/// A store's remotes.
pub struct Remotes<'a> {
    pub engine: &'a Engine,
    pub variables: Variables,
}

impl Address {
    pub fn is_on_loopback(&self) -> bool {
        self.endpoint.as_deref().is_some_and(bucket::is_loopback)
    }
}

impl Remotes<'_> {
    fn file(&self) -> PathBuf {
        self.engine.store.directory().join("remotes/settings.json")
    }

    fn read(&self) -> Result<Settings> {
        match std::fs::read(self.file()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Settings::default()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).map_err(at(&self.file())),
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Settings) -> Result<T>) -> Result<T> {
        let _alone =
            Lock::take(&self.engine.store.lock_path("remotes"), Access::Exclusive, &*self.engine.reporter)?;
        let (mut settings, file) = (self.read()?, self.file());
        let (value, directory) = (change(&mut settings)?, file.parent().unwrap_or(Path::new("/")));
        private_directory(directory)?;
        let write = || {
            let mut staged = tempfile::NamedTempFile::with_prefix_in(belay_store::TEMPORARY, directory)?;
            staged.write_all(&serde_json::to_vec_pretty(&settings)?)?;
            sync(staged.as_file())?;
            staged.persist(&file)?;
            sync(&std::fs::File::open(directory)?)
        };
        write().map(|()| value).map_err(at(&file))
    }

    pub fn list(&self) -> Result<BTreeMap<String, Address>> {
        self.read().map(|settings| settings.remotes)
    }

    /// Adds a remote, and sets it up if it is empty. One that is in use needs its `key`. Returns whether a key was made.
    pub fn add(&self, name: &str, url: &str, key: Option<Key>) -> Result<bool> {
        name.parse::<SandboxName>().map_err(|error| {
            Error::usage(format!("{name:?} is not a name for a remote"))
                .with_hint(error.hint().unwrap_or_default())
        })?;
        let url = &bucket::normalize(url)?;
        let variable = |value: Option<&String>| value.filter(|_| url.starts_with("s3:")).cloned();
        let region = self.variables.get("AWS_REGION").or(self.variables.get("AWS_DEFAULT_REGION"));
        let address = Address {
            url: url.trim_end_matches('/').to_owned(),
            endpoint: variable(bucket::endpoint(&self.variables)),
            region: variable(region),
        };
        let Settings { remotes, keys } = self.read()?;
        if remotes.get(name).is_some_and(|known| *known != address) {
            return Err(Error::new(ErrorKind::NameTaken, format!("there is already a remote named {name}"))
                .with_hint(format!(
                    "choose another name, or remove that one with `belay remote rm {name}`"
                )));
        }
        let known =
            || keys.iter().rfind(|(url, _)| *url == address.url).and_then(|(_, key)| key.parse().ok());
        let key = key.or_else(known);
        let is_made = key.is_none();
        let remote =
            Remote::new(self.engine, name, &address, key.unwrap_or_else(Key::random), &self.variables)?;
        let is_set_up = remote.is_set_up().map_err(|error| match error.kind() {
            ErrorKind::RemoteKey if is_made => {
                Error::new(error.kind(), format!("{} is in use, and needs its key", address.url))
                    .with_hint(error.hint().unwrap_or_default())
            }
            _ => error,
        })?;
        if !is_set_up && remote.bucket.is_directory_in_use() {
            return Err(Error::usage(format!("{} is not empty, and is no remote", address.url))
                .with_hint("give a new directory"));
        }
        // The key is stored first, so that no remote is ever sealed with a key that was lost.
        let entry = (address.url.clone(), remote.key.reveal());
        self.change(|settings| {
            settings.keys.retain(|own| *own != entry);
            settings.keys.push(entry.clone());
            Ok(())
        })?;
        if !is_set_up {
            remote.set_up()?;
        }
        if !is_set_up && !is_made {
            self.engine
                .reporter
                .notice(&format!("there was no remote at {}, so this is a new, empty one", address.url));
        }
        self.change(|settings| Ok(settings.remotes.insert(name.to_owned(), address))).map(|_| is_made)
    }

    /// Forgets the name. What the remote holds stays there, and its key stays in the store.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.find(Some(name))?;
        self.change(|settings| Ok(settings.remotes.remove(name))).map(drop)
    }

    /// Finds a remote without reaching it. The name may be left out if there is only one.
    pub fn find(&self, name: Option<&str>) -> Result<(String, Address, Key)> {
        let Settings { remotes, keys } = self.read()?;
        let found = name.map_or(remotes.first_key_value().filter(|_| remotes.len() == 1), |name| {
            remotes.get_key_value(name)
        });
        let Some((name, address)) = found else {
            let names = first_few(remotes.keys(), 10);
            return Err(match name {
                _ if remotes.is_empty() => Error::usage("there is no remote")
                    .with_hint("add one with `belay remote add NAME s3://BUCKET/PREFIX`"),
                Some(name) => Error::usage(format!("there is no remote named {name:?}"))
                    .with_hint(format!("there is {names}")),
                None => Error::usage(format!("there are several remotes: {names}"))
                    .with_hint("choose one with --remote"),
            });
        };
        let key = keys.iter().rfind(|(url, _)| *url == address.url).map_or("", |(_, key)| key).parse()?;
        Ok((name.clone(), address.clone(), key))
    }

    /// Reaches a remote, and checks that it still has this store's key.
    pub fn open(&self, name: Option<&str>) -> Result<Remote> {
        let (name, address, key) = self.find(name)?;
        let remote = Remote::new(self.engine, &name, &address, key, &self.variables)?;
        if remote.is_set_up()? {
            return Ok(remote);
        }
        Err(Error::new(ErrorKind::Remote, format!("{} holds no remote now", address.url)).with_hint(format!(
            "check that it is the right place; `belay remote add {name} {}` sets it up anew",
            address.url
        )))
    }
}

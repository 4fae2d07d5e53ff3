//! The catalog's records of the images in the store, and of the disks and templates made from them.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::names::SandboxName;
use belay_store::lock::{Access, Lock};
use belay_store::{Blocks, Hash, Json, Live, Store, Time};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::origin::Origin;
use super::{Blob, Config, Kernel};
use crate::engine::Engine;
use crate::machine::MachineState;
use crate::machine::account::Defaults;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Image {
    pub name: String,
    /// The total size of the image's layers, uncompressed.
    pub bytes: u64,
    pub created_at: Timestamp,
    /// Whether new machines get this image when no image is named.
    pub default: bool,
    pub sandboxes: Vec<SandboxName>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    pub(super) layers: Vec<Blob>,
    pub(super) kernel: Kernel,
    pub(super) config: Config,
    /// The stamp of the file that the image was imported from, which shows whether that file has changed.
    pub(super) stamp: Option<String>,
}

/// The kernel for images that have none of their own.
#[derive(Serialize, Deserialize)]
pub(super) struct SpareKernel {
    pub(super) kernel: Kernel,
    pub(super) modules: Blob,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Artifact {
    Disk(Blocks),
    /// A booted machine. `built_with` is a hash of everything that makes a template stale when it changes: the guest
    /// agent, QEMU, the accelerator, the processor's features and the host's certificates.
    Template {
        built_with: Hash,
        state: Box<MachineState>,
        defaults: Defaults,
    },
    /// What a script printed in the image.
    Answer(String),
}

impl Engine {
    /// Lists the images in the store, sorted by name.
    pub fn images(&self) -> Result<Vec<Image>> {
        let rows: Vec<(String, Time, Json<Stored>)> = self.store.read(|db| {
            let mut query = db.prepare("SELECT name, created_at, value FROM images ORDER BY name")?;
            Ok(query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
        })?;
        let (default, sandboxes) = (default_name(&self.store)?, self.sandboxes()?);
        let describe = |(name, Time(created_at), Json(stored)): (String, Time, Json<Stored>)| {
            let users = sandboxes
                .iter()
                .filter(|sandbox| sandbox.machine_spec().is_ok_and(|spec| spec.image.name == name));
            Image {
                bytes: stored.layers.iter().map(|layer| layer.size).sum(),
                created_at,
                default: name == default,
                sandboxes: users.map(|sandbox| sandbox.name.clone()).collect(),
                name,
            }
        };
        Ok(rows.into_iter().map(describe).collect())
    }

    /// Finds an image by any of the spellings that [`MachineOptions::image`](crate::MachineOptions::image) accepts.
    pub fn image(&self, text: &str) -> Result<Image> {
        let name = Origin::parse(text).and_then(|origin| origin.name()).unwrap_or_default();
        self.images()?.into_iter().find(|image| image.name == text || image.name == name).ok_or_else(|| {
            Error::new(ErrorKind::UnknownImage, format!("there is no image {text:?}"))
                .with_hint("`belay image ls` lists them")
        })
    }

    /// Removes an image, and frees the data that nothing else uses. Machines made from it keep what they need.
    pub fn remove_image(&self, image: &Image) -> Result<()> {
        let _building = lock(self)?;
        self.store.write(|db| {
            db.execute("DELETE FROM images WHERE name = ?", [&image.name])?;
            // Delete the spare kernel with the last image, unless the user supplied it: belay could not get that again.
            Ok(db.execute(
                "DELETE FROM kernel WHERE NOT is_supplied AND NOT EXISTS (SELECT 1 FROM images)",
                [],
            )?)
        })?;
        self.collect_garbage(belay_store::Rewrite::WhereWorthwhile)
    }

    /// Whether the user has made an image the default.
    pub fn has_chosen_image(&self) -> Result<bool> {
        self.store.read(|db| Ok(db.prepare("SELECT 1 FROM images WHERE is_default")?.exists([])?))
    }

    /// Makes `image` the image that new machines get, unless they name another.
    pub fn set_default_image(&self, image: &Image) -> Result<()> {
        self.store.write(|db| {
            Ok(db.execute("UPDATE images SET is_default = (name = ?)", [&image.name]).map(drop)?)
        })
    }
}

/// Takes the lock that is held while an image is built or removed.
pub(super) fn lock(engine: &Engine) -> Result<Lock> {
    Lock::take(&engine.store.lock_path("images"), Access::Exclusive, &*engine.reporter)
}

pub(super) fn default_name(store: &Store) -> Result<String> {
    let chosen = store.read(|db| {
        Ok(db.query_row("SELECT name FROM images WHERE is_default", [], |row| row.get(0)).optional()?)
    })?;
    chosen.map_or_else(|| super::debian::image_name(&[]), Ok)
}

fn select<T: DeserializeOwned>(
    store: &Store,
    sql: &str,
    parameters: impl rusqlite::Params,
) -> Result<Vec<T>> {
    store.read(|db| {
        let mut query = db.prepare_cached(sql)?;
        Ok(query
            .query_map(parameters, |row| row.get(0).map(|Json(value)| value))?
            .collect::<Result<_, _>>()?)
    })
}

pub(super) fn image(store: &Store, name: &str) -> Result<Option<Stored>> {
    Ok(select(store, "SELECT value FROM images WHERE name = ?", [name])?.pop())
}

/// The newest Debian image that belay built itself.
pub(super) fn any_debian(store: &Store) -> Result<Option<Stored>> {
    let sql = "SELECT value FROM images WHERE name = ?1 OR name GLOB ?1 || '+*' ORDER BY created_at";
    Ok(select(store, sql, [super::debian::image_name(&[])?])?.pop())
}

pub(super) fn artifact(store: &Store, image: &str, key: &str) -> Result<Option<Artifact>> {
    Ok(select(store, "SELECT value FROM artifacts WHERE image = ? AND key = ?", [image, key])?.pop())
}

pub(super) fn spare_kernel(store: &Store) -> Result<Option<SpareKernel>> {
    Ok(select(store, "SELECT value FROM kernel", [])?.pop())
}

/// Records an image, and deletes the artifacts made from an earlier image of the same name.
pub(super) fn keep_image(db: &Connection, name: &str, image: &Stored) -> Result<()> {
    db.execute("DELETE FROM artifacts WHERE image = ?", [name])?;
    let sql = "INSERT INTO images (name, created_at, value) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET created_at = ?2, value = ?3";
    Ok(db.execute(sql, (name, Time::now(), Json(image))).map(drop)?)
}

/// Records an artifact of `image`. Does nothing if the image has been removed.
pub(super) fn keep_artifact(db: &Connection, image: &str, key: &str, artifact: &Artifact) -> Result<()> {
    let sql = "INSERT OR REPLACE INTO artifacts SELECT name, ?, ? FROM images WHERE name = ?";
    Ok(db.execute(sql, (key, Json(artifact), image)).map(drop)?)
}

pub(super) fn keep_kernel(db: &Connection, spare: &SpareKernel, is_supplied: bool) -> Result<()> {
    db.execute("DELETE FROM kernel", [])?;
    Ok(db.execute("INSERT INTO kernel VALUES (?, ?)", (is_supplied, Json(spare))).map(drop)?)
}

pub(crate) fn mark(store: &Store, live: &mut Live) -> Result<()> {
    for image in select::<Stored>(store, "SELECT value FROM images", [])? {
        image.layers.iter().try_for_each(|layer| layer.content.mark(store, live))?;
        image.kernel.mark(store, live)?;
    }
    if let Some(spare) = spare_kernel(store)? {
        spare.modules.content.mark(store, live).and_then(|()| spare.kernel.mark(store, live))?;
    }
    select(store, "SELECT value FROM artifacts", [])?.iter().try_for_each(|artifact| match artifact {
        Artifact::Disk(disk) => disk.mark(store, live),
        Artifact::Template { state, .. } => state.mark(store, live),
        Artifact::Answer(_) => Ok(()),
    })
}

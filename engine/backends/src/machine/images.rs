//! Lists and removes the images in the store.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::names::SandboxName;
use belay_history::garbage::collect_garbage;
use belay_history::sandbox::Engine;
use belay_image::origin::Origin;
use belay_image::stored;
use belay_image::stored::Stored;
use jiff::Timestamp;
use serde::Serialize;

use crate::machine::spec::MachineSpec;

#[derive(Clone, Debug, Serialize)]
pub struct Image {
    pub name: String,
    /// The total size of the image's layers, uncompressed.
    pub bytes: u64,
    pub created_at: Timestamp,
    /// Whether new machines get this image when no image is named.
    pub default: bool,
    pub sandboxes: Vec<SandboxName>,
}

/// Lists the images in the store, sorted by name.
pub fn list_images(engine: &Engine) -> Result<Vec<Image>> {
    let rows = engine.store.read(belay_catalog::images::all)?;
    let (default, sandboxes) = (stored::default_name(&engine.store)?, engine.sandboxes()?);
    let describe = |(name, created_at, stored): (String, Timestamp, Stored)| {
        let users = sandboxes
            .iter()
            .filter(|sandbox| MachineSpec::of(sandbox).is_ok_and(|spec| spec.image.name == name));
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

/// Finds an image by any of the spellings that [`MachineOptions::image`](super::options::MachineOptions::image) accepts.
pub fn find_image(engine: &Engine, text: &str) -> Result<Image> {
    let name = Origin::parse(text).and_then(|origin| origin.name()).unwrap_or_default();
    list_images(engine)?.into_iter().find(|image| image.name == text || image.name == name).ok_or_else(|| {
        Error::new(ErrorKind::UnknownImage, format!("there is no image {text:?}"))
            .with_hint("`belay image ls` lists them")
    })
}

/// Removes an image, and frees the data that nothing else uses. Machines made from it keep what they need.
pub fn remove_image(engine: &Engine, name: &str) -> Result<()> {
    let _building = stored::lock(engine)?;
    engine.store.write(|db| belay_catalog::images::remove(db, name))?;
    collect_garbage(engine, belay_store::Rewrite::WhereWorthwhile)
}

/// Whether the user has made an image the default.
pub fn has_chosen_image(engine: &Engine) -> Result<bool> {
    Ok(engine.store.read(belay_catalog::images::chosen)?.is_some())
}

/// Makes `image` the image that new machines get, unless they name another.
pub fn set_default_image(engine: &Engine, image: &Image) -> Result<()> {
    engine.store.write(|db| belay_catalog::images::choose(db, &image.name))
}

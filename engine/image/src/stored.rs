//! An image as the store keeps it: its layers, its kernel and its settings.

use belay_base::error::Result;
use belay_catalog::images;
use belay_history::sandbox::Engine;
use belay_store::lock::{Access, Lock};
use belay_store::{Live, Store};
use serde::{Deserialize, Serialize};

use crate::blob::Blob;
use crate::debian;
use crate::kernel::Kernel;

#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub layers: Vec<Blob>,
    pub kernel: Kernel,
    pub config: Config,
    /// The stamp of the file that the image was imported from, which shows whether that file has changed.
    pub stamp: Option<String>,
}

/// An image's settings for starting programs, with the field names of the OCI image configuration.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Config {
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
    pub entrypoint: Option<Vec<String>>,
}

/// The kernel for images that have none of their own.
#[derive(Serialize, Deserialize)]
pub struct SpareKernel {
    pub kernel: Kernel,
    pub modules: Blob,
}

/// Takes the lock that is held while an image is built or removed.
pub fn lock(engine: &Engine) -> Result<Lock> {
    Lock::take(&engine.store.lock_path("images"), Access::Exclusive, &*engine.reporter)
}

pub fn default_name(store: &Store) -> Result<String> {
    store.read(images::chosen)?.map_or_else(|| debian::image_name(&[]), Ok)
}

pub fn named(store: &Store, name: &str) -> Result<Option<Stored>> {
    store.read(|db| images::named(db, name))
}

/// The newest Debian image that belay built itself.
pub(crate) fn any_debian(store: &Store) -> Result<Option<Stored>> {
    let name = debian::image_name(&[])?;
    store.read(|db| images::newest_variant(db, &name))
}

pub(crate) fn spare_kernel(store: &Store) -> Result<Option<SpareKernel>> {
    store.read(images::spare_kernel)
}

/// Marks the layers and kernels of all images as in use.
pub fn mark(store: &Store, live: &mut Live) -> Result<()> {
    for (_, _, image) in store.read(images::all::<Stored>)? {
        image.layers.iter().try_for_each(|layer| layer.content.mark(store, live))?;
        image.kernel.mark(store, live)?;
    }
    let Some(spare) = spare_kernel(store)? else { return Ok(()) };
    spare.modules.content.mark(store, live).and_then(|()| spare.kernel.mark(store, live))
}

//! What the store has made from each image so far, on the way to a template.

use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::path::TreePath;
use belay_catalog::images;
use belay_history::sandbox::Engine;
use belay_history::state::SavedState;
use belay_image::account::Defaults;
use belay_image::ext4::Ext4;
use belay_image::origin::Origin;
use belay_image::stored::Stored;
use belay_image::tools::can_have_mmdebstrap;
use belay_image::{acquire, stored};
use belay_store::{Blocks, Hash, Live, Store};
use belay_tree::files::Files;
use serde::{Deserialize, Serialize};

use super::options::MachineOptions;
use super::state::MachineState;

/// The work that is still needed before a machine with given options can be created.
pub struct Outstanding {
    pub formats_disk: bool,
    pub builds_debian: bool,
    pub fetches_kernel: bool,
}

pub(super) fn origin(store: &Store, options: &MachineOptions) -> Result<Origin> {
    match (&options.image, &options.packages[..]) {
        (Some(text), []) => Origin::parse(text),
        (None, []) => Origin::parse(&stored::default_name(store)?),
        (None, packages) => Ok(Origin::Debian(packages.to_vec())),
        _ => Err(Error::usage("packages can be added only to belay's own image")
            .with_hint("install them in the machine")),
    }
}

/// Looks up an image in the store. Returns `None` if the image's file has changed since it was imported. If that file
/// has been deleted, the stored image is still used.
pub(super) fn find(store: &Store, origin: &Origin) -> Result<Option<Stored>> {
    Ok(stored::named(store, &origin.name()?)?
        .filter(|image| origin.stamp().is_none_or(|now| Some(now) == image.stamp)))
}

pub(super) fn disk_key(bytes: u64) -> String {
    format!("disk={bytes}")
}

pub(crate) fn outstanding(engine: &Engine, options: &MachineOptions) -> Result<Outstanding> {
    let origin = origin(&engine.store, options)?;
    let is_there = find(&engine.store, &origin)?.is_some();
    let disk = artifact(&engine.store, &origin.name()?, &disk_key(options.disk_bytes))?;
    let (is_debian, lacks_kernel) = (matches!(origin, Origin::Debian(_)), acquire::lacks_kernel(engine)?);
    let can_build = can_have_mmdebstrap(engine.host());
    Ok(Outstanding {
        formats_disk: !is_there || disk.is_none(),
        builds_debian: !is_there && (is_debian || (lacks_kernel && can_build)),
        fetches_kernel: !is_there && !is_debian && lacks_kernel && !can_build,
    })
}

pub fn files(engine: &Engine, disk: Blocks) -> Result<Files> {
    Ok(Files { tree: Arc::new(Ext4::open(&engine.store, disk)?), root: TreePath::machine_root() })
}

/// Marks all images, and all that was made from them, as in use.
pub fn mark_images(store: &Store, live: &mut Live) -> Result<()> {
    stored::mark(store, live)?;
    store.read(images::artifacts)?.iter().try_for_each(|artifact| match artifact {
        Artifact::Disk(disk) => disk.mark(store, live),
        Artifact::Template { state, .. } => state.mark(store, live),
        Artifact::Answer(_) => Ok(()),
    })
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

pub(super) fn artifact(store: &Store, image: &str, key: &str) -> Result<Option<Artifact>> {
    store.read(|db| images::artifact(db, image, key))
}

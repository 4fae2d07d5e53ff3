//! Brings an image into the store, with a kernel for it. If that fails, nothing of it stays.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use object::read::archive::ArchiveFile;

use super::catalog::{self, SpareKernel, Stored};
use super::oci::Import;
use super::origin::Origin;
use super::registry::Registry;
use super::{Blob, Config, Kernel, bad_image, debian, layers};
use crate::engine::Engine;
use crate::error::{Context, Result, reason};
use crate::machine::tools;
use crate::store::Writer;

/// The caller holds the lock on images.
pub(super) fn acquire(engine: &Engine, origin: &Origin) -> Result<()> {
    origin.check_exists()?;
    tools::MKE2FS.find(engine.host())?;
    let (name, stamp) = (origin.name()?, origin.stamp());
    let writer = Writer::new(&engine.store, &*engine.reporter)?;
    let import = |tag| Import { engine, writer: &writer, tag };
    let imported = match origin {
        Origin::Debian(packages) => {
            let image = build_debian(engine, &writer, packages)?;
            return writer.commit(|db, _| catalog::keep_image(db, &name, &image));
        }
        Origin::Registry(reference) => import(None).pull(Registry::new(engine.host(), reference.clone())),
        Origin::File { path, tag } => import(tag.as_deref()).file(path),
    };
    let (mut layers, config) =
        imported.map_err(|error| error.within(format_args!("cannot use the image {name}")))?;
    let SpareKernel { kernel, modules } = spare_kernel(engine)?;
    layers.push(modules);
    writer.commit(|db, _| catalog::keep_image(db, &name, &Stored { layers, kernel, config, stamp }))
}

/// Whether getting `origin` would run mmdebstrap.
pub(super) fn needs_debian(engine: &Engine, origin: &Origin) -> Result<bool> {
    let store = &*engine.store;
    Ok(matches!(origin, Origin::Debian(_))
        || (catalog::spare_kernel(store)?.is_none() && catalog::any_debian(store)?.is_none()))
}

fn build_debian(engine: &Engine, writer: &Writer, packages: &[String]) -> Result<Stored> {
    let reporter = &*engine.reporter;
    let mut tar = debian::bootstrap(engine, packages)?;
    reporter.step("storing the image", 0, None)?;
    let found = tar.rewind().and_then(|()| Kernel::from_archive(BufReader::new(&tar), writer, reporter));
    let (kernel, _) = found.doing("take the kernel from the image")?;
    let layers = vec![Blob::save(&tar, writer, reporter).doing("store the image")?];
    Ok(Stored {
        layers,
        kernel,
        config: Config { working_dir: Some("/root".to_owned()), ..Config::default() },
        stamp: None,
    })
}

fn spare_kernel(engine: &Engine) -> Result<SpareKernel> {
    loop {
        match (catalog::spare_kernel(&engine.store)?, catalog::any_debian(&engine.store)?) {
            (Some(spare), _) => return Ok(spare),
            (None, Some(debian)) => {
                engine.reporter.step("taking the kernel from Debian's image", 0, None)?;
                keep_kernel(engine, debian.layers[0].open(&engine.store)?, false)
                    .doing("take the kernel from the image")?;
            }
            (None, None) => {
                engine.reporter.notice("an image brings no kernel, so Debian's is needed first");
                acquire(engine, &Origin::Debian(Vec::new()))?;
            }
        }
    }
}

fn keep_kernel(engine: &Engine, archive: impl Read, is_supplied: bool) -> io::Result<()> {
    let reporter = &*engine.reporter;
    let writer = Writer::new(&engine.store, reporter)?;
    let (kernel, modules) = Kernel::from_archive(archive, &writer, reporter)?;
    let layer: File = engine.store.scratch_file()?;
    modules.write_layer(&layer)?;
    let spare = SpareKernel { kernel, modules: Blob::save(&layer, &writer, reporter)? };
    Ok(writer.commit(|db, _| catalog::keep_kernel(db, &spare, is_supplied))?)
}

impl Engine {
    /// Takes the kernel for images that are imported from now on from a Debian package, so that none need be built.
    pub fn supply_kernel(&self, package: &Path) -> Result<()> {
        let bytes = std::fs::read(package).doing(format_args!("read {}", package.display()))?;
        self.reporter.step("reading the kernel", 0, None)?;
        let members = ArchiveFile::parse(&*bytes)
            .into_iter()
            .flat_map(|archive| archive.members())
            .map_while(Result::ok);
        let data = members
            .filter(|member| member.name().starts_with(b"data.tar"))
            .find_map(|member| member.data(&*bytes).ok());
        let data = data.ok_or_else(|| io::Error::other("it is not a Debian package"));
        data.and_then(|data| keep_kernel(self, layers::decompress(data)?, true)).map_err(|error| {
            error.downcast().unwrap_or_else(|error| {
                bad_image(format!("{} has no kernel for machines: {}", package.display(), reason(&error)))
                    .with_hint(format!("give {}", tools::KERNEL_PACKAGE))
            })
        })
    }
}

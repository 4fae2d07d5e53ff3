//! Builds or imports an image into the store, with a kernel for it. A failure leaves no part of the image behind.

use std::fs::File;
use std::io;
use std::io::{BufReader, Read, Seek};
use std::path::Path;

use belay_base::error::{Context, Result, reason};
use belay_catalog::images;
use belay_history::sandbox::Engine;
use belay_store::Writer;
use object::read::archive::ArchiveFile;

use crate::blob::{Blob, bad_image};
use crate::kernel::Kernel;
use crate::oci::Import;
use crate::origin::Origin;
use crate::registry::Registry;
use crate::stored::{Config, SpareKernel, Stored};
use crate::tools::can_have_mmdebstrap;
use crate::{debian, layers, mirror, stored, tools};

/// A small image whose apt sources name a Debian mirror.
const IMAGE_WITH_MIRROR: &str = "debian:13-slim";

/// Builds or imports the image at `origin`. The caller must hold the lock on images.
pub fn acquire(engine: &Engine, origin: &Origin) -> Result<()> {
    origin.check_exists()?;
    tools::MKE2FS.find(engine.host())?;
    let (name, stamp) = (origin.name()?, origin.stamp());
    let writer = Writer::new(&engine.store, &*engine.reporter)?;
    let import = |tag| Import { engine, writer: &writer, tag };
    let imported = match origin {
        Origin::Debian(packages) => {
            let image = build_debian(engine, &writer, packages)?;
            return writer.commit(|db, _| images::keep(db, &name, &image));
        }
        Origin::Registry(reference) => import(None).pull(Registry::new(engine.host(), reference.clone())),
        Origin::File { path, tag } => import(tag.as_deref()).file(path),
    };
    let (mut layers, config) =
        imported.map_err(|error| error.within(format_args!("cannot use the image {name}")))?;
    let _lease = engine.store.lease(&*engine.reporter)?;
    writer.commit(|_, _| Ok(()))?;
    let SpareKernel { kernel, modules } = spare_kernel(engine, &layers)?;
    layers.push(modules);
    engine.store.write(|db| images::keep(db, &name, &Stored { layers, kernel, config, stamp }))
}

/// Whether the store lacks a kernel to give to images that have none of their own.
pub fn lacks_kernel(engine: &Engine) -> Result<bool> {
    Ok(stored::spare_kernel(&engine.store)?.is_none() && stored::any_debian(&engine.store)?.is_none())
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

/// Returns the kernel for images that have none, and gets one first if necessary. `layers` belong to the image that
/// needs the kernel. The caller must hold a lease on the store.
fn spare_kernel(engine: &Engine, layers: &[Blob]) -> Result<SpareKernel> {
    loop {
        match (stored::spare_kernel(&engine.store)?, stored::any_debian(&engine.store)?) {
            (Some(spare), _) => return Ok(spare),
            (None, Some(debian)) => {
                engine.reporter.step("taking the kernel from Debian's image", 0, None)?;
                keep_kernel(engine, debian.layers[0].open(&engine.store)?, false)
                    .doing("take the kernel from the image")?;
            }
            (None, None) if !can_have_mmdebstrap(engine.host()) => fetch_kernel(engine, layers)?,
            (None, None) => {
                engine.reporter.notice("an image brings no kernel, so Debian's is needed first");
                acquire(engine, &Origin::Debian(Vec::new()))?;
            }
        }
    }
}

/// Downloads Debian's kernel from the mirror that `layers` name, or else from the mirror of Debian's official image.
fn fetch_kernel(engine: &Engine, layers: &[Blob]) -> Result<()> {
    let mirror_in = |layers: &[Blob]| {
        let named = |layer: &Blob| mirror::named_in(layer.open(&engine.store)?).doing("read the image");
        layers.iter().find_map(|layer| named(layer).transpose()).transpose()
    };
    let of_debians_image = || {
        let Origin::Registry(reference) = Origin::parse(IMAGE_WITH_MIRROR)? else { return Ok(None) };
        let writer = Writer::new(&engine.store, &*engine.reporter)?;
        let (layers, _) =
            Import { engine, writer: &writer, tag: None }.pull(Registry::new(engine.host(), reference))?;
        writer.commit(|_, _| Ok(())).and_then(|()| mirror_in(&layers))
    };
    let fetch = || {
        tools::GPGV.find(engine.host())?;
        let mirror = mirror_in(layers)?.map_or_else(of_debians_image, |own| Ok(Some(own)))?;
        let mirror = mirror.ok_or_else(|| bad_image(format!("{IMAGE_WITH_MIRROR} names no mirror")))?;
        engine.reporter.step("fetching Debian's kernel", 0, None)?;
        let package = mirror::fetch_kernel(engine.host(), &mirror, debian::KEYS).doing("download it")?;
        keep_package(engine, &package).doing("read it")
    };
    fetch().map_err(|error| {
        let hint = format!("`belay setup --kernel FILE` takes {}", tools::KERNEL_PACKAGE);
        error.within("cannot get a kernel for the image").with_hint(hint)
    })
}

fn keep_package(engine: &Engine, package: &[u8]) -> io::Result<()> {
    let members =
        ArchiveFile::parse(package).into_iter().flat_map(|archive| archive.members()).map_while(Result::ok);
    let data = members
        .filter(|member| member.name().starts_with(b"data.tar"))
        .find_map(|member| member.data(package).ok());
    keep_kernel(
        engine,
        layers::decompress(data.ok_or_else(|| io::Error::other("it is not a Debian package"))?)?,
        true,
    )
}

fn keep_kernel(engine: &Engine, archive: impl Read, is_supplied: bool) -> io::Result<()> {
    let reporter = &*engine.reporter;
    let writer = Writer::new(&engine.store, reporter)?;
    let (kernel, modules) = Kernel::from_archive(archive, &writer, reporter)?;
    let layer: File = engine.store.scratch_file()?;
    modules.write_layer(&layer)?;
    let spare = SpareKernel { kernel, modules: Blob::save(&layer, &writer, reporter)? };
    Ok(writer.commit(|db, _| images::keep_spare_kernel(db, &spare, is_supplied))?)
}

/// Takes the kernel from a Debian package, and uses it for the images that are imported later. No Debian image then
/// has to be built to get a kernel.
pub fn supply_kernel(engine: &Engine, package: &Path) -> Result<()> {
    let bytes = std::fs::read(package).doing(format_args!("read {}", package.display()))?;
    engine.reporter.step("reading the kernel", 0, None)?;
    keep_package(engine, &bytes).map_err(|error| {
        error.downcast().unwrap_or_else(|error| {
            bad_image(format!("{} has no kernel for machines: {}", package.display(), reason(&error)))
                .with_hint(format!("give {}", tools::KERNEL_PACKAGE))
        })
    })
}

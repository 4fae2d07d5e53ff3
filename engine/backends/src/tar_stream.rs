//! Packs files into a tar stream and unpacks one. Every copy into or out of a sandbox goes this way.

use std::fs::File;
use std::io;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use belay_base::error::{Context, Result};
use belay_base::path::{TreePath, host_path};
use belay_base::progress::Reporter;
use belay_base::sys::files::mode_from;
use belay_image::ext4::Ext4;
use belay_image::tar_header::header;
use belay_store::Hash;
use belay_tree::files::{FileKind, Files, MAX_DEPTH, Node};
use belay_tree::handles;
use bstr::BStr;
use rustix::fs::{AtFlags, fchmod, mkdirat, symlinkat, unlinkat};
use tar::{Builder, EntryType, Header};

/// Runs `pack` and `unpack` in parallel, joined by a pipe, and returns the failure that came first.
pub fn through_pipe(
    pack: impl FnOnce(&mut io::PipeWriter) -> io::Result<()> + Send,
    unpack: impl FnOnce(File) -> io::Result<()>,
) -> io::Result<()> {
    let (reader, mut writer) = io::pipe()?;
    std::thread::scope(|scope| {
        let packer = scope.spawn(move || pack(&mut writer));
        let unpacked = unpack(File::from(OwnedFd::from(reader)));
        match packer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            // A broken pipe only means that `unpack` failed, so in that case return the error of `unpack`.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            _ => unpacked,
        }
    })
}

/// Unpacks a tar stream below `base`, following no symbolic link, and drops set-user-id and set-group-id bits.
pub fn unpack(
    archive: impl Read,
    base: &Path,
    below: &TreePath,
    may_replace: impl Fn(&TreePath) -> Result<()>,
) -> io::Result<()> {
    std::fs::create_dir_all(base)?;
    let base = OwnedFd::from(File::open(base)?);
    let enter = |parent: OwnedFd, name: &[u8], mode: u32| {
        // An error is ignored: if the directory is missing or unusable, opening it below fails.
        let _ = mkdirat(&parent, name, mode_from(mode | 0o700));
        handles::open_dir(parent, name).map_err(|_| {
            io::Error::other(format!("{} is a link or a file, or cannot be created", BStr::new(name)))
        })
    };
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let path = below.resolve(&entry.path_bytes()).ok_or(io::ErrorKind::InvalidData)?;
        let parent = path
            .parent()
            .unwrap_or_default()
            .parts()
            .try_fold(base.try_clone()?, |parent, name| enter(parent, name, 0o777))?;
        let (name, mode): (&[u8], _) = (path.name(), entry.header().mode()? & 0o777);
        if entry.header().entry_type().is_dir() {
            enter(parent, name, mode)?;
            continue;
        }
        if handles::stat(&parent, name).is_ok() {
            may_replace(&path)?;
            unlinkat(&parent, name, AtFlags::empty())?;
        }
        if let Some(target) = entry.link_name_bytes() {
            symlinkat(&*target, &parent, name)?;
            continue;
        }
        let mut file = handles::create_file(&parent, name)?;
        io::copy(&mut entry, &mut file)?;
        fchmod(file, mode_from(mode))?;
    }
    Ok(())
}

pub fn pack_host(
    builder: &mut Builder<impl Write>,
    source: &Path,
    name: &Path,
    reporter: &dyn Reporter,
) -> io::Result<()> {
    reporter.step("copying", 0, None)?;
    let metadata = source.symlink_metadata()?;
    let mode = std::os::unix::fs::MetadataExt::mode(&metadata) & 0o777;
    if metadata.is_dir() {
        builder.append_data(&mut header(EntryType::Directory, mode, 0), name, io::empty())?;
        for entry in std::fs::read_dir(source)? {
            let entry = entry?;
            pack_host(builder, &entry.path(), &name.join(entry.file_name()), reporter)?;
        }
    } else if metadata.is_symlink() {
        builder.append_link(&mut header(EntryType::Symlink, mode, 0), name, source.read_link()?)?;
    } else if metadata.is_file() {
        let file = File::open(source).doing(format_args!("read {}", source.display()))?;
        append_file(builder, name, header(EntryType::Regular, mode, metadata.len()), file)?;
    } else {
        reporter.notice(&format!("{} is not copied: it is a socket, pipe or device", source.display()));
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub enum Owners<'a> {
    /// Keeps each file's owner, and also the extended attributes that it has on this disk.
    Kept(&'a Ext4),
    Dropped,
}

/// Appends the extended attributes of `node` to the archive. They apply to the entry that is added next.
pub(crate) fn append_attributes(
    builder: &mut Builder<impl Write>,
    disk: &Ext4,
    node: &Node,
) -> io::Result<()> {
    let all = disk.attributes(node)?;
    let whole = all.iter().map(|(name, value)| format!("{}={}", hex::encode(name), hex::encode(value)));
    let whole = Vec::from_iter(whole).join(" ");
    // Also write the standard keys, for the guest agent in a machine that an older belay saved.
    let usual =
        Vec::from_iter(all.iter().map(|(name, value)| (format!("SCHILY.xattr.{}", BStr::new(name)), value)));
    let usual = usual.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
    builder
        .append_pax_extensions([(belay_wire::replace::ATTRIBUTES, whole.as_bytes())].into_iter().chain(usual))
}

pub fn pack_tree(
    builder: &mut Builder<impl Write>,
    files: &Files,
    node: &Node,
    name: &Path,
    owners: Owners,
    reporter: &dyn Reporter,
) -> io::Result<()> {
    reporter.step("copying", 0, None)?;
    let header = |kind, size| {
        let mut header = header(kind, node.mode, size);
        if let Owners::Kept(_) = owners {
            header.set_uid(node.uid.into());
            header.set_gid(node.gid.into());
        }
        header
    };
    match node.kind {
        FileKind::Dir if name.components().count() <= MAX_DEPTH => {
            builder.append_data(&mut header(EntryType::Directory, 0), name, io::empty())?;
            for (child_name, child) in files.list(node)? {
                pack_tree(builder, files, &child, &name.join(host_path(&child_name)), owners, reporter)?;
            }
        }
        FileKind::Symlink => {
            builder.append_link(
                &mut header(EntryType::Symlink, 0),
                name,
                host_path(&files.link_target(node)?),
            )?;
        }
        FileKind::File => {
            if let Owners::Kept(disk) = owners
                && node.xattrs != Hash::ZERO
            {
                append_attributes(builder, disk, node)?;
            }
            append_file(builder, name, header(EntryType::Regular, node.size), files.open(node)?)?
        }
        FileKind::Dir => reporter.notice(&format!("{} is not copied: nested too deeply", name.display())),
        FileKind::Other => {
            let why = node
                .left_out
                .map_or_else(|| "a socket, pipe or device".to_owned(), |reason| reason.to_string());
            reporter.notice(&format!("{} is not copied: {why}", name.display()));
        }
    }
    Ok(())
}

/// Appends a file, and fails if the file shrinks while it is read, because its header already states the size.
fn append_file(
    builder: &mut Builder<impl Write>,
    name: &Path,
    mut header: Header,
    file: impl Read,
) -> io::Result<()> {
    let mut data = file.take(header.size()?);
    builder.append_data(&mut header, name, &mut data)?;
    match data.limit() {
        0 => Ok(()),
        _ => Err(io::Error::other(format!("{} shrank while it was read", name.display()))),
    }
}

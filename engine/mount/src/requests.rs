//! Answers a guest's FUSE requests. A request may not have come from the guest's kernel, so nothing in it is trusted.

use std::fs::File;
use std::io::IoSlice;

use belay_base::path::TreePath;
use belay_wire::fuse::{EXECUTE, LONG, SET_ID, STREAMED, USER_XATTRS, opcode};
use belay_wire::{MAX_FUSE_DATA, MAX_FUSE_REQUESTS, fuse};
use bstr::{BStr, ByteSlice};
use rustix::fs as sys;
use rustix::fs::{
    AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags, SeekFrom, Timespec, Timestamps,
    XattrFlags,
};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::body::{Body, bytes};
use super::confined::{link, set_mode, stat};
use super::nodes::NodeId;
use super::share::{Owner, Share};

const MAX_XATTR_BYTES: usize = 64 << 10;
/// The most bytes that one request copies, so that it does not delay other requests or a checkpoint for long.
const MAX_COPY: u64 = 64 << 20;

const SEEK_DATA: u32 = 3;
const DONE: Vec<u8> = Vec::new();
/// The requests that raise no inotify event on the host.
const READING: [u32; 8] = [
    opcode::LOOKUP,
    opcode::GETATTR,
    opcode::READ,
    opcode::READDIRPLUS,
    opcode::READLINK,
    opcode::ACCESS,
    opcode::OPENDIR,
    opcode::GETXATTR,
];

impl Share {
    /// Returns the reply to `request`. There is none if it is too short to have a header, or if the guest has answered it
    /// itself. In that case a failure is the error.
    pub(super) fn serve(&mut self, request: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut body = Body(request);
        let Ok(header) = body.take::<fuse::Header>() else { return Ok(None) };
        let may_change = !READING.contains(&header.opcode);
        may_change.then(|| self.collect_events());
        let outcome = self.dispatch(&header, body);
        may_change.then(|| {
            self.collect_events_after(
                ![opcode::SETATTR, opcode::RELEASE, opcode::CREATE].contains(&header.opcode),
            )
        });
        match header.unique {
            STREAMED => outcome.map(|_| None),
            unique => Ok(Some(fuse::reply(unique, outcome.map_err(Errno::raw_os_error)))),
        }
    }

    fn dispatch(&mut self, header: &fuse::Header, mut body: Body) -> Result<Vec<u8>> {
        let (code, id) = (header.opcode, NodeId(header.node));
        // What root creates belongs to the directory's owner, so that an image's user can work with it.
        let owner = if header.uid == 0 { self.owner_of(id) } else { (header.uid, header.gid) };
        if matches!(
            code,
            opcode::SETATTR | opcode::WRITE | opcode::FALLOCATE | opcode::SETXATTR | opcode::REMOVEXATTR
        ) {
            self.note_written(id);
        }
        match code {
            opcode::INIT => Ok(bytes(init(body.take()?))),
            opcode::LOOKUP => match self.look_up(id, body.name()?) {
                // An entry without a node says for how long the name counts as missing.
                Err(Errno::NOENT) if self.cache.validity_in(id) == LONG => {
                    Ok(bytes(fuse::EntryOut { valid_seconds: [LONG, 0], ..Default::default() }))
                }
                found => found.map(bytes),
            },
            opcode::GETATTR => self.attributes(id).map(bytes),
            opcode::SETATTR => self.set_attributes(id, &body.take()?).map(bytes),
            opcode::ACCESS => self.access(id, body.take()?).map(|()| DONE),
            opcode::READLINK => Ok(sys::readlinkat(&*self.reach(id)?.0, "", Vec::new())?.into_bytes()),
            opcode::STATFS => self.statistics().map(bytes),

            opcode::MKNOD => {
                let fuse::MknodIn { mode, .. } = body.take()?;
                self.make(id, body.name()?, mode, owner).map(bytes)
            }
            opcode::MKDIR => {
                let fuse::MkdirIn { mode, .. } = body.take()?;
                self.make(id, body.name()?, mode & 0o7777 | FileType::Directory.as_raw_mode(), owner)
                    .map(bytes)
            }
            opcode::SYMLINK => {
                let (name, target) = (body.name()?, body.text()?);
                self.add(id, name, owner, |parent, name| sys::symlinkat(target.as_bytes(), parent, name))
                    .map(bytes)
            }
            opcode::LINK => self.hard_link(NodeId(body.take()?), id, body.name()?).map(bytes),
            opcode::UNLINK => self.remove(id, body.name()?, AtFlags::empty()),
            opcode::RMDIR => self.remove(id, body.name()?, AtFlags::REMOVEDIR),
            opcode::RENAME => {
                let directory = NodeId(body.take()?);
                self.rename((id, body.name()?), (directory, body.name()?), RenameFlags::empty())
            }
            opcode::RENAME2 => {
                let fuse::RenameIn { directory, flags, .. } = body.take()?;
                let flags = RenameFlags::from_bits_retain(flags);
                self.rename((id, body.name()?), (NodeId(directory), body.name()?), flags)
            }

            opcode::CREATE => self.create(id, body.take()?, body.name()?, owner),
            opcode::OPEN if self.must_look_again(id) => Err(Errno::STALE),
            opcode::OPEN => self.open_file(id, OFlags::from_bits_retain(body.take()?)).map(bytes),
            opcode::RELEASE => {
                self.note_touched(id);
                self.release(id);
                Ok(DONE)
            }
            opcode::READ => self.read(id, &body.take()?),
            opcode::WRITE => {
                // The kernel ignores the second field. It tells the guest agent whether all was written.
                self.write(id, &body.take()?, body.0)
                    .map(|size| bytes([size as u32, (size == body.0.len()).into()]))
            }
            opcode::FSYNC | opcode::FSYNCDIR => sys::fsync(&*self.file(id, false)?).map(|()| DONE),
            opcode::FALLOCATE => {
                let fuse::FallocateIn { offset, length, mode, .. } = body.take()?;
                let flags = FallocateFlags::from_bits_retain(mode);
                sys::fallocate(&*self.file(id, true)?, flags, offset, length).map(|()| DONE)
            }
            opcode::LSEEK => {
                let fuse::SeekIn { offset, whence, .. } = body.take()?;
                let wanted =
                    if whence == SEEK_DATA { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) };
                sys::seek(&*self.file(id, false)?, wanted).map(bytes)
            }
            opcode::COPY_FILE_RANGE => self.copy(id, body.take()?).map(|size| bytes([size as u32, 0])),

            // After this answer the kernel opens directories by itself, and caches their listings.
            opcode::OPENDIR if self.cache.validity_in(id) == LONG => Err(Errno::NOSYS),
            opcode::OPENDIR => Ok(bytes(fuse::OpenOut::default())),
            opcode::READDIRPLUS => {
                let fuse::TransferIn { offset, size, .. } = body.take()?;
                self.list(id, offset, size.min(MAX_FUSE_DATA) as usize)
            }
            opcode::RELEASEDIR | opcode::DESTROY => Ok(DONE),

            opcode::GETXATTR | opcode::LISTXATTR => {
                let fuse::XattrIn { size, .. } = body.take()?;
                match self.read_xattr(id, (code == opcode::GETXATTR).then(|| body.text()).transpose()?)? {
                    value if size == 0 => Ok(bytes([value.len() as u32, 0])),
                    value if value.len() > size as usize => Err(Errno::RANGE),
                    value => Ok(value),
                }
            }
            opcode::SETXATTR => {
                let (fuse::XattrIn { flags, .. }, name) = (body.take()?, body.text()?);
                let flags = XattrFlags::from_bits_retain(flags);
                self.write_xattr(id, name, |path| sys::setxattr(path, name.as_bytes(), body.0, flags))
            }
            opcode::REMOVEXATTR => {
                let name = body.text()?;
                self.write_xattr(id, name, |path| sys::removexattr(path, name.as_bytes()))
            }
            _ => Err(Errno::NOSYS),
        }
    }

    /// Sets a file's mode, size and times, and the owner that the guest sees.
    fn set_attributes(&mut self, id: NodeId, wanted: &fuse::SetAttrIn) -> Result<fuse::AttrOut> {
        self.folder.check_writable()?;
        let (handle, found) = self.reach(id)?;
        if wanted.valid & fuse::SET_MODE != 0 {
            match FileType::from_raw_mode(found.stx_mode.into()) {
                FileType::Symlink => return Err(Errno::OPNOTSUPP),
                FileType::BlockDevice | FileType::CharacterDevice => return Err(Errno::PERM),
                kind if kind != FileType::Directory && wanted.mode & SET_ID != 0 => return Err(Errno::PERM),
                _ => set_mode(&handle, wanted.mode)?,
            }
        }
        if wanted.valid & fuse::SET_SIZE != 0 {
            sys::ftruncate(&*self.file(id, true)?, wanted.size)?;
        }
        let time = |index: usize| match fuse::SET_TIMES[index] {
            (_, now) if wanted.valid & now != 0 => Timespec { tv_sec: 0, tv_nsec: sys::UTIME_NOW },
            (given, _) if wanted.valid & given != 0 => {
                Timespec { tv_sec: wanted.seconds[index], tv_nsec: wanted.nanoseconds[index].into() }
            }
            _ => Timespec { tv_sec: 0, tv_nsec: sys::UTIME_OMIT },
        };
        let times = Timestamps { last_access: time(0), last_modification: time(1) };
        sys::utimensat(CWD, link(&handle), &times, AtFlags::empty())?;
        let (given, (uid, gid)) = (|flag: u32| wanted.valid & flag != 0, self.owner_of(id));
        self.set_owner(
            id,
            (
                if given(fuse::SET_USER) { wanted.uid } else { uid },
                if given(fuse::SET_GROUP) { wanted.gid } else { gid },
            ),
        );
        self.attributes(id)
    }

    /// Checks access as for root, who may do everything except run a file that has no execute bit.
    fn access(&mut self, id: NodeId, wanted: u32) -> Result<()> {
        let mode = u32::from(self.reach(id)?.1.stx_mode);
        let may_run = mode & 0o111 != 0 || FileType::from_raw_mode(mode) == FileType::Directory;
        if wanted & EXECUTE != 0 && !may_run { Err(Errno::ACCESS) } else { Ok(()) }
    }

    fn statistics(&self) -> Result<fuse::StatfsOut> {
        let found = sys::statvfs(&self.folder.root)?;
        Ok(fuse::StatfsOut {
            blocks: [found.f_blocks, found.f_bfree, found.f_bavail],
            files: [found.f_files, found.f_ffree],
            block_size: found.f_bsize as u32,
            name_length: found.f_namemax as u32,
            fragment_size: found.f_frsize as u32,
            unused: [0; 7],
        })
    }

    fn path_to_change(&mut self, parent: NodeId, name: &BStr) -> Result<TreePath> {
        self.cache.touched.push((parent, name.to_owned()));
        self.path(parent, name)
    }

    fn make(&mut self, parent: NodeId, name: &BStr, mode: u32, owner: Owner) -> Result<fuse::EntryOut> {
        let (kind, path) = (FileType::from_raw_mode(mode), self.path_to_change(parent, name)?);
        let wanted = Mode::from_raw_mode(mode & !SET_ID);
        match kind {
            FileType::Directory => {
                self.folder.change([&path], |[(parent, name)]| sys::mkdirat(parent, name, wanted))?
            }
            FileType::RegularFile | FileType::Fifo | FileType::Socket => {
                self.folder.check_movable(&path)?;
                self.folder
                    .change([&path], |[(parent, name)]| sys::mknodat(parent, name, kind, wanted, 0))?;
            }
            _ => return Err(Errno::PERM),
        }
        self.written.add(path.clone());
        // The guest has applied its own umask, so undo the effect of the host's umask.
        let handle = self.folder.find(&path)?;
        let given = u32::from(stat(&handle)?.stx_mode);
        if given & 0o777 != mode & 0o777 && FileType::from_raw_mode(given) == kind {
            // Ignore errors: some filesystems have no modes.
            let _ = set_mode(&handle, given & !0o777 | mode & 0o777);
        }
        self.nodes.unlink(parent, name);
        self.look_up_as(parent, name, owner)
    }

    fn add(
        &mut self,
        parent: NodeId,
        name: &BStr,
        owner: Owner,
        add: impl Fn(&File, &[u8]) -> Result<()>,
    ) -> Result<fuse::EntryOut> {
        let path = self.path_to_change(parent, name)?;
        self.folder.check_movable(&path)?;
        self.folder.change([&path], |[(parent, name)]| add(parent, name))?;
        self.written.add(path);
        self.nodes.unlink(parent, name);
        self.look_up_as(parent, name, owner)
    }

    fn hard_link(&mut self, existing: NodeId, parent: NodeId, name: &BStr) -> Result<fuse::EntryOut> {
        let (handle, found) = self.reach(existing)?;
        let kind = FileType::from_raw_mode(found.stx_mode.into());
        if u32::from(found.stx_mode) & SET_ID != 0
            || matches!(kind, FileType::BlockDevice | FileType::CharacterDevice)
        {
            return Err(Errno::PERM);
        }
        self.note_touched(existing);
        self.add(parent, name, self.owner_of(existing), |parent, name| {
            sys::linkat(CWD, link(&handle), parent, name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    fn remove(&mut self, parent: NodeId, name: &BStr, flags: AtFlags) -> Result<Vec<u8>> {
        let path = self.path_to_change(parent, name)?;
        self.folder.check_movable(&path)?;
        self.hold_on_to(parent, name);
        self.folder.change([&path], |[(parent, name)]| sys::unlinkat(parent, name, flags))?;
        self.written.add(path);
        self.nodes.unlink(parent, name);
        Ok(DONE)
    }

    fn rename(&mut self, from: (NodeId, &BStr), to: (NodeId, &BStr), flags: RenameFlags) -> Result<Vec<u8>> {
        // Reject the remaining flag, `RENAME_WHITEOUT`, which would create a device file.
        if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let paths = [&self.path_to_change(from.0, from.1)?, &self.path_to_change(to.0, to.1)?];
        paths.iter().try_for_each(|path| self.folder.check_movable(path))?;
        self.hold_on_to(to.0, to.1);
        self.folder.change(paths, |[from, to]| sys::renameat_with(from.0, from.1, to.0, to.1, flags))?;
        paths.into_iter().for_each(|path| self.written.add_tree(path.clone()));
        self.nodes.rename(from, to, flags.contains(RenameFlags::EXCHANGE));
        Ok(DONE)
    }

    fn create(
        &mut self,
        parent: NodeId,
        wanted: fuse::CreateIn,
        name: &BStr,
        owner: Owner,
    ) -> Result<Vec<u8>> {
        let flags = OFlags::from_bits_retain(wanted.flags);
        let entry = match self.make(
            parent,
            name,
            wanted.mode & 0o7777 | FileType::RegularFile.as_raw_mode(),
            owner,
        ) {
            // The host has created the file since the guest looked it up.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => return Err(Errno::STALE),
            made => made?,
        };
        Ok([bytes(entry), bytes(self.open_file(NodeId(entry.node), flags - OFlags::TRUNC)?)].concat())
    }

    fn open_file(&mut self, id: NodeId, flags: OFlags) -> Result<fuse::OpenOut> {
        // The guest may have cached the name of a deleted file that only belay still has open, so check the name.
        if self.open.contains_key(&id) && !self.nodes.paths(id).is_empty() {
            self.reach_by_name(id)?;
        }
        let is_unchanged =
            self.acquire(id, flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC))?;
        if flags.contains(OFlags::TRUNC) {
            self.note_written(id);
            self.file(id, true).and_then(|file| sys::ftruncate(file, 0)).inspect_err(|_| self.release(id))?;
        }
        Ok(fuse::OpenOut {
            flags: if is_unchanged { fuse::KEEP_CACHE } else { 0 },
            ..fuse::OpenOut::default()
        })
    }

    /// Reads until the buffer is full, because a short reply tells the guest that the file ends there.
    fn read(&mut self, id: NodeId, wanted: &fuse::TransferIn) -> Result<Vec<u8>> {
        let file = self.file(id, false)?;
        let (mut data, mut filled) = (vec![0; wanted.size.min(MAX_FUSE_DATA) as usize], 0);
        while filled < data.len() {
            match rustix::io::pread(&file, &mut data[filled..], wanted.offset.saturating_add(filled as u64))?
            {
                0 => data.truncate(filled),
                length => filled += length,
            }
        }
        Ok(data)
    }

    fn write(&mut self, id: NodeId, wanted: &fuse::TransferIn, data: &[u8]) -> Result<usize> {
        // Append on the host: if guest and host both append, only the host knows where the file ends.
        let appends = OFlags::from_bits_retain(wanted.flags).contains(OFlags::APPEND)
            && wanted.transfer_flags & fuse::WRITE_CACHE == 0;
        let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        rustix::io::pwritev2(self.file(id, true)?, &[IoSlice::new(data)], wanted.offset, flags)
    }

    fn copy(&mut self, id: NodeId, mut wanted: fuse::CopyIn) -> Result<usize> {
        let (from, to) = (self.file(id, false)?, self.file(NodeId(wanted.to_node), true)?);
        self.note_written(NodeId(wanted.to_node));
        let length = wanted.length.min(MAX_COPY) as usize;
        sys::copy_file_range(from, Some(&mut wanted.offset), to, Some(&mut wanted.to_offset), length)
    }

    /// Returns the value of attribute `name`, or with `None` the list of names. Only the `user` namespace is shared.
    fn read_xattr(&mut self, id: NodeId, name: Option<&BStr>) -> Result<Vec<u8>> {
        if name.is_some_and(|name| !name.starts_with(USER_XATTRS)) {
            return Err(Errno::OPNOTSUPP);
        }
        let handle = self.reach(id)?.0;
        let value = self.folder.insist_on(&handle, || {
            let mut value = vec![0; MAX_XATTR_BYTES];
            let length = match name {
                Some(name) => sys::getxattr(link(&handle), name.as_bytes(), &mut value[..]),
                None => sys::listxattr(link(&handle), &mut value[..]),
            }?;
            Ok(value[..length].to_vec())
        })?;
        let shared = || value.split_inclusive(|&byte| byte == 0).filter(|name| name.starts_with(USER_XATTRS));
        Ok(if name.is_none() { shared().flatten().copied().collect() } else { value })
    }

    fn write_xattr(
        &mut self,
        id: NodeId,
        name: &BStr,
        write: impl Fn(String) -> Result<()>,
    ) -> Result<Vec<u8>> {
        self.folder.check_writable()?;
        if !name.starts_with(USER_XATTRS) {
            return Err(Errno::OPNOTSUPP);
        }
        let handle = self.reach(id)?.0;
        self.folder.insist_on(&handle, || write(link(&handle))).map(|()| DONE)
    }
}

fn init(offered: fuse::InitIn) -> fuse::InitOut {
    let background = MAX_FUSE_REQUESTS as u16 / 4;
    fuse::InitOut {
        version: fuse::VERSION.into(),
        max_readahead: offered.max_readahead,
        flags: offered.flags & fuse::FEATURES,
        max_background: background,
        congestion_threshold: background,
        max_write: MAX_FUSE_DATA,
        time_granularity: 1,
        max_pages: (MAX_FUSE_DATA / 4096) as u16,
        ..fuse::InitOut::default()
    }
}

//! Answers in the guest what need not wait for the host, since each trip there costs several switches of threads.
//!
//! Nothing that may lose data is answered here. Creating and writing wait for the host, so a full disk is an error of the
//! very call.

use std::collections::{HashMap, HashSet};

use belay_wire::fuse::{
    self, Attr, AttrOut, EntryOut, Header, LONG, MAX_STREAMED, SET_GROUP, SET_MODE, SET_SIZE, SET_TIMES,
    SET_USER, SetAttrIn, TransferIn, opcode,
};
use zerocopy::{FromBytes, IntoBytes};

/// The most names that are remembered for the directories that programs have made.
const MAX_NAMES: usize = 100_000;

pub(super) enum Route {
    /// The guest answers, with these bytes or this error number.
    Local(Result<Vec<u8>, i32>),
    /// The guest answers, and the host carries the request out without replying.
    Streamed(Vec<u8>),
    Host,
}

#[derive(Default)]
pub(super) struct Shortcuts {
    /// Each directory that was made here, with all the names that it may have. Any other name is missing.
    made: HashMap<u64, HashSet<Vec<u8>>>,
    names: usize,
    /// The attributes of the file that was created last, while it is open.
    newest: Option<Attr>,
    /// The requests whose replies are of interest, by their ids, each with its opcode.
    awaited: HashMap<u64, u32>,
    /// How many requests were streamed since the last that waits for a reply.
    pub streamed: usize,
}

impl Shortcuts {
    /// The host has changed something, or the machine was restored.
    pub(super) fn forget(&mut self) {
        *self = Self { streamed: self.streamed, ..Self::default() };
    }

    pub(super) fn route(&mut self, header: &Header, body: &[u8]) -> Route {
        let route = match self.try_route(header, body) {
            Some(Route::Streamed(_)) if self.streamed >= MAX_STREAMED => Route::Host,
            route => route.unwrap_or(Route::Host),
        };
        match route {
            Route::Local(_) => {}
            Route::Streamed(_) => self.streamed += 1,
            Route::Host => self.streamed = 0,
        }
        route
    }

    fn try_route(&mut self, header: &Header, body: &[u8]) -> Option<Route> {
        let text = |offset: usize| body.get(offset..)?.split(|&byte| byte == 0).next();
        let newest = self.newest.take_if(|attr| attr.inode == header.node);
        match header.opcode {
            opcode::LOOKUP => {
                let is_missing = !self.made.get(&header.node)?.contains(text(0)?);
                is_missing.then_some(Route::Local(Err(libc::ENOENT)))
            }
            opcode::IOCTL => Some(Route::Local(Err(libc::ENOTTY))),
            opcode::GETXATTR => {
                self.newest = newest.or(self.newest);
                (!text(size_of::<fuse::XattrIn>())?.starts_with(fuse::USER_XATTRS))
                    .then_some(Route::Local(Err(libc::EOPNOTSUPP)))
            }
            // Every user may read and write every file, and the kernel knows of a read-only mount.
            opcode::ACCESS => (u32::read_from_prefix(body).ok()?.0 & fuse::EXECUTE == 0)
                .then(|| Route::Local(Ok(Vec::new()))),
            opcode::RELEASEDIR => Some(Route::Local(Ok(Vec::new()))),
            opcode::RELEASE => Some(Route::Streamed(Vec::new())),
            opcode::WRITE => {
                // Keep the size only once the host has taken all of the write.
                let (TransferIn { offset, size, flags, .. }, attr) =
                    (TransferIn::read_from_prefix(body).ok()?.0, newest?);
                let size = attr.size.max(offset.saturating_add(size.into()));
                self.newest = (flags & libc::O_APPEND as u32 == 0).then_some(Attr { size, ..attr });
                self.awaited.insert(header.unique, opcode::WRITE);
                None
            }
            opcode::SETATTR => {
                let is_settled = self.awaited.is_empty();
                let attr =
                    with_changes(newest.filter(|_| is_settled)?, &SetAttrIn::read_from_prefix(body).ok()?.0)?;
                self.newest = Some(attr);
                // These attributes are not valid for any time, so the kernel asks the host when a program wants them.
                Some(Route::Streamed(AttrOut { attr, ..AttrOut::default() }.as_bytes().to_vec()))
            }
            opcode::RENAME | opcode::RENAME2 => {
                self.made.remove(&header.node);
                self.made.remove(&u64::read_from_prefix(body).ok()?.0);
                None
            }
            opcode::CREATE | opcode::MKNOD => self.add_name(header, text(size_of::<fuse::CreateIn>())),
            opcode::MKDIR | opcode::LINK => self.add_name(header, text(size_of::<u64>())),
            opcode::SYMLINK => self.add_name(header, text(0)),
            opcode::COPY_FILE_RANGE => {
                self.newest = None;
                None
            }
            _ => None,
        }
    }

    fn add_name(&mut self, header: &Header, name: Option<&[u8]>) -> Option<Route> {
        if self.names >= MAX_NAMES {
            self.forget();
        }
        if [opcode::CREATE, opcode::MKDIR].contains(&header.opcode) {
            self.awaited.insert(header.unique, header.opcode);
        }
        self.made.get_mut(&header.node)?.insert(name?.to_vec());
        self.names += 1;
        None
    }

    /// Learns from the host's reply to request `unique`. Its body is empty after an error.
    pub(super) fn learn(&mut self, unique: u64, body: &[u8]) {
        let Some(code) = self.awaited.remove(&unique) else { return };
        // Only a long validity says that the host will tell of its own changes.
        let entry = EntryOut::read_from_prefix(body)
            .ok()
            .map(|(entry, _)| entry)
            .filter(|own| own.valid_seconds == [LONG; 2]);
        match code {
            opcode::CREATE => self.newest = entry.map(|entry| entry.attr),
            opcode::MKDIR => {
                self.names += 1;
                self.made.extend(entry.map(|entry| (entry.node, HashSet::new())));
            }
            // After a short write the host has left the second field at zero.
            _ if <[u32; 2]>::read_from_bytes(body).is_ok_and(|[_, is_whole]| is_whole == 1) => {}
            _ => self.newest = None,
        }
    }
}

/// `attr` after a change of mode, owner or times. `None` for a change that the host might refuse.
fn with_changes(mut attr: Attr, wanted: &SetAttrIn) -> Option<Attr> {
    let has = |flag: u32| wanted.valid & flag != 0;
    if has(SET_SIZE) || (has(SET_MODE) && wanted.mode & fuse::SET_ID != 0) {
        return None;
    }
    attr.mode = if has(SET_MODE) { attr.mode & !0o7777 | wanted.mode & 0o7777 } else { attr.mode };
    attr.uid = if has(SET_USER) { wanted.uid } else { attr.uid };
    attr.gid = if has(SET_GROUP) { wanted.gid } else { attr.gid };
    for (index, _) in SET_TIMES.iter().enumerate().filter(|(_, (given, _))| has(*given)) {
        (attr.seconds[index], attr.nanoseconds[index]) = (wanted.seconds[index], wanted.nanoseconds[index]);
    }
    Some(attr)
}

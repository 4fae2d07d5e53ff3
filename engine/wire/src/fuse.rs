//! The FUSE messages of protocol 7.38 that a mount uses, laid out as the kernel has them, and the host's [`Change`]s.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How many seconds the guest may keep names and attributes: if the host will tell of changes, and if not.
pub const LONG: u64 = 3600;
pub const SHORT: u64 = 1;
/// The id of a request that the guest has answered itself, and that gets no reply. The kernel never uses it.
pub const STREAMED: u64 = 0;
/// The most such requests in a row.
pub const MAX_STREAMED: usize = 7;
/// The most bytes in a request.
pub const MAX_REQUEST: usize = crate::MAX_FUSE_DATA as usize + 8192;
/// The only namespace of extended attributes that is shared.
pub const USER_XATTRS: &[u8] = b"user.";
pub const EXECUTE: u32 = 1;
pub const SET_ID: u32 = 0o6000;

/// Something that the host did in a mount, for which the guest raises an inotify event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub directory: u64,
    /// The node that had the name before.
    pub node: Option<u64>,
    /// Relative to the mount's root.
    pub path: ByteBuf,
    pub kind: ChangeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ChangeKind {
    Created {
        mode: u32,
    },
    /// With `is_gone`, no program has the node open, and none can ever reach it again.
    Removed {
        is_directory: bool,
        is_gone: bool,
    },
    Written {
        mode: u32,
    },
    /// Only its attributes have changed.
    Touched,
}

impl Change {
    pub fn new(directory: u64, node: Option<u64>, path: &[u8], kind: ChangeKind) -> Self {
        Self { directory, node, path: path.to_vec().into(), kind }
    }
}

pub const VERSION: (u32, u32) = (7, 38);

pub mod opcode {
    macro_rules! numbered {
        ($($name:ident = $number:literal),*) => { $(pub const $name: u32 = $number;)* };
    }
    numbered! {
        LOOKUP = 1, GETATTR = 3, SETATTR = 4, READLINK = 5, SYMLINK = 6, MKNOD = 8, MKDIR = 9, UNLINK = 10,
        RMDIR = 11, RENAME = 12, LINK = 13, OPEN = 14, READ = 15, WRITE = 16, STATFS = 17, RELEASE = 18,
        FSYNC = 20, SETXATTR = 21, GETXATTR = 22, LISTXATTR = 23, REMOVEXATTR = 24, INIT = 26, OPENDIR = 27,
        RELEASEDIR = 29, FSYNCDIR = 30, ACCESS = 34, CREATE = 35, IOCTL = 39, FLUSH = 25, DESTROY = 38, FALLOCATE = 43,
        READDIRPLUS = 44, RENAME2 = 45, LSEEK = 46, COPY_FILE_RANGE = 47
    }
}

const ASYNC_READ: u32 = 1;
const ATOMIC_O_TRUNC: u32 = 1 << 3;
const BIG_WRITES: u32 = 1 << 5;
const AUTO_INVAL_DATA: u32 = 1 << 12;
const DO_READDIRPLUS: u32 = 1 << 13;
const PARALLEL_DIROPS: u32 = 1 << 18;
const MAX_PAGES: u32 = 1 << 22;
const CACHE_SYMLINKS: u32 = 1 << 23;
/// Saves the kernel from requesting `security.capability` before each write.
const HANDLE_KILLPRIV_V2: u32 = 1 << 28;
pub const FEATURES: u32 = ASYNC_READ
    | ATOMIC_O_TRUNC
    | BIG_WRITES
    | AUTO_INVAL_DATA
    | DO_READDIRPLUS
    | PARALLEL_DIROPS
    | MAX_PAGES
    | CACHE_SYMLINKS
    | HANDLE_KILLPRIV_V2;

pub const KEEP_CACHE: u32 = 1 << 1;
/// Marks a write of a memory-mapped page, to which the file's open flags do not apply.
pub const WRITE_CACHE: u32 = 1;

pub const SET_MODE: u32 = 1;
pub const SET_USER: u32 = 1 << 1;
pub const SET_GROUP: u32 = 1 << 2;
pub const SET_SIZE: u32 = 1 << 3;
/// Two flags each for the access time and the modification time: set the time, and set it to the current time.
pub const SET_TIMES: [(u32, u32); 2] = [(1 << 4, 1 << 7), (1 << 5, 1 << 8)];

const INVALIDATE_INODE: i32 = 2;
const INVALIDATE_ENTRY: i32 = 3;
/// Makes the kernel look the name up again on its next use. Until then it stays valid as a working directory.
const EXPIRE_ONLY: u32 = 1;

macro_rules! layouts {
    ($($name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
        #[repr(C)]
        pub struct $name { $(pub $field: $kind),* }
    )*};
}

layouts! {
    Header { length: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, thread: u32, padding: u32 }
    InitIn { version: [u32; 2], max_readahead: u32, flags: u32 }
    InitOut {
        version: [u32; 2], max_readahead: u32, flags: u32, max_background: u16, congestion_threshold: u16,
        max_write: u32, time_granularity: u32, max_pages: u16, map_alignment: u16, unused: [u32; 8],
    }
    Attr {
        inode: u64, size: u64, blocks: u64, seconds: [i64; 3], nanoseconds: [u32; 3], mode: u32, links: u32,
        uid: u32, gid: u32, device: u32, block_size: u32, flags: u32,
    }
    AttrOut { valid_seconds: u64, unused: u64, attr: Attr }
    EntryOut { node: u64, generation: u64, valid_seconds: [u64; 2], unused: u64, attr: Attr }
    SetAttrIn {
        valid: u32, padding: u32, handle: u64, size: u64, lock_owner: u64, seconds: [i64; 3],
        nanoseconds: [u32; 3], mode: u32, unused: u32, uid: u32, gid: u32, spare: u32,
    }
    MknodIn { mode: u32, unused: [u32; 3] }
    MkdirIn { mode: u32, umask: u32 }
    RenameIn { directory: u64, flags: u32, padding: u32 }
    CreateIn { flags: u32, mode: u32, unused: u64 }
    OpenOut { handle: u64, flags: u32, padding: u32 }
    TransferIn { handle: u64, offset: u64, size: u32, transfer_flags: u32, lock_owner: u64, flags: u32, padding: u32 }
    FallocateIn { handle: u64, offset: u64, length: u64, mode: u32, padding: u32 }
    SeekIn { handle: u64, offset: u64, whence: u32, padding: u32 }
    CopyIn { handle: u64, offset: u64, to_node: u64, to_handle: u64, to_offset: u64, length: u64, flags: u64 }
    XattrIn { size: u32, flags: u32 }
    StatfsOut { blocks: [u64; 3], files: [u64; 2], block_size: u32, name_length: u32, fragment_size: u32, unused: [u32; 7] }
    Dirent { inode: u64, next: u64, name_length: u32, kind: u32 }
}

/// The reply to request `unique`: a body, or an error number.
pub fn reply(unique: u64, outcome: Result<Vec<u8>, i32>) -> Vec<u8> {
    match outcome {
        Ok(body) => message(0, unique, &[&body]),
        // NFS can leak Linux's internal error numbers. The guest's kernel would reject such a reply, and the calling
        // program would hang.
        Err(512..) => message(-rustix::io::Errno::IO.raw_os_error(), unique, &[]),
        Err(error) => message(-error, unique, &[]),
    }
}

/// A notification that makes the guest's kernel drop a file's cached attributes and pages.
pub fn invalidation(node: u64) -> Vec<u8> {
    message(INVALIDATE_INODE, 0, &[[node, 0, 0].as_bytes()])
}

pub fn expiry(directory: u64, name: &[u8]) -> Vec<u8> {
    message(
        INVALIDATE_ENTRY,
        0,
        &[directory.as_bytes(), [name.len() as u32, EXPIRE_ONLY].as_bytes(), name, b"\0"],
    )
}

fn message(code: i32, unique: u64, parts: &[&[u8]]) -> Vec<u8> {
    let length = 16 + parts.iter().map(|part| part.len() as u32).sum::<u32>();
    [&[length.as_bytes(), code.as_bytes(), unique.as_bytes()], parts].concat().concat()
}

#[test]
fn an_error_that_fuse_does_not_take_becomes_an_io_error() {
    assert_eq!(reply(1, Err(524)), reply(1, Err(5)));
    assert_ne!(reply(1, Err(2)), reply(1, Err(5)));
}

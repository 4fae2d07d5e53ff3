//! A file of an image, as the store keeps it.

use std::fs::File;
use std::io;
use std::io::Read;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::progress::Reporter;
use belay_store::{Content, Sink, Store};
use belay_tree::files::ChunkReader;
use serde::{Deserialize, Serialize};

/// A stored file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Blob {
    pub content: Content,
    pub size: u64,
}

impl Blob {
    pub fn save(file: &File, sink: &dyn Sink, reporter: &dyn Reporter) -> io::Result<Self> {
        Content::save(file, &file.metadata()?, sink, reporter).map(|(content, size)| Self { content, size })
    }

    pub fn open(self, store: &Store) -> Result<impl Read + Send> {
        Ok(ChunkReader::new(self.content.chunks(store, self.size)?))
    }
}

pub(crate) fn bad_image(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Image, message).with_hint("fetch or build the image again")
}

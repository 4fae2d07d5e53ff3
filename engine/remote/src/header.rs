//! The first record of an archive.

use belay_backends::kinds::Spec;
use belay_catalog::archive::Counters;
use belay_catalog::log::ExportedLogHead;
use belay_catalog::retention::Retention;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    pub name: String,
    pub spec: Spec,
    #[serde(flatten)]
    pub counters: Counters,
    pub retention: Retention,
    pub log: ExportedLogHead,
}

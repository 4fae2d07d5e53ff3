//! Tests of the whole engine against a kind of sandbox whose files are in memory. They start no process.

mod integrity;
mod lineage;
mod memory;
mod planning;
mod retention;

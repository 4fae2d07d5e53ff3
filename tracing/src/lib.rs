//! Spans for belay: W3C trace context in and out, and their storage.
//!
//! Code makes ordinary `tracing` spans. A [`Recorder`] turns them into OpenTelemetry spans and writes them to
//! a [`SpanStore`], first when they start and again when they end. A [`TraceContext`] carries a span to
//! another process. This crate knows sandboxes only as the value of the [`SANDBOX`] attribute.

mod attributes;
mod context;
mod database;
mod recorder;
mod span;
mod store;

pub use attributes::Attributes;
pub use context::{TraceContext, mark_failed};
pub use database::open_database;
pub use recorder::Recorder;
pub use span::{Span, SpanEvent, Status, TraceSummary};
pub use store::{Error, SpanStore};

/// A trace is listed under every sandbox that one of its spans names in this attribute.
pub const SANDBOX: &str = "belay.sandbox";
/// The id of the checkpoint that a span made or went to.
pub const CHECKPOINT: &str = "belay.checkpoint";
/// Marks a span whose parent and grandparent had to end with an earlier process. They now end with it.
const PROLONGS: &str = "belay.prolongs";

//! OpenTelemetry's protocol: its [`encoding`]s, [`incoming`] and [`outgoing`] spans, the [`receiver`], and the
//! client of a [`collector`].

mod collector;
mod encoding;
mod incoming;
mod outgoing;
mod receiver;
mod transport;

pub use collector::{Collector, Protocol};
pub use encoding::{Encoding, read_file};
pub use incoming::Batch;
pub use receiver::Receiver;

const GRPC_TRACES: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const GRPC: &str = "application/grpc";

/// Prefixes a message with gRPC's compression flag and the message's length.
fn grpc_frame(message: &[u8], is_compressed: bool) -> Vec<u8> {
    [&[is_compressed.into()], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

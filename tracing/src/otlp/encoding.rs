//! Encodes and decodes OTLP requests. Two bytes can decode to hundreds, so the memory that a request would take (its
//! weight) is estimated before the request is decoded.

use std::io::{BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest as Request;
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::{Value, json};

use super::{Batch, outgoing};
use crate::Span;

/// The largest size of a request, both before and after decompression.
pub(super) const MAX_BYTES: usize = 16 << 20;
/// About how much memory a decoded request may take.
const MAX_WEIGHT: usize = 96 << 20;
const MAX_FILE: u64 = 1 << 30;
/// How deep the weight estimate follows nested messages. This is deeper than the protobuf decoder goes.
const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Protobuf,
    Json,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Unusable {
    #[error("the request is too large; send fewer spans at a time, within 16 MiB")]
    TooLarge,
    #[error("the request is not OTLP: {0}")]
    Malformed(String),
}

fn malformed(error: impl ToString) -> Unusable {
    Unusable::Malformed(error.to_string().chars().take(200).collect())
}

impl Encoding {
    /// Encodes `spans` as one export request. In JSON, the request is a single line.
    pub fn encode(self, spans: &[Span]) -> Vec<u8> {
        let request = outgoing::request(spans);
        match self {
            Self::Protobuf => request.encode_to_vec(),
            Self::Json => format!("{}\n", json!(request)).into(),
        }
    }

    pub(super) fn media_type(self) -> &'static str {
        match self {
            Self::Protobuf => "application/x-protobuf",
            Self::Json => "application/json",
        }
    }

    pub(super) fn decode(self, bytes: &[u8]) -> Result<Batch, Unusable> {
        let request = match self {
            _ if self.weigh(bytes) > MAX_WEIGHT => return Err(Unusable::TooLarge),
            _ if bytes.is_empty() => Request::default(),
            Self::Protobuf => Request::decode(bytes).map_err(malformed)?,
            Self::Json => from_json(serde_json::from_slice(bytes).map_err(malformed)?)?,
        };
        Ok(request.into())
    }

    fn weigh(self, bytes: &[u8]) -> usize {
        let weight = |byte: &u8| match byte {
            b'{' => 640,
            b'[' => 128,
            b',' => 64,
            _ => 0,
        };
        match self {
            Self::Protobuf => weigh_fields(bytes, 0),
            Self::Json => bytes.iter().map(weight).sum(),
        }
    }
}

/// Estimates the decoded size of protobuf fields. Every length-delimited field is treated as a nested message. A string
/// adds little to the estimate, because text seldom parses as a message for long.
fn weigh_fields(mut bytes: &[u8], depth: usize) -> usize {
    let mut weight = 0;
    while depth < MAX_DEPTH
        && weight <= MAX_WEIGHT
        && let Ok((_, kind)) = decode_key(&mut bytes)
    {
        let length = match kind {
            WireType::Varint => decode_varint(&mut bytes).map(|_| 0),
            WireType::LengthDelimited => decode_varint(&mut bytes),
            WireType::SixtyFourBit => Ok(8),
            WireType::ThirtyTwoBit => Ok(4),
            WireType::StartGroup | WireType::EndGroup => Ok(0),
        };
        let Some((field, rest)) = length.ok().and_then(|length| bytes.split_at_checked(length as usize))
        else {
            break;
        };
        if kind == WireType::LengthDelimited {
            // The top three levels are spans and their containers, which are the largest types.
            weight += if depth < 3 { 640 } else { 128 } + weigh_fields(field, depth + 1);
        }
        bytes = rest;
    }
    weight
}

pub(super) fn gunzip(bytes: &[u8]) -> Result<Vec<u8>, Unusable> {
    let mut plain = Vec::new();
    MultiGzDecoder::new(bytes).take(MAX_BYTES as u64 + 1).read_to_end(&mut plain).map_err(malformed)?;
    if plain.len() > MAX_BYTES { Err(Unusable::TooLarge) } else { Ok(plain) }
}

fn from_json(mut value: Value) -> Result<Request, Unusable> {
    let fields = value.as_object_mut().ok_or_else(|| malformed("it is no JSON object"))?;
    let mut spans = fields.remove("resourceSpans").filter(|spans| !spans.is_null()).unwrap_or(json!([]));
    spell_out(&mut spans);
    Ok(Request { resource_spans: serde_json::from_value(spans).map_err(malformed)? })
}

/// Rewrites JSON into the form that the generated types accept. OTLP lets a sender omit defaults and write numbers as
/// strings in more places than those types allow.
fn spell_out(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(spell_out),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(spell_out);
            for name in ["arrayValue", "kvlistValue"] {
                if let Some(Value::Object(list)) = fields.get_mut(name) {
                    list.entry("values").or_insert(json!([]));
                }
            }
            if fields.contains_key("value") {
                fields.entry("key").or_insert(json!(""));
            }
            if let Some(Value::String(text)) = fields.get("doubleValue").cloned() {
                fields.clear();
                fields.extend([match text.parse::<f64>() {
                    Ok(number) if number.is_finite() => ("doubleValue".to_owned(), number.into()),
                    _ => ("stringValue".to_owned(), text.into()),
                }]);
            }
        }
        _ => {}
    }
}

/// Reads a file of protobuf, or of any number of JSON requests as a collector's file exporter writes them. The file may
/// be gzipped.
pub fn read_file(file: impl Read) -> Result<Batch, String> {
    let (mut file, mut bytes) = (BufReader::new(file), Vec::new());
    let is_gzip = file.fill_buf().is_ok_and(|start| start.starts_with(&[0x1f, 0x8b]));
    let source: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    if source.take(MAX_FILE + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())? as u64 > MAX_FILE
    {
        return Err("it is larger than 1 GiB".to_owned());
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
    let as_json = || {
        let mut all = Request::default();
        for value in serde_json::Deserializer::from_slice(text).into_iter() {
            all.resource_spans.extend(from_json(value.map_err(malformed)?)?.resource_spans);
        }
        Ok(all)
    };
    let as_protobuf = || Request::decode(&*bytes).map_err(malformed);
    // Protobuf can look like JSON: its first byte is a line feed, and the length after that may be the byte `{`.
    let request = if text.starts_with(b"{") {
        as_json().or_else(|error| as_protobuf().or(Err(error)))
    } else {
        as_protobuf()
    };
    request.map(Batch::from).map_err(|error: Unusable| error.to_string().replacen("the request", "it", 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPARSE: &str = r#"{"later": 1, "resourceSpans": [{"resource": null, "scopeSpans": [{"spans": [
        {"traceId": "4BF92F3577B34DA6A3CE929D0E0E4736", "spanId": "00f067aa0ba902b7", "parentSpanId": null, "kind": 2,
         "startTimeUnixNano": 5, "endTimeUnixNano": "7", "status": {"code": 2}, "attributes": [
            {"key": "none", "value": {"arrayValue": {}}}, {"key": "nan", "value": {"doubleValue": "NaN"}},
            {"key": "count", "value": {"intValue": 3}}, {"key": "odd", "value": {"laterValue": [1]}},
            {"key": "map", "value": {"kvlistValue": {"values": [{"key": "a", "value": {"boolValue": true}}]}}}]},
        {"traceId": "00", "spanId": "00f067aa0ba902b7"}]}]}]}"#;

    #[test]
    fn json_may_be_as_sparse_as_the_protocol_allows() {
        let batch = Encoding::Json.decode(SPARSE.as_bytes()).unwrap();
        assert_eq!((batch.spans.len(), batch.rejected), (1, 1));
        assert_eq!(batch.spans[0].trace_id, "4bf92f3577b34da6a3ce929d0e0e4736");
        assert_eq!(
            json!(batch.spans[0].attributes),
            json!({"count": 3, "map": {"a": true}, "nan": "NaN", "none": [], "odd": null})
        );
        assert!(Encoding::Json.decode(b"{}").unwrap().spans.is_empty());
    }

    #[test]
    fn what_is_written_is_read_back() {
        let spans = Encoding::Json.decode(SPARSE.as_bytes()).unwrap().spans;
        for encoding in [Encoding::Json, Encoding::Protobuf] {
            let twice = encoding.encode(&spans).repeat(2);
            assert_eq!(read_file(&*twice).unwrap().spans, [&*spans, &*spans].concat(), "{encoding:?}");
        }
    }

    #[test]
    fn a_small_request_that_would_decode_to_gigabytes_is_too_large() {
        let empty_messages = [0x0a, 0].repeat(1 << 20);
        assert_eq!(Encoding::Protobuf.decode(&empty_messages).unwrap_err(), Unusable::TooLarge);
        let empty_objects = format!(r#"{{"resourceSpans": [{}{{}}]}}"#, "{},".repeat(1 << 20));
        assert_eq!(Encoding::Json.decode(empty_objects.as_bytes()).unwrap_err(), Unusable::TooLarge);
    }
}
